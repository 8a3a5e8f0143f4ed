"""How ranks find each other and exchange tensors. Nothing here knows of models or weights.

Start with `mesh`, the grid of ranks, and then `collectives`, whose `Group` runs an all-reduce, an all-gather and so on
along the grid's axes. It hands device tensors to `backend`, and CPU tensors to `pairwise`. `joining` and `groups` set
torch.distributed up, and `peers` passes Python objects between the ranks.
"""
