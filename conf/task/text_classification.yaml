_target_: colo.tasks.TextClassification
