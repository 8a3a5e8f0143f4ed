_target_: colo.optim.WSD
warmup_steps: 0
decay_steps: null   # the length of the cool-down at the end; null is a fifth of the run, and 0 is none
decay_type: linear  # linear, cosine or 1-sqrt
min_lr_ratio: 0.0   # the final rate, as a share of optim.lr
