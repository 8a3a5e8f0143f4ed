_target_: colo.optim.Constant
warmup_steps: 0
