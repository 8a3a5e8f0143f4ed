_target_: colo.parallel.Zero
