# @package _global_
data:
  columns:
    audio: audio
task:
  name: audio
  model: cnn
  samples:
    _target_: headrace.tasks.audio.Sounds
    rate: null  # null: 16,000 samples a second
    seconds: null  # of a crop; null: whole sounds
    max_seconds: null  # null: 600, or six hours with `seconds`
  objective:
    _target_: train.objectives.media.SoundClassifier
