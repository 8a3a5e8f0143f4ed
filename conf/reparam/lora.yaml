_target_: colo.reparam.LoRA
targets: null  # a dotted name, a pattern or a list; null: every trainable linear layer and convolution
rank: 8
alpha: 16  # the update is scaled by alpha / rank
heads: null  # modules that train in full; null: a Hugging Face model's classification head
experts: false  # true also adapts each expert of a mixture
