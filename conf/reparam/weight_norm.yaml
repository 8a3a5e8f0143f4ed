_target_: colo.reparam.WeightNorm
targets: null  # a dotted name, a pattern or a list; null: every trainable matrix but the embeddings
dim: 0  # one norm for each index of this dim; null: one for the whole weight
