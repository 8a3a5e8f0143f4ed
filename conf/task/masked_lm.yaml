_target_: colo.tasks.MaskedLM
