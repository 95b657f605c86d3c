name: sft
model: transformer
samples:
  _target_: headrace.tasks.sft.FineTuning
objective:
  _target_: train.objectives.causal.CausalLanguageModel
