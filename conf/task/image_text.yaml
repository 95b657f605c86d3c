name: image_text
model: cnn
samples:
  _target_: headrace.tasks.image_text.ImageText
objective:
  _target_: train.objectives.image_text.CatalogueClassifier
