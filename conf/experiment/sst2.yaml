# @package _global_
# DistilBERT on sentence-level SST-2. Give it the tables with data.path and data.val_path.
defaults:
  - override /model: hf
  - override /task: text_classification
  - override /optim: adamw
  - override /lr_schedule: linear

model:
  name: distilbert/distilbert-base-uncased

data:
  seq_len: 64

optim:
  lr: 5.0e-5
  weight_decay: 0.01
  decay_vectors: false

lr_schedule:
  warmup_steps: 15
  min_lr_ratio: 0.0

train:
  steps: 150
  batch_size: 32
  log_every: 5
  eval_every: 75
