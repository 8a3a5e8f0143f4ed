"""The algorithms under `colo.comm.collectives`, whose work on one rank does not grow with the number of ranks.

`flat` lays tensors out for NCCL's collectives, and `host` combines small CPU tensors.
"""
