_target_: colo.pipeline.ZeroBubble
