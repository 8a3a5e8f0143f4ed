"""All that an optimizer remembers between steps, in a form that can be restored on another layout.

It comes in two parts. The tensors that it keeps for each weight are shards, like the weights themselves, or lie
whole on the weight's owner. The rest is small, so it is pickled: step counts, the lists and dicts around those tensors,
and whatever the optimizer has written into its parameter groups or onto itself.
"""

from __future__ import annotations

import io
import logging
import numbers
import pickle
import random
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from colo.comm.mesh import world_rank
from colo.parallel.weights.weight import Weight
from colo.precision.stores import Store
from colo.precision.update import Updater
from colo.tensor import LocalShard, Mesh, ShardingSpec

logger = logging.getLogger(__name__)

SavedTensors: TypeAlias = Mapping[tuple[str, str], tuple[tuple[int, ...], torch.dtype]]
"""The shape and dtype of each saved tensor, by weight name and state key."""

Values: TypeAlias = dict[tuple[str, str], dict[Any, bytes]]
"""Pickles by key, for each place that holds state.

The places are ("state", weight name), ("group", weight name), and ("optimizer", "attributes" or "state" or "own").
A group goes by the names of its weights, because its index may differ between pipeline stages.
"""

# The update hands these to a fused kernel as attributes of the optimizer, anew for each step.
_SET_BY_THE_UPDATE = ("grad_scale", "found_inf")
# These attributes of every optimizer are saved in other ways, or are settings.
_STANDARD_ATTRIBUTES = ("state", "param_groups", "defaults")
_RANDOM_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)


