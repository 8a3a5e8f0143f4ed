_target_: colo.models.Tiny
