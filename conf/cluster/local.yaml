_target_: colo.planner.LocalCluster
