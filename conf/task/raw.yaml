# Batches hold data.keep and `fields`, or what `map` and `collate` make of them.
# Training needs model._target_ and a loss.
name: raw
samples:
  _target_: headrace.tasks.raw.Raw
  steps: []
  collate: null
objective:
  _target_: train.objectives.custom.Custom
  loss: null
