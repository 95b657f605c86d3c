_target_: train.schedules.cosine
warmup: 0.05
