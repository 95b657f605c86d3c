name: classify
model: cnn
samples:
  _target_: pipelines.tasks.classify.Classify
objective:
  _target_: train.tasks.classify.Classifier
