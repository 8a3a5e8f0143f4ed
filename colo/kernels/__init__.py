"""Fused operators on plain local tensors, which save launches or memory over what a model spells out.

Start with `operators`, which lists those that a graph can call, and points to the module of each. `update` is the
optimizer's step. Nothing here knows about plans: an operator that spans ranks is handed its `Group`.
"""
