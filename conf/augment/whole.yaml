# For task=regress: the whole image, stretched, so that nothing moves from under its label.
- _target_: albumentations.Resize
  height: ${image_size}
  width: ${image_size}
