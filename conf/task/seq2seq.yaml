_target_: colo.tasks.Seq2Seq
