# @package _global_
# Searches for the learning rate, decay and warm-up with the lowest validation loss. Needs: pip install ".[optuna]"
#   python train.py -m --config-dir examples/conf experiment=optuna
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: minimize
    n_trials: 12
    n_jobs: 1
    sampler:
      seed: 0  # a rerun then asks for the same trials, and finds them finished
      n_startup_trials: 5
    params:
      optim.lr: tag(log, interval(1e-4, 3e-2))
      optim.weight_decay: choice(0.0, 0.1)
      lr_schedule.warmup_steps: range(0, 30, 10)
