_target_: colo.pipeline.GPipe
