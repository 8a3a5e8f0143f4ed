"""The frozen weights that a checkpoint leaves out, because the model's own files still hold them.

A resumed run builds its model from those files anyway. The checkpoint keeps a digest of each such weight, by which the
run makes sure that it has read the same values. Both functions are collective.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from colo.checkpoint.folder import Checkpoint
from colo.comm.peers import Peers, SharedError
from colo.parallel.weights.digest import digest_term
from colo.parallel.weights.weight import Weight

if TYPE_CHECKING:
    from colo.engine import Engine


def weights_to_leave_out(engine: Engine, peers: Peers) -> dict[str, str]:
    """By name, the digest of each frozen weight that came from the model's files and has not been changed since."""
    frozen = [name for name, entry in engine.plan.entries.items() if not entry.trainable]
    if not frozen:
        return {}
    weights = engine.internals.sharded.weights
    terms = {}
    must_stay = []  # a flag for each frozen weight
    for name in frozen:
        weight = weights.get(name)
        if weight is None:  # another stage holds it
            must_stay.append(0)
        elif weight.origin is not None and _present_term(engine, weight) == weight.origin.as_stored:
            must_stay.append(0)
            terms[name] = weight.origin.in_files
        else:
            must_stay.append(1)
    names = [name for name, stays in zip(frozen, peers.maximum(must_stay), strict=True) if not stays]
    return _digests(engine, peers, names, terms)


def require_same_base(engine: Engine, peers: Peers, checkpoint: Checkpoint) -> None:
    """Refuses unless the engine has started with the very values that the checkpoint leaves out."""
    saved: dict[str, str] = checkpoint.manifest.get("left_out_digests", {})
    terms = {}
    for name, weight in engine.internals.sharded.weights.items():
        if name in saved:
            # A weight that is no longer frozen has no origin, but is stored with all its bits.
            terms[name] = weight.origin.in_files if weight.origin else _present_term(engine, weight)
    found = _digests(engine, peers, list(saved), terms)
    if changed := [name for name in saved if found[name] != saved[name]]:
        base = checkpoint.manifest["identity"]["config"].get("model", {}).get("name")
        where = f"model.name={base}" if base else "the model's files"
        raise SharedError(
            f"Cannot resume from {checkpoint.path}: the base model has changed. The checkpoint leaves out "
            f"{len(saved)} frozen weights that it read from {where}, and {len(changed)} of them now have other values, "
            f"such as {changed[0]}. Restore those files, or name a copy of them with model.name or model.revision and "
            "add 'checkpoint.allow_changes=[model]'."
        )


def _present_term(engine: Engine, weight: Weight) -> int:
    return digest_term(weight.read(), weight.spec, weight.shape, engine.device)


def _digests(engine: Engine, peers: Peers, names: Sequence[str], terms: Mapping[str, int]) -> dict[str, str]:
    """Adds up the ranks' terms. Of a shard's replicas, in all stages, only the first counts."""
    if not names:
        return {}
    position = peers.rank // engine.plan.stage_mesh.size
    weights = engine.internals.sharded.weights
    own_terms = []
    for name in names:
        counts = name in terms and weights[name].shard().primary and position == engine.plan.holders(name)[0]
        own_terms.append(terms[name] if counts else 0)
    sums = torch.tensor(own_terms)
    if peers.size > 1:
        dist.all_reduce(sums, group=peers.group)
    return {name: f"{total % 2**64:016x}" for name, total in zip(names, sums.tolist(), strict=True)}
