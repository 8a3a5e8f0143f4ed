"""Operators on plain local tensors that take a GPU's fast path: attention, matrix products and the update."""
