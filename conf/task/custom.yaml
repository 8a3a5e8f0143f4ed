_target_: colo.tasks.Custom
dataset: ???
