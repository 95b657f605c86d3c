# @package _global_
# COCO as in arXiv 2209.13705. `headrace pack` makes the table from its instances file.
defaults:
  - override /task: detect
  - override /augment: coco

image_size: 64
data:
  path: data/coco
