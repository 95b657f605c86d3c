# The whole image, unstretched, on a grey ground. Validation does the same.
- _target_: headrace.Letterbox
  size: ${image_size}
- _target_: torchvision.transforms.v2.RandomHorizontalFlip
