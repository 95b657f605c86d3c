_target_: train.schedules.constant
warmup: 0.05
