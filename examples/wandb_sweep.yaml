# A sweep that W&B's server steers. Needs an account: wandb login
#   wandb sweep examples/wandb_sweep.yaml
#   wandb agent ENTITY/colo/SWEEP_ID        on as many hosts as you like
program: train.py
project: colo
method: bayes
run_cap: 12
metric:
  name: val/loss
  goal: minimize
parameters:
  optim.lr:
    distribution: log_uniform_values
    min: 0.0001
    max: 0.03
  precision:
    values: [bf16, fp32]
  train.clip_norm:
    values: [null, 1.0]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - mesh=2x1
  - ${args}
