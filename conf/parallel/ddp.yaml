_target_: colo.parallel.DDP
