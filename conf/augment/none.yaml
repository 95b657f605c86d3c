- _target_: albumentations.SmallestMaxSize
  max_size: ${image_size}
- _target_: albumentations.CenterCrop
  height: ${image_size}
  width: ${image_size}
