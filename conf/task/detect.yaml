# @package _global_
defaults:
  - override /augment: coco

task:
  name: detect
  model: cnn
  samples:
    _target_: headrace.tasks.detect.Detect
  objective:
    _target_: train.objectives.detect.Detector
