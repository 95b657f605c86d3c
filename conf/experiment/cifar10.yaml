# @package _global_
# CIFAR-10 as in arXiv 2209.13705. `headrace pack` makes the table from your folder of its images.
# Its two-class variant is data.filter="label IN ('dog', 'truck')".
defaults:
  - override /augment: flip_cutout

image_size: 32
data:
  path: data/cifar10
model:
  name: resnet18
