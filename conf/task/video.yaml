# @package _global_
defaults:
  - override /augment: video

data:
  columns:
    video: video
task:
  name: video
  model: cnn
  samples:
    _target_: headrace.tasks.video.Clips
    frames: null  # null: 8
    stride: null  # null: 4
    max_seconds: null  # null: six hours
  objective:
    _target_: train.objectives.media.ClipClassifier
