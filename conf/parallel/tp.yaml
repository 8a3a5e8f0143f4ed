_target_: colo.parallel.TensorParallel
