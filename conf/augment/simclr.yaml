# For task=contrastive: the transforms of SimCLR (arXiv 2002.05709).
- _target_: torchvision.transforms.v2.RandomResizedCrop
  size: ${image_size}
  interpolation: bicubic
- _target_: torchvision.transforms.v2.RandomHorizontalFlip
- _target_: torchvision.transforms.v2.RandomApply
  p: 0.8
  transforms:
    - _target_: torchvision.transforms.v2.ColorJitter
      brightness: 0.8
      contrast: 0.8
      saturation: 0.8
      hue: 0.2
- _target_: torchvision.transforms.v2.RandomGrayscale
  p: 0.2
- _target_: torchvision.transforms.v2.RandomApply
  p: 0.5
  transforms:
    - _target_: torchvision.transforms.v2.GaussianBlur
      kernel_size: 23
