_target_: colo.tasks.DPO
