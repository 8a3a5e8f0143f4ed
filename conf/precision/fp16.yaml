_target_: colo.precision.FP16
