# Every setting and its default. docs/configuration.md explains them.
defaults:
  - _self_
  - augment: imagenet
  - task: auto
  - model: null
  - optimizer: adamw
  - schedule: cosine
  - shuffle: null
  - data: null  # `sample` when no data.path is given
  - experiment: null

# Settings that decide the batches. A resume must keep them, or accept the change: see docs/steering.md.
seed: 0
image_size: 224  # or [height, width]
val_augment: null  # null: follows augment; usually the shorter side to the training size, and a centre crop
views: 2  # of task=contrastive: how many of `augment`, or a list of transforms for each
fields: {}  # further fields, by name: {image: {_target_: headrace.fields.Image}}
# Your own functions, each a dotted name or a `_target_` with arguments:
prepare: null  # of a row, before the task reads it
map: null  # of a sample
val_map: null  # null: map
collate: null  # of a list of samples; null: as Torch's
batch_steps: []

batch_mix:
  mixup: 0  # the alphas of their Beta distributions; 0 is off
  cutmix: 0
  probability: 1

data:
  path: null  # or a list
  version: null  # of a Delta or an Iceberg table; null: the newest
  refresh: false  # true: take the table's new files at each epoch's start
  sources: {}  # in place of path: {web: {path: …, weight: 0.7}, code: {path: …, weight: 0.3}}
  val_path: null
  filter: null
  val_filter: null
  val_fraction: 0
  val_key: null  # a column whose hash decides val_fraction; null: the row's place in its file
  classes: null  # their labels, in the order of their numbers; null: as the table has them
  columns:
    image: image
    label: label
    text: text
    boxes: boxes
  keep: []  # names, or patterns such as count_*
  nulls: objects  # or fill, mask
  lists: objects  # or padded, offsets
  fill_value: 0
  list_length: null  # N keeps a list's first N items, and -N its last N
  image_root: null  # where the paths of images, sounds and videos start; null: the table's folder
  confine_paths: true  # such a path must lie under that root
  image_bits: auto  # that 16-bit images use. auto: 16, and it stops if they seem to use fewer
  image_shape: null  # [height, width, channels] of flat raw arrays
  box_format: auto  # coco, voc, yolo, or another of docs/vision.md. auto: as the fields' names say, or else coco
  max_pixels: 100_000_000
  max_bad_rows: 0

task:
  name: ???
  samples: ???
  objective: null
  model: null  # the default of model.name

text:
  tokenizer: null
  max_length: auto  # 128, and it stops if that would cut or drop over 1% of the rows
  mask_probability: 0.15
  chat_template: null  # of task=sft: a Jinja file or its text; null: the tokenizer's
  bucket: false  # true: sort by length, as buckets.by=text does
  # For token ids without a tokenizer:
  vocab_size: null
  pad_id: null
  mask_id: null
  eos_id: null
  special_ids: []

sampling:
  balance: false
  weight: null

shuffle:
  enabled: true
  window_bytes: auto  # 512MiB, or what a sorted table needs to mix
  window_rows: auto  # 1,000,000, or likewise
  lanes: 1  # equal parts of a batch, each with row groups of its own: one for each trainer node
  sequences: auto  # of task=clm, after the cut. auto: true, unless the run began without

buckets:
  by: null  # aspect, a field's name, or an SQL expression such as width / height
  edges: []  # where to cut that; without, each value is a bucket, and a field's lengths sort each window
  values: auto  # those values, in the order of their buckets. auto: all that the table has, ascending
  batch_size: []  # for each bucket, in place of loader.batch_size
  image_size: []  # for each bucket: a side, or [height, width]

snapshot:
  enabled: false
  dir: snapshots
  size: auto  # 256, or what the transforms need
  steps: []
  format: jpeg
  quality: 90
  spread: false

loader:
  batch_size: 64  # for all ranks together; or a plan, such as {0: 256, 1000: 1024}
  drop_last: auto  # true if the rows are shuffled, unless there are buckets
  fast_path: true
  decode: actors
  # From here to `ray`, settings change only speed.
  actors: auto
  cpus_per_actor: auto
  on_trainer_nodes: false
  ticket_steps: auto
  prefetch_tickets: 4
  read_ahead: auto
  timeout_seconds: 900

cache:
  memory_bytes: auto
  disk_bytes: 20GiB
  dir: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/headrace

storage:
  options: {}
  threads: auto  # requests at once
  retries: 8
  timeout_seconds: 30
  assume_no_log: false  # true: folders above the table that may not be listed hold no Delta or Iceberg log

scale:
  workers: auto
  cpus_per_worker: auto
  gpus_per_worker: auto
  threads: auto
  max_restarts: 3
  wait_seconds: 900

engine: ray  # or local: no Ray, on this machine or under torchrun

ray:
  address: ${oc.env:RAY_ADDRESS,null}  # a Ray job is given it
  autoscaler: auto
  verbose: false

model:
  name: ${task.model}
  _target_: null  # your own module, in place of a name
  args: {}
  text: transformer  # the text half of task=image_text and task=clip
  pretrained: false
  init_from: null
  freeze: []

train:
  epochs: 10
  max_steps: null  # a step at which to pause; the schedule does not change
  max_tokens: null  # such as 2e9: the length of the run and its schedule, in place of epochs
  validate_every: null  # steps; null: after each epoch
  checkpoint_every: 500
  keep_checkpoints: 2  # the newest; or all
  precision: fp32
  accumulate: 1
  clip_grad_norm: null
  decay_norms_and_biases: true
  ema_decay: null  # such as 0.999: validate and save an average of the weights
  compile: false
  monitor: auto
  monitor_mode: auto
  patience: null

logging:
  tensorboard: true
  wandb: false
  wandb_args: {}

run:
  dir: null  # null: a new folder under runs/
  from_checkpoint: null  # another run's checkpoints/step-N.pt: a new run.dir goes on from there
  accept_changes: false  # true: a resume takes a new batch size, filter, mixture and so on from its checkpoint on
  accept_changed_code: false

tune:
  search: auto
  trials: 10
  concurrent: 1
  early_stop: true
  grace_epochs: 1

bench:
  model: true

cluster:
  cpu_nodes: 2
  trainer_nodes: 1
  cpus_per_node: 1
  object_store_bytes: 1GiB
  port: 6379

describe:
  step: null
  picture: null
  scan: false

predict:
  out: null
  top: 5  # classes to list for each row
  min_score: null  # null: 0.05 for boxes, 0.5 for task=multilabel
  embeddings: false  # true: also what goes into the model's last layer
  file_rows: auto

prune:  # of `headrace cache`
  cache: false
  snapshots: false
  older_than_days: 0

pack:
  source: null
  out: null
  format: auto
  images: null
  masks: null
  partition_by: auto
  row_group_bytes: 16MiB
  file_bytes: 256MiB
  encoding: utf-8-sig
  delimiter: null
  quoting: auto
  skip_lines: 0
  types: {}
  key_ends: auto
