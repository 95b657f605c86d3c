name: clip
model: cnn
samples:
  _target_: headrace.tasks.image_text.Captioned
objective:
  _target_: train.objectives.contrastive.CaptionMatcher
