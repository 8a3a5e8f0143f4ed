# Muon on the hidden matrices, and AdamW on embeddings, the head and vectors.
_target_: colo.optim.Muon
lr: 1.0e-3
weight_decay: 0.1
momentum: 0.95
adjust_lr_fn: match_rms_adamw  # lets Muon share AdamW's rate; with original, set adamw_lr too
adamw_lr: null                 # null is optim.lr
decay_vectors: true            # false spares biases and normalisation weights
