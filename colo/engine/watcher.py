"""See what the operators of a trial pass do: which weights they change, what they draw and how much they allocate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from colo import compat
from colo.tensor import ColoParameter
from colo.tensor.hooks import tensors_in
from colo.tensor.modules import slot_of

# What stands in for every draw of these operators. No row then depends on its place in the batch.
_FIXED_DRAWS = {"bernoulli": 1, "rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5, "exponential": 0.5}
_CLASS_LOSSES = (torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default)
_PLAIN_TYPES = (Tensor, nn.Parameter)


class Watcher:
    """Sees every operator of a trial. With ``fixes_draws`` it replaces random numbers by constants."""

    def __init__(self, model: nn.Module, fixes_draws: bool) -> None:
        self._fixes_draws = fixes_draws
        self._slots = {path: slot_of(model, path) for path, _ in model.named_parameters()}
        self.changed: dict[str, tuple[Tensor, Tensor]] = {}  # by path, a weight's memory and its earlier content
        self.drew = False  # whether the result depends on chance
        self.used_data = False  # whether `.data` was taken of something other than a weight
        self.class_weights: Tensor | None = None  # of a cross-entropy, if it has any
        self.made_bytes = 0  # of all results in forward: a bound on the activations

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _Functions(self._function), _Operators(self._operator):
            yield

    def changed_values(self) -> dict[str, Tensor]:
        """By path, the present content of each weight that the pass has changed."""
        return {path: memory.clone() for path, (memory, _) in self.changed.items() if not _is_freed(memory)}

    def undo_changes(self) -> None:
        for memory, content in self.changed.values():
            if not _is_freed(memory):
                memory.copy_(content)

    def _function(self, function: Any, args: Any) -> None:
        """Notice `.data`, which never reaches the dispatcher."""
        if function in (compat.GET_DATA, compat.SET_DATA) and not compat.in_backward():
            path = self._weight_in(args[0])
            if path is None:
                self.used_data = True
            elif function == compat.SET_DATA:
                self._before_change(path)

    def _operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        written = compat.written_arguments(operator, args, kwargs)
        for tensor in tensors_in(written):
            if path := self._weight_in(tensor):
                self._before_change(path)
        if operator in _CLASS_LOSSES and args[2] is not None:  # (log probabilities, labels, weights, ...)
            self.class_weights = args[2].detach().clone()
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        result = self._draw(operator, args, kwargs) if is_random else operator(*args, **kwargs)
        if not (written or operator.is_view or compat.in_backward()):
            for tensor in tensors_in(result):
                self.made_bytes += tensor.numel() * tensor.element_size()
        return result

    def _weight_in(self, tensor: Tensor) -> str | None:
        """The path of a weight in this tensor's memory. The model is asked anew, since FSDP2 swaps its weights."""
        with compat.subclasses_disabled():
            if tensor.layout is not torch.strided:
                return None
            for path, (table, name) in self._slots.items():
                weight = table.get(name)
                if weight is None or not (type(weight) in _PLAIN_TYPES or isinstance(weight, ColoParameter)):
                    continue  # a DTensor has no memory of its own
                if compat.same_storage(weight, tensor) and _may_overlap(weight, tensor):
                    return path
        return None

    def _before_change(self, path: str) -> None:
        if path not in self.changed:
            table, name = self._slots[path]
            with compat.subclasses_disabled():
                memory = table[name].detach()
            self.changed[path] = memory, memory.clone()

    def _draw(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a random operator, and note whether its result still depends on chance."""
        names = compat.argument_names(operator)
        given = dict(zip(names, args, strict=False)) | kwargs
        name = operator.overloadpacket.__name__.rstrip("_").removesuffix("_like")
        if "dropout_p" in names:  # an attention kernel
            self.drew |= bool(given.get("dropout_p")) and not self._fixes_draws
            if self._fixes_draws and given.get("dropout_p"):
                given["dropout_p"] = 0.0
                return operator(*[given[key] for key in names[: len(args)]], **{key: given[key] for key in kwargs})
            return operator(*args, **kwargs)

        result = operator(*args, **kwargs)
        if self._fixes_draws and name == "native_dropout":
            return given["input"] / max(1 - given["p"], 1e-6), result[1].fill_(True)
        if self._fixes_draws and name == "randint":
            return result.fill_(given.get("low", 0))
        if self._fixes_draws and name in _FIXED_DRAWS:
            return result.fill_(_FIXED_DRAWS[name])
        self.drew |= given.get("dropout", True) != 0  # a recurrent layer without dropout draws nothing
        return result


def _is_freed(tensor: Tensor) -> bool:
    """As a weight that FSDP2 gathered is, once its block has run."""
    return not tensor.untyped_storage().nbytes()


def _may_overlap(weight: Tensor, other: Tensor) -> bool:
    """Of two tensors on one storage. Offloaded weights and gradients all lie in one."""
    return other.data_ptr() < _end_of(weight) and weight.data_ptr() < _end_of(other)


def _end_of(tensor: Tensor) -> int:
    """The address just past the tensor's last element."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


class _Functions(TorchFunctionMode):
    """Shows each torch function to ``see`` before it runs."""

    def __init__(self, see: Callable[[Any, Any], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._see(function, args)
        return function(*args, **(kwargs or {}))


class _Operators(compat.TorchDispatchMode):
    """Has ``run`` carry out each aten operator."""

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a DTensor, whose local operators come back here
        with compat.torch_functions_disabled():
            return self._run(operator, args, kwargs or {})
