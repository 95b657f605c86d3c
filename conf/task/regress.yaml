# @package _global_
defaults:
  - override /augment: whole

task:
  name: regress
  model: cnn
  samples:
    _target_: headrace.tasks.regress.Regress
  objective:
    _target_: train.objectives.regress.Regressor
