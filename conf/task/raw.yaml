# Batches hold only data.keep.
name: raw
samples:
  _target_: pipelines.tasks.base.Samples
