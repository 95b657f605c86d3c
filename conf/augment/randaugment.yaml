# timm's training transforms: a random resized crop, a flip, and RandAugment.
- _target_: timm.data.create_transform
  input_size: ${image_size}
  is_training: true
  interpolation: random
  auto_augment: rand-m7-mstd0.5-inc1
