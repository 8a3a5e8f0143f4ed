_target_: colo.parallel.ExpertParallel
