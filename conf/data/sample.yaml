# @package _global_
# The bundled cut of Fashion-MNIST.
defaults:
  - override /augment: none

image_size: 28
data:
  path: ${bundled:sample}/split=train
  val_path: ${bundled:sample}/split=val
optimizer:
  lr: 0.003
train:
  epochs: 5
