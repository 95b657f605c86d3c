_target_: timm.optim.Lamb
lr: 0.005
weight_decay: 0.02
