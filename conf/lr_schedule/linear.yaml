_target_: colo.optim.Linear
warmup_steps: 0
min_lr_ratio: 0.0  # the final rate, as a share of optim.lr
end_step: null     # where the decay ends; null is train.steps
