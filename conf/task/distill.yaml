_target_: colo.tasks.Distill
teacher: ???
