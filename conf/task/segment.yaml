# @package _global_
defaults:
  - override /augment: segment

data:
  columns:
    mask: mask
task:
  name: segment
  model: cnn
  samples:
    _target_: headrace.tasks.segment.Segment
    classes: null  # their number or their names; null: data.classes, or as the table or its masks show
    ignore: null  # null: 255, or 65535 if there are more classes
  objective:
    _target_: train.objectives.segment.Segmenter
