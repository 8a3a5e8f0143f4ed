_target_: colo.precision.BF16
