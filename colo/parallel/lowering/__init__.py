"""The parts of `colo.parallel.lowering`.

`wiring` says which values pass between a program's segments, whatever the batch's shape. `emit` writes one segment as
an FX graph for one shape. `compiled` does that for torch.compile, with the operators in `custom_ops`.
"""
