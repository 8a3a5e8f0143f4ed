_target_: colo.parallel.ContextParallel
