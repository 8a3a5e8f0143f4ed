"""Updates by optimizers that must see whole matrices, however those are sharded.

Each matrix has one *owner* rank, and `exchange` takes its shards there and back. `muon` sends only the update, for the
matrices that `hidden` finds. `whole_weights` serves any other optimizer, by running all of it on the owners.
"""
