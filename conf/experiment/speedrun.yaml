# @package _global_
# The shortest way that we found to readable text: a shallow Llama on characters, with Muon. Give it the text with
# data.path.
defaults:
  - override /model: tiny
  - override /task: causal_lm
  - override /optim: muon
  - override /lr_schedule: wsd

model:
  hidden_size: 128
  layers: 2
  heads: 4
  intermediate_size: 256

data:
  tokenizer: chars
  seq_len: 64
  val_fraction: 0.1

optim:
  lr: 1.0e-2
  momentum: 0.9
  betas: [0.9, 0.99]
  weight_decay: 0.1
  decay_vectors: false

lr_schedule:
  warmup_steps: 10
  decay_steps: 150

train:
  steps: 300
  batch_size: 32
  log_every: 50
  eval_every: 0
  eval_at_start: false
