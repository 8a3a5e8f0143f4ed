_target_: colo.parallel.Manual
axes: ???  # a role for each axis that no pipeline takes: replicate, zero1, shard, tensor, context or expert
