_target_: colo.pipeline.Interleaved
