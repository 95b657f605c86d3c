- _target_: albumentations.RandomResizedCrop
  size: ["${image_size}", "${image_size}"]
- _target_: albumentations.HorizontalFlip
