# Every setting and its default. docs/configuration.md explains them.
defaults:
  - _self_
  - task: classify
  - augment: imagenet
  - model: cnn
  - shuffle: null
  - data: null  # `sample` when no data.path is given
  - experiment: null

# Settings that decide the batches. A resume must keep them.
seed: 0
image_size: 224
val_augment: null  # null: shorter side to the training size, centre crop

data:
  path: null
  val_path: null
  filter: null
  val_filter: null
  val_fraction: 0
  columns:
    image: image
    label: label
  keep: []
  image_root: null  # null: the table's folder
  image_shape: null  # [height, width, channels] of flat raw arrays
  max_pixels: 100_000_000
  max_bad_rows: 0

task:
  name: ???
  samples: ???
  objective: null

shuffle:
  enabled: true
  window_bytes: 512MiB
  window_rows: 1_000_000

snapshot:
  enabled: false
  dir: snapshots
  size: 256
  steps: []
  format: jpeg
  quality: 90
  spread: false

loader:
  batch_size: 64
  drop_last: true
  fast_path: true
  # From here to `ray`, settings change only speed.
  actors: auto
  cpus_per_actor: auto
  ticket_steps: auto
  prefetch_tickets: 4
  read_ahead: 1

cache:
  memory_bytes: auto
  disk_bytes: 20GiB
  dir: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/headrace

storage:
  options: {}
  threads: 16
  retries: 8
  timeout_seconds: 30

scale:
  workers: auto
  cpus_per_worker: auto
  gpus_per_worker: auto
  threads: auto

ray:
  address: null
  verbose: false

model:
  name: ???
  pretrained: false
  args: {}

optimizer:
  _target_: torch.optim.AdamW
  lr: 0.001
  weight_decay: 0.05

train:
  epochs: 10
  max_steps: null
  checkpoint_every: 500
  warmup: 0.05

run:
  dir: null  # null: a new folder under runs/
  accept_changed_code: false

describe:
  step: null
  picture: null
  scan: false

pack:
  source: null
  out: null
  format: auto
  images: null
  partition_by: auto
  row_group_bytes: 16MiB
  file_bytes: 256MiB
  encoding: utf-8-sig
  delimiter: null
  skip_lines: 0
  types: {}
