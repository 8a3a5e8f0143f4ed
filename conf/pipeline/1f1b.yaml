_target_: colo.pipeline.OneFOneB
