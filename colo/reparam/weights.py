"""Find a model's weights, with everyone who shares them, and match them against the user's targets.

A target either *names* a weight, as `embed_tokens` does, or only *sweeps it up*, as `model.layers.3` and `*` do. A
named weight is always taken. One that is swept up is skipped if it is a vector, an embedding or frozen.
"""

import difflib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from colo.errors import ColoError
from colo.tensor.frozen import frozen_prefixes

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
class OwnedWeight:
    """A parameter, or the module that derives a weight, and all the places that hold it."""

    value: nn.Parameter | nn.Module
    owners: list[Owner]

    @property
    def name(self) -> str:
        """The name that `named_parameters` gives it."""
        return self.owners[0].name


class TargetMatch(NamedTuple):
    """A weight that a target reaches."""

    weight: OwnedWeight
    is_named: bool  # False if the target only sweeps it up, as a wildcard or the name of a whole block does


def join(*names: str) -> str:
    """A dotted name. The root module's path is empty, and adds nothing."""
    return ".".join(name for name in names if name)


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is Hugging Face's Conv1D, a linear layer that stores its weight as (inputs, outputs)."""
    # By name, so that a model without transformers does not pay for importing it.
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "nf")


def find_weights(model: nn.Module) -> list[OwnedWeight]:
    """Return each weight once, in the order of `named_parameters`. A parametrized weight's parts are not weights."""
    found: dict[int, OwnedWeight] = {}
    frozen = frozen_prefixes(model)
    for path, module in model.named_modules(remove_duplicate=False):
        if "parametrizations" in path.split(".") or path.startswith(frozen):
            continue
        held: dict[str, nn.Parameter | nn.Module] = {}
        for attribute, chain in parametrizations(module).items():
            held[attribute] = chain[0]
        held |= module.named_parameters(recurse=False, remove_duplicate=False)
        for attribute, value in held.items():
            weight = found.setdefault(id(value), OwnedWeight(value, []))
            weight.owners.append(Owner(path, module, attribute))
    return list(found.values())


def parametrizations(module: nn.Module) -> dict[str, nn.ModuleList]:
    """For each parametrized attribute of the module, the chain of modules that computes it."""
    if not parametrize.is_parametrized(module):
        return {}
    return dict(module.get_submodule("parametrizations").named_children())  # type: ignore[arg-type]


def as_targets(targets: str | Iterable[str] | None, option: str) -> tuple[str, ...] | None:
    """The value of the config key `option`, which may be one name or several, as a tuple."""
    if targets is None:
        return None
    is_list = isinstance(targets, Iterable) and not isinstance(targets, str)
    listed: tuple[Any, ...] = tuple(targets) if is_list else (targets,)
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


def reach(target: str, weights: Sequence[OwnedWeight]) -> list[TargetMatch]:
    """Return the weights at or under `target`."""
    candidates = set()
    for weight in weights:
        for owner in weight.owners:
            candidates.update(_ancestry(owner.name))
    hits = matching(target, candidates)

    # A target can name a weight only if its last component is spelt out. A bare "weight" is the ending of nearly all.
    last = target.removesuffix(".weight").rpartition(".")[2]
    has_wildcard = any(symbol in last for symbol in "*?[")
    is_specific = not has_wildcard and (target in hits or last != "weight")

    matches = []
    for weight in weights:
        if any(hits.intersection(_ancestry(owner.name)) for owner in weight.owners):
            is_named = is_specific and any(_is_named(owner, hits) for owner in weight.owners)
            matches.append(TargetMatch(weight, is_named))
    return matches


def select(
    weights: Sequence[OwnedWeight],
    targets: Sequence[str] | None,
    spared: set[str],
    reason_to_skip: Callable[[OwnedWeight], str | None],
    kind: str,
) -> list[OwnedWeight]:
    """Return the weights that the targets name, and those that they sweep up and that there is no reason to skip.

    A target that selects nothing is refused, since it is most likely misspelt. `kind` is the subject of such messages.
    """
    chosen: set[str] = set()
    for target in targets or ("*",):
        matches = reach(target, weights)
        if not matches:
            raise ColoError(f"{kind}'s target '{target}' matches no weight. {suggest(target, weights)}")

        matches = [match for match in matches if match.weight.name not in spared]
        if not matches:
            raise ColoError(
                f"{kind}'s target '{target}' matches only heads, which train in full. "
                "Drop the target, or set reparam.heads=[] to adapt them."
            )

        skipped = []  # a sentence on each
        for weight, is_named in matches:
            if not is_named and (reason := reason_to_skip(weight)):
                skipped.append(f"'{weight.name}' {reason}")
            else:
                chosen.add(weight.name)
        if len(skipped) == len(matches):
            where = f"under '{target}'" if targets else "in this model"
            raise ColoError(
                f"{kind} skips all {len(matches)} weights {where}: {'; '.join(skipped[:3])}. "
                "Name those that you want in targets."
            )
    return [weight for weight in weights if weight.name in chosen]


def suggest(target: str, weights: Sequence[OwnedWeight]) -> str:
    """Advice for a target that matches nothing."""
    names, endings = [], []
    for weight in weights:
        for owner in weight.owners:
            names.append(owner.name)
            endings.append(owner.path.rpartition(".")[2] or owner.attribute)
    if not names:
        return "The model has none."
    endings = list(dict.fromkeys(endings))
    advice = f"Use a full name such as '{names[0]}', or an ending: {', '.join(endings[:24])}."
    if close := difflib.get_close_matches(target, endings + names, n=1):
        return f"Did you mean '{close[0]}'? {advice}"
    return advice


def why_not_a_matrix(weight: OwnedWeight) -> str | None:
    """None for the matrix or kernel of an ordinary layer. Otherwise the end of a sentence that says what it is."""
    assert isinstance(weight.value, nn.Parameter)
    shape = weight.value.shape
    for _, module, attribute in weight.owners:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "emb" in attribute:
            return "is an embedding, or tied to one"
        # A class token or a per-channel scale has dimensions of size 1 only so that it broadcasts.
        long_dims = sum(size > 1 for size in shape)
        broadcasts = attribute != "weight" and (shape[:1] == (1,) or long_dims < 2)
        if len(shape) < 2 or broadcasts or isinstance(module, nn.LayerNorm | nn.RMSNorm):
            return "is a vector"
    return None


def _ancestry(name: str) -> list[str]:
    """For "a.b.c", the names "a", "a.b" and "a.b.c"."""
    pieces = name.split(".")
    return [".".join(pieces[:count]) for count in range(1, len(pieces) + 1)]


def _is_named(owner: Owner, hits: set[str]) -> bool:
    """A layer's name also stands for its `weight`."""
    return owner.name in hits or (owner.attribute == "weight" and owner.path in hits)
