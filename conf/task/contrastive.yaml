# @package _global_
defaults:
  - override /augment: simclr

task:
  name: contrastive
  model: cnn
  samples:
    _target_: headrace.tasks.contrastive.Contrastive
  objective:
    _target_: train.objectives.contrastive.ViewMatcher
