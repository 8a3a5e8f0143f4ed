"""How a weight gets from its store to the operators that read it, and how its gradient gets back.

Start with `managed_weight` for the state of one weight, and then follow it:

- Forward: `fetch_on_use` catches the operator and asks the `fetcher`. That takes the weight from `prefetch`, whose
  all-gathers the `gatherer` has started a bucket ahead.
- Backward: the autograd nodes in `fetcher` and `layers` add to the weight's `unreduced_grad`. The `reducer`
  reduce-scatters or all-reduces that in buckets, and leaves this rank's shard in `Weight.grad` for the optimizer.
- `collectives` starts both kinds of collective in one order on all ranks, by `negotiation` where the code is eager.

`inventory` lists a model's weights, `offload` and `copies` keep them off the device, `changes` follows what the caller
does to them between steps, and `replicas` checks that the ranks' copies are equal.
"""
