# Each section is a constructor call. Its keys and their defaults are the constructor's own arguments:
# `python train.py --cfg job` prints them all.
defaults:
  - _self_
  - model: tiny
  - task: causal_lm
  - parallel: auto
  - precision: fp32
  - pipeline: none
  - reparam: none
  - offload: none
  - optim: adamw
  - lr_schedule: cosine
  - cluster: local
  - logger: wandb
  - experiment: null
  - override hydra/help: colo
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

mode: train     # train, eval, plan, check or data
mesh: 1x1       # N, AxB or AxBxC, whose product is the number of ranks; or auto
devices: null   # how many ranks mesh=auto lays out; null is those at hand
device: auto    # auto, cpu or cuda
seed: 0
resume: null    # another run's folder
timeout_s: 600  # how long a rank waits for another before the run fails
tune_cpu: true  # false leaves a CPU rank's memory allocation as it is

data:
  _target_: colo.data.Data

train:
  _target_: colo.job.TrainSettings
  micro_batches: null  # per data rank; null chooses
  clip_norm: 1.0       # null turns clipping off
  recompute: false     # true, selective (all but attention) or never; false leaves it to the planner
  compile: false       # true, or auto: if the run is long enough to repay it
  freeze: []           # patterns of the parameters that do not train
  ema: null            # a decay, such as 0.999: an average of the weights is evaluated and exported

checkpoint:
  _target_: colo.checkpoint.CheckpointSettings

export:
  _target_: colo.checkpoint.ExportSettings

# With -m, sweep.metric=val_accuracy ranks the jobs by another metric, and sweep.goal=min or max says which way.

hydra:
  run:
    dir: outputs/${start:}
  sweep:
    dir: multirun/${start:}
    subdir: ''  # named after the job's config, so that a rerun finds it
  output_subdir: null  # colo writes .hydra/ once the config is accepted, so a refused one never replaces it
