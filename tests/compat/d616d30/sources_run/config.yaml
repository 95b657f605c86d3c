seed: 0
data:
  path: null
  val_path: null
  filter: null
  val_filter: null
  val_fraction: 0.25
  columns:
    image: image
    label: label
    text: text
    boxes: boxes
  keep: []
  version: null
  sources:
    a:
      path: /tmp/headrace-pins/lake/part=0
      weight: 3.0
      filter: null
      columns: {}
      version: null
      val_path: null
      val_filter: null
      image_root: null
    b:
      path: /tmp/headrace-pins/lake/part=1
      weight:
        '0': 1.0
        '2': 5.0
      filter: null
      columns: {}
      version: null
      val_path: null
      val_filter: null
      image_root: null
  refresh: false
  nulls: objects
  lists: objects
  fill_value: 0
  list_length: null
  confine_paths: false
  image_bits: 16
  image_root: null
  image_shape: null
  box_format: coco
  max_pixels: 100000000
  max_bad_rows: 0
task:
  name: classify
  samples:
    _target_: headrace.tasks.classify.Classify
  objective:
    _target_: train.objectives.classify.Classifier
  model: cnn
image_size: 16
augment:
- _target_: albumentations.RandomResizedCrop
  size:
  - 16
  - 16
- _target_: albumentations.HorizontalFlip
val_augment: null
views: 2
batch_mix:
  mixup: 0.0
  cutmix: 0.0
  probability: 1.0
batch_steps: []
text:
  tokenizer: null
  max_length: 128
  mask_probability: 0.15
  vocab_size: null
  pad_id: null
  mask_id: null
  special_ids: []
  eos_id: null
  bucket: false
sampling:
  balance: false
  weight: null
shuffle:
  enabled: true
  window_bytes: 536870912
  window_rows: 1000000
  lanes: 1
loader:
  batch_size: 4
  drop_last: true
  fast_path: true
  decode: actors
  actors: auto
  cpus_per_actor: auto
  on_trainer_nodes: false
  ticket_steps: auto
  prefetch_tickets: 4
  read_ahead: auto
  timeout_seconds: 900.0
cache:
  memory_bytes: auto
  disk_bytes: 21474836480
  dir: /tmp/pincache/headrace
storage:
  options: {}
  threads: 16
  retries: 8
  timeout_seconds: 30.0
snapshot:
  enabled: false
  dir: /tmp/headrace-pins/snapshots
  size: 256
  steps: []
  format: jpeg
  quality: 90
  spread: false
engine: ray
ray:
  address: null
  autoscaler: auto
  verbose: false
model:
  name: cnn
  _target_: null
  args:
    width: 2
  text: transformer
  pretrained: false
  init_from: null
  freeze: []
optimizer:
  _target_: torch.optim.SGD
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.0001
schedule:
  _target_: train.schedules.cosine
  warmup: 0.05
train:
  epochs: 10
  max_steps: 2
  checkpoint_every: 500
  precision: fp32
  accumulate: 1
  clip_grad_norm: null
  decay_norms_and_biases: true
  ema_decay: null
  compile: false
  monitor: auto
  monitor_mode: auto
  patience: null
logging:
  tensorboard: false
  wandb: false
  wandb_args: {}
scale:
  workers: auto
  cpus_per_worker: auto
  gpus_per_worker: auto
  threads: auto
  max_restarts: 3
  wait_seconds: 900.0
run:
  dir: /tmp/headrace-pins/sources_run
  accept_changed_code: false
bench:
  model: true
cluster:
  cpu_nodes: 2
  trainer_nodes: 1
  cpus_per_node: 1
  object_store_bytes: 1073741824
  port: 6379
describe:
  step: null
  picture: null
  scan: false
pack:
  source: null
  out: null
  format: auto
  images: null
  masks: null
  partition_by:
  - auto
  row_group_bytes: 16777216
  file_bytes: 268435456
  encoding: utf-8-sig
  delimiter: null
  quoting: auto
  skip_lines: 0
  types: {}
predict:
  out: null
  top: 5
  min_score: null
  embeddings: false
  file_rows: auto
prune:
  cache: false
  snapshots: false
  older_than_days: 0.0
tune:
  search: auto
  trials: 10
  concurrent: 1
  early_stop: true
  grace_epochs: 1
