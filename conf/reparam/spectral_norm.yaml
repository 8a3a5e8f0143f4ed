_target_: colo.reparam.SpectralNorm
targets: null  # a dotted name, a pattern or a list; null: every trainable matrix but the embeddings
dim: null  # the dim that gives the matrix its rows; null: the output channels
iterations: 1  # power iterations per optimizer step
