"""Turn a plan's `Program` into code that this rank runs on plain local tensors, with its collectives written in.

Start with `stages`: a `LoweredStage` calls one function for each segment of the graph, such as a block. `wiring` says
which values pass between the segments, whatever the batch's shape. `emit` writes one segment as an FX graph for one
shape, and `compiled` does that for torch.compile, with the operators in `custom_ops`.
"""
