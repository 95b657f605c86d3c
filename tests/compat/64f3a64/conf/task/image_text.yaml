name: image_text
model: cnn
samples:
  _target_: pipelines.tasks.image_text.ImageText
objective:
  _target_: train.tasks.image_text.CatalogueClassifier
