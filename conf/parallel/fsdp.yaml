_target_: colo.parallel.FSDP
