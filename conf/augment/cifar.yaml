- _target_: albumentations.SmallestMaxSize
  max_size: ${image_size}
- _target_: albumentations.CenterCrop
  height: ${image_size}
  width: ${image_size}
- _target_: albumentations.HorizontalFlip
- _target_: albumentations.CoarseDropout  # one square, a quarter of the side
  num_holes_range: [1, 1]
  hole_height_range: [0.25, 0.25]
  hole_width_range: [0.25, 0.25]
  p: 1.0
