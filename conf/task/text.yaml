name: text
model: transformer
samples:
  _target_: headrace.tasks.text.Text
objective:
  _target_: train.objectives.text.TextClassifier
