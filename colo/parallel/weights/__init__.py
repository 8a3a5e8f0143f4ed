"""What happens to the weights that colo manages itself, between their store and the operators that read them.

Start with `fetcher`, which hands out weights and collects their gradients. `votes` keeps the collectives of eager code
in one order, `copies` moves offloaded weights, and `replicas` checks that copies on different ranks are equal.
"""
