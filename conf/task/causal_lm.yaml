_target_: colo.tasks.CausalLM
