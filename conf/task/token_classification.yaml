_target_: colo.tasks.TokenClassification
