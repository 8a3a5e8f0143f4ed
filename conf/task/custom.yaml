_target_: colo.tasks.CustomTask
dataset: ???
