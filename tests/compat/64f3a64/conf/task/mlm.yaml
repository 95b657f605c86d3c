name: mlm
model: transformer
samples:
  _target_: pipelines.tasks.mlm.MaskedLanguage
objective:
  _target_: train.tasks.mlm.MaskedLanguageModel
