name: clm
model: transformer
samples:
  _target_: headrace.tasks.clm.CausalLanguage
objective:
  _target_: train.objectives.causal.CausalLanguageModel
