# For task=segment: a milder crop than a classifier's.
- _target_: torchvision.transforms.v2.RandomResizedCrop
  size: ${image_size}
  scale: [0.3, 1.0]
- _target_: torchvision.transforms.v2.RandomHorizontalFlip
