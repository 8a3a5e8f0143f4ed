"""What a kernel knows about a tensor that it made, for whoever gets that tensor next.

A graph or autograd passes the tensor on, with no place for a second result. So the facts are kept here, for as long as
the tensor lives. Each only saves memory or work: a reader that finds none does the safe thing.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_sources = WeakIdKeyDictionary()
_unshared_gradients = WeakIdKeyDictionary()
_most_targets = WeakIdKeyDictionary()


def note_sources(tensor: Tensor, remake: Callable[..., Tensor], *sources: Tensor) -> None:
    """Say that ``remake(*sources)`` gives ``tensor`` again, and that autograd keeps the sources anyway."""
    _sources[tensor] = remake, sources


def sources_of(tensor: Tensor) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
    """What was given to `note_sources`. Any other tensor has no sources, and is remade from itself."""
    return _sources.get(tensor, (Tensor.detach, ()))


def note_unshared(gradient: Tensor) -> None:
    """Say that nothing else holds this fp32 gradient, so whoever receives it may keep it and add to it."""
    _unshared_gradients[gradient] = True


def is_unshared(gradient: Tensor) -> bool:
    return gradient in _unshared_gradients


def note_most_targets(labels: Tensor, ignored: int, count: int) -> None:
    """Say that at most ``count`` of the labels are other than ``ignored``. The device could not tell without a wait."""
    _most_targets[labels] = ignored, count


def most_targets(labels: Tensor, ignored: int) -> int | None:
    noted_ignored, count = _most_targets.get(labels, (None, None))
    return count if noted_ignored == ignored else None
