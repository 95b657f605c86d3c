# @package _global_
# ResNet-50 by timm's procedure A2 (arXiv 2110.00476). docs/vision.md says where this differs from it.
defaults:
  - override /augment: randaugment
  - override /optimizer: lamb

val_augment:
  - _target_: timm.data.create_transform
    input_size: ${image_size}
    interpolation: bicubic
    crop_pct: 0.95
batch_mix:
  mixup: 0.1
  cutmix: 1.0
data:
  path: data/imagenet
loader:
  batch_size: 2048
task:
  objective:
    loss: bce
    bce_threshold: 0.2
model:
  name: resnet50
  args:
    drop_path_rate: 0.05
schedule:
  warmup: 0.0167  # 5 epochs of 300
train:
  epochs: 300
  decay_norms_and_biases: false
