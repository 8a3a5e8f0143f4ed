_target_: colo.parallel.Auto
