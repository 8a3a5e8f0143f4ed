_target_: colo.optim.AdamW
lr: 1.0e-3
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
decay_vectors: true  # false spares biases and normalisation weights
