name: classify
model: cnn
samples:
  _target_: headrace.tasks.classify.Classify
objective:
  _target_: train.objectives.classify.Classifier
