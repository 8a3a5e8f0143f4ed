_target_: colo.precision.FP32