class OptimizerState:
    """Takes an optimizer's state apart for saving, and puts it together again.

    Make it before the first step: an entry of a group that still has its first value is a setting, and not state.
    Settings are not saved, so a resumed run takes them from its own config.
    """

    def __init__(self, updater: Updater, weights: Mapping[str, Weight], *, is_whole: bool) -> None:
        """`is_whole` says that every rank's optimizer has all of every weight."""
        self._optimizer = updater.optimizer
        self._owners = updater.owners
        # By weight name, the optimizer's parameter. A weight whose state another rank owns is left out.
        self._handles: dict[str, Tensor] = {}
        for name, handle in updater.handles.items():
            if updater.owners.get(name, world_rank()) == world_rank():
                self._handles[name] = handle
        self._weights = weights
        self.differences: list[str] = []  # warnings of state that a checkpoint cannot hold faithfully
        if self._optimizer is None:
            return  # with no handles, there are no shards either
        self._first_groups = [_pickle_entries(_options(group)) for group in self._optimizer.param_groups]
        self._first_attributes = _pickle_entries(self._attributes())
        # A wrapper such as Lookahead keeps state where only its own `state_dict` finds it. That names no weight and
        # no shard, so it fits only an optimizer that has everything.
        has_own_format = type(self._optimizer).state_dict is not torch.optim.Optimizer.state_dict
        self._uses_own_format = has_own_format and is_whole
        self._is_whole = is_whole

    def shards(self) -> dict[tuple[str, str], LocalShard]:
        """This rank's tensors, by weight name and state key. One inside a list or dict has the key `<key>.<number>`."""
        shards = {}
        for name, handle in self._handles.items():
            weight = self._weights[name]
            _, tensors = self._take_apart(handle)
            for key, tensor in tensors.items():
                if name in self._owners:
                    shards[name, key] = _held_alone(tensor, weight)
                    continue
                if tensor.shape == handle.shape:
                    shards[name, key] = weight.view_of(tensor)
                    continue
                # Anything else, such as a step count or Adafactor's row means, is taken to be the same on all ranks.
                is_sharded = tuple(handle.shape) != weight.shape
                is_reshaped_shard = is_sharded and tensor.numel() == handle.numel() > 1
                if is_reshaped_shard:
                    self._warn_of_misplaced_tensor(key)
                replicated = ShardingSpec.split(weight.spec.mesh)
                shards[name, key] = LocalShard.of(tensor, replicated, tuple(tensor.shape))
        return shards

    def is_saved_here(self, name: str) -> bool:
        """False on all but the first of the owners of a weight's replicas. Each takes itself for the only one."""
        return name not in self._owners or self._weights[name].shard().primary

    def values(self) -> Values:
        """A copy of everything that `shards` leaves out."""
        values: Values = {}
        names = {handle: name for name, handle in self._handles.items()}
        for group, first in zip(self._optimizer.param_groups, self._first_groups, strict=False):
            changed = _changed(_pickle_entries(_options(group)), first)
            self._check_same_on_all_ranks({key: group[key] for key in changed})
            for handle in group["params"]:
                if handle in names:
                    values["group", names[handle]] = changed
        for name, handle in self._handles.items():
            values["state", name], _ = self._take_apart(handle)
        of_no_weight = {key: value for key, value in self._optimizer.state.items() if not isinstance(key, Tensor)}
        self._check_same_on_all_ranks(of_no_weight)
        values["optimizer", "state"] = _pickle_entries(of_no_weight)
        values["optimizer", "attributes"] = _changed(_pickle_entries(self._attributes()), self._first_attributes)
        if self._uses_own_format:
            values["optimizer", "own"] = _pickle_entries(self._optimizer.state_dict())
        return values

    def make_room(self, saved: SavedTensors) -> None:
        """The first step of restoring: replace the state with blank tensors, for `shards` to be written into."""
        self._optimizer.state.clear()
        for (name, key), (shape, dtype) in saved.items():
            if name in self._handles:
                self._optimizer.state[self._handles[name]][key] = self._blank(name, tuple(shape), dtype)

    def load_values(self, values: Values, device: torch.device) -> None:
        """The last step of restoring: put the tensors back in their containers, beside everything else."""
        optimizer = self._optimizer
        for name, handle in self._handles.items():
            if pickles := values.get(("state", name)):
                tensors = optimizer.state[handle]
                optimizer.state[handle] = {key: _loads(data, tensors.__getitem__) for key, data in pickles.items()}
        optimizer.state.update(_unpickle_entries(values["optimizer", "state"], device))

        if self._uses_own_format and ("optimizer", "own") in values:
            # `load_state_dict` also brings back the saved run's settings, which this run's own must replace.
            settings = [_options(group) for group in optimizer.param_groups]
            optimizer.load_state_dict(_unpickle_entries(values["optimizer", "own"], device))
            for group, own_settings in zip(optimizer.param_groups, settings, strict=True):
                group.update(own_settings)

        names = {handle: name for name, handle in self._handles.items()}
        for group in optimizer.param_groups:
            held = [names[handle] for handle in group["params"] if handle in names]
            if held:
                group.update(_unpickle_entries(values.get(("group", held[0]), {}), device))
        vars(optimizer).update(_unpickle_entries(values["optimizer", "attributes"], device))

    def _take_apart(self, handle: Tensor) -> tuple[dict[Any, bytes], dict[str, Tensor]]:
        """One weight's state as pickles in which a key stands for each tensor, and the tensors by those keys."""
        pickles: dict[Any, bytes] = {}
        tensors: dict[str, Tensor] = {}
        for key, value in self._optimizer.state.get(handle, {}).items():
            try:
                pickles[key], inside = _pickle_around_tensors(str(key), value)
            except _PICKLING_ERRORS as error:
                logger.warning("The optimizer's %r cannot be saved (%s), so a resumed run will lack it.", key, error)
                continue
            tensors |= inside
        return pickles, tensors

    def _attributes(self) -> dict[str, Any]:
        """What the optimizer keeps on itself, such as a count of steps or a random generator."""
        attributes = {}
        for name, value in vars(self._optimizer).items():
            if name not in (*_STANDARD_ATTRIBUTES, *_SET_BY_THE_UPDATE) and _is_small_state(value):
                attributes[name] = value
        return attributes

    def _check_same_on_all_ranks(self, entries: Mapping[Any, Any]) -> None:
        """One rank saves these entries for all, which is wrong for a tensor that follows the shards of a weight."""
        if self._is_whole:
            return
        for key, value in entries.items():
            with suppress(*_PICKLING_ERRORS):
                _, tensors = _pickle_around_tensors(str(key), value)
                if any(tensor.numel() > 1 for tensor in tensors.values()):
                    self._warn_of_misplaced_tensor(key)

    def _warn_of_misplaced_tensor(self, key: Any) -> None:
        """Warns once for each key, however many weights and saves it turns up in."""
        difference = (
            f"A resume of this run differs from one device: the optimizer's {key!r} is saved as if all ranks had the "
            "same, because it is not in optimizer.state[weight] with that weight's shape. Keep it there, or use "
            "parallel=ddp with no pipeline."
        )
        if difference not in self.differences:
            logger.warning("%s", difference)
            self.differences.append(difference)

    def _blank(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A tensor for saved state to be read into, placed where the optimizer itself would have put it."""
        weight = self._weights[name]
        if shape and shape == weight.shape:
            return weight.memory.allocate(self._handles[name].shape, dtype)
        # Step counts stay on the CPU unless the optimizer's kernel reads them.
        kernel_reads = any(group.get("fused") or group.get("capturable") for group in self._optimizer.param_groups)
        if shape or kernel_reads:
            return torch.zeros(shape, dtype=dtype, device=weight.memory.device)
        return torch.zeros((), dtype=dtype, device="cpu")


def _held_alone(state: Tensor, weight: Weight) -> LocalShard:
    """An owner's state is whole, and no other rank has a part of it: it lies on a mesh of one rank."""
    whole = Weight(weight.name, tuple(state.shape), ShardingSpec.split(Mesh((1,))), False, Store(state), weight.memory)
    return whole.view_of(state)


def _is_small_state(value: Any) -> bool:
    """Whether this is a number, a random generator or a container of them, and so can be replaced by a copy."""
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.requires_grad
    if isinstance(value, dict):
        return all(_is_small_state(item) for item in value.items())
    if isinstance(value, list | tuple | set | deque):
        return all(_is_small_state(item) for item in value)
    return value is None or isinstance(value, (numbers.Number, str, *_RANDOM_GENERATORS))


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter group without its parameters."""
    return {key: value for key, value in group.items() if key != "params"}


def _changed(now: Mapping[Any, bytes], first: Mapping[Any, bytes]) -> dict[Any, bytes]:
    return {key: data for key, data in now.items() if first.get(key) != data}


def _pickle_around_tensors(key: str, value: Any) -> tuple[bytes, dict[str, Tensor]]:
    """A pickle of `value` in which a key stands for each tensor, and the tensors by those keys."""
    tensors: dict[str, Tensor] = {}
    key = key.replace("/", "|")  # a checkpoint puts a slash between the weight's name and the key

    def set_aside(tensor: Tensor) -> str:
        tensor_key = key if tensor is value else f"{key}.{len(tensors)}"
        tensors[tensor_key] = tensor
        return tensor_key

    return _dumps(value, set_aside), tensors


def _pickle_entries(entries: Mapping[Any, Any]) -> dict[Any, bytes]:
    """Each value with its tensors inside it. What cannot be pickled, such as a lambda, is taken for a setting."""

    def by_value(tensor: Tensor) -> tuple[bytes, bool]:
        content = io.BytesIO()
        torch.save(tensor.detach().to("cpu", copy=True), content)
        return content.getvalue(), tensor.is_cpu

    pickles = {}
    for key, value in entries.items():
        try:
            pickles[key] = _dumps(value, by_value)
        except _PICKLING_ERRORS:
            continue
    return pickles


def _unpickle_entries(pickles: Mapping[Any, bytes], device: torch.device) -> dict[Any, Any]:
    """A tensor that was on the saving rank's GPU comes back on `device`."""

    def from_value(saved: tuple[bytes, bool]) -> Tensor:
        content, was_on_cpu = saved
        tensor = torch.load(io.BytesIO(content), weights_only=True)
        return tensor if was_on_cpu else tensor.to(device)

    return {key: _loads(data, from_value) for key, data in pickles.items()}


def _dumps(value: Any, stand_in: Callable[[Tensor], Any]) -> bytes:
    """`pickle.dumps`, with `stand_in(tensor)` in place of each tensor, however deep it lies."""
    content = io.BytesIO()
    _TensorlessPickler(content, stand_in).dump(value)
    return content.getvalue()


def _loads(data: bytes, tensor_for: Callable[[Any], Tensor]) -> Any:
    """The inverse of `_dumps`: `tensor_for(stand_in)` gives each tensor back."""
    return _TensorlessUnpickler(io.BytesIO(data), tensor_for).load()


class _TensorlessPickler(pickle.Pickler):
    """Writes a stand-in for each tensor, by pickle's hook for objects that are stored elsewhere."""

    def __init__(self, file: io.BytesIO, stand_in: Callable[[Tensor], Any]) -> None:
        super().__init__(file)
        self._stand_in = stand_in

    def persistent_id(self, value: Any) -> Any:
        return self._stand_in(value) if isinstance(value, Tensor) else None


class _TensorlessUnpickler(pickle.Unpickler):
    """Reads what `_TensorlessPickler` wrote, and asks for the tensor behind each stand-in."""

    def __init__(self, file: io.BytesIO, tensor_for: Callable[[Any], Tensor]) -> None:
        super().__init__(file)
        self._tensor_for = tensor_for

    def persistent_load(self, stand_in: Any) -> Tensor:
        return self._tensor_for(stand_in)
