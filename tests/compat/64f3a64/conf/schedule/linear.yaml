_target_: train.schedules.linear
warmup: 0.05
