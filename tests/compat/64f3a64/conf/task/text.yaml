name: text
model: transformer
samples:
  _target_: pipelines.tasks.text.Text
objective:
  _target_: train.tasks.text.TextClassifier
