# For task=detect: a crop that keeps every box.
- _target_: albumentations.RandomSizedBBoxSafeCrop
  height: ${image_size}
  width: ${image_size}
- _target_: albumentations.HorizontalFlip
