name: multilabel
model: cnn
samples:
  _target_: headrace.tasks.multilabel.MultiLabel
objective:
  _target_: train.objectives.multilabel.Tagger
