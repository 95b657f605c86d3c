# For task=video. It has no flip, which would turn a movement to the left into one to the right.
- _target_: albumentations.RandomResizedCrop
  size: ["${image_size}", "${image_size}"]
  scale: [0.5, 1.0]
