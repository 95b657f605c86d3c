# Batches hold data.keep, or what your steps and collation make of it. Training needs model._target_ and a loss.
name: raw
samples:
  _target_: pipelines.tasks.raw.Raw
  steps: []
  collate: null
objective:
  _target_: train.tasks.custom.Custom
  loss: null
