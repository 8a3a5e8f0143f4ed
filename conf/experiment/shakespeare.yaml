# @package _global_
# nanoGPT's CPU recipe for characters, on a Llama. Give it the text with data.path.
defaults:
  - override /model: tiny
  - override /task: causal_lm
  - override /optim: adamw
  - override /lr_schedule: cosine

model:
  hidden_size: 128
  layers: 4
  heads: 4
  intermediate_size: 344  # as many weights as a GPT's MLP of width 512

data:
  tokenizer: chars
  seq_len: 64
  val_fraction: 0.1

optim:
  lr: 1.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
  decay_vectors: false

lr_schedule:
  warmup_steps: 100
  min_lr_ratio: 0.1

train:
  steps: 2000
  batch_size: 12
  clip_norm: 1.0
  log_every: 10
  eval_every: 500
