_target_: colo.tasks.ImageClassification
