_target_: colo.parallel.HostOffload
