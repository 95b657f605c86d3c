name: mlm
model: transformer
samples:
  _target_: headrace.tasks.mlm.MaskedLanguage
objective:
  _target_: train.objectives.mlm.MaskedLanguageModel
