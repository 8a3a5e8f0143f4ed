_target_: colo.parallel.DiskOffload
