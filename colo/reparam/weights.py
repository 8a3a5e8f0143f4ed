"""Find a model's weights, with everyone who shares them, and match them against the user's targets."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from colo.errors import ColoError

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Owner(NamedTuple):
    """A module that holds a weight, under `attribute`."""

    path: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return join(self.path, self.attribute)


@dataclass
class Weight:
    """A parameter, or the module that derives a weight, and all the places that hold it."""

    value: nn.Parameter | nn.Module
    owners: list[Owner]

    @property
    def name(self) -> str:
        return self.owners[0].name


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is Hugging Face's Conv1D, a linear layer that stores its weight as (inputs, outputs)."""
    # By name, so that a model without transformers does not pay for importing it.
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "nf")


def find_weights(model: nn.Module) -> list[Weight]:
    """Return each weight once, in the order of `named_parameters`. A parametrized weight's parts are not weights."""
    found: dict[int, Weight] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if "parametrizations" in path.split("."):
            continue
        held: dict[str, nn.Parameter | nn.Module] = {
            attribute: chain[0] for attribute, chain in parametrizations(module).items()
        }
        held |= module.named_parameters(recurse=False, remove_duplicate=False)
        for attribute, value in held.items():
            found.setdefault(id(value), Weight(value, [])).owners.append(Owner(path, module, attribute))
    return list(found.values())


def parametrizations(module: nn.Module) -> dict[str, nn.ModuleList]:
    if not parametrize.is_parametrized(module):
        return {}
    return dict(module.get_submodule("parametrizations").named_children())  # type: ignore[arg-type]


def as_targets(targets: str | Iterable[str] | None, option: str) -> tuple[str, ...] | None:
    if targets is None:
        return None
    listed = tuple(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else (targets,)
    if not all(isinstance(target, str) and target for target in listed):
        raise ColoError(
            f"{option} is {targets!r}. Give a dotted name, a pattern such as '*.q_proj', or a list of them."
        )
    return listed


def matching(target: str, names: Iterable[str]) -> set[str]:
    """Return the name that equals `target`, or failing that those whose last components fit it as a glob."""
    names = set(names)
    if target in names:
        return {target}
    return {name for name in names if fnmatchcase(name, target) or fnmatchcase(name, f"*.{target}")}


def reach(target: str, weights: Sequence[Weight]) -> list[tuple[Weight, bool]]:
    """Return the weights at or under `target`, and for each whether the target names it, or only sweeps it up."""
    chains = {owner.name: _ancestry(owner.name) for weight in weights for owner in weight.owners}
    hits = matching(target, (name for chain in chains.values() for name in chain))
    last = target.removesuffix(".weight").rpartition(".")[2]
    literal = (target in hits or last != "weight") and not any(symbol in last for symbol in "*?[")
    return [
        (weight, literal and any(_is_named(owner, hits) for owner in weight.owners))
        for weight in weights
        if any(hits.intersection(chains[owner.name]) for owner in weight.owners)
    ]


def select(
    weights: Sequence[Weight],
    targets: Sequence[str] | None,
    spared: set[str],
    reason_to_skip: Callable[[Weight], str | None],
    kind: str,
) -> list[Weight]:
    """Return the weights that the targets name, and those that they sweep up and that there is no reason to skip."""
    chosen: set[str] = set()
    for target in targets or ("*",):
        reached = reach(target, weights)
        if not reached:
            raise ColoError(f"{kind}'s target '{target}' matches no weight. {suggest(target, weights)}")
        reached = [(weight, named) for weight, named in reached if weight.name not in spared]
        if not reached:
            raise ColoError(
                f"{kind}'s target '{target}' matches only heads, which train in full. "
                "Drop the target, or set reparam.heads=[] to adapt them."
            )
        picked = {weight.name for weight, named in reached if named or not reason_to_skip(weight)}
        if not picked:
            where = f"under '{target}'" if targets else "in this model"
            reasons = "; ".join(f"'{weight.name}' {reason_to_skip(weight)}" for weight, _ in reached[:3])
            raise ColoError(
                f"{kind} skips all {len(reached)} weights {where}: {reasons}. Name those that you want in targets."
            )
        chosen |= picked
    return [weight for weight in weights if weight.name in chosen]


def suggest(target: str, weights: Sequence[Weight]) -> str:
    owners = [owner for weight in weights for owner in weight.owners]
    if not owners:
        return "The model has none."
    endings = list(dict.fromkeys(owner.path.rpartition(".")[2] or owner.attribute for owner in owners))
    close = difflib.get_close_matches(target, endings + [owner.name for owner in owners], n=1)
    guess = f"Did you mean '{close[0]}'? " if close else ""
    return f"{guess}Use a full name such as '{owners[0].name}', or an ending: {', '.join(endings[:24])}."


def why_not_a_matrix(weight: Weight) -> str | None:
    assert isinstance(weight.value, nn.Parameter)
    shape = weight.value.shape
    for _, module, attribute in weight.owners:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "emb" in attribute:
            return "is an embedding, or tied to one"
        # A class token or a per-channel scale has dimensions of size 1 only so that it broadcasts.
        broadcasts = attribute != "weight" and (shape[:1] == (1,) or sum(size > 1 for size in shape) < 2)
        if len(shape) < 2 or broadcasts or isinstance(module, nn.LayerNorm | nn.RMSNorm):
            return "is a vector"
    return None


def _ancestry(name: str) -> list[str]:
    pieces = name.split(".")
    return [".".join(pieces[:count]) for count in range(1, len(pieces) + 1)]


def _is_named(owner: Owner, hits: set[str]) -> bool:
    return owner.name in hits or (owner.attribute == "weight" and owner.path in hits)
