"""Follow what a caller's loop does to the model's weights between steps, or refuse it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, cast

from torch import Tensor, nn

from colo import compat
from colo.errors import ColoError
from colo.parallel.weights.managed_weight import ManagedWeight
from colo.tensor import ColoParameter, Operation, hooks

# These ask how a parameter is stored or set it up, and so are for the parameter itself.
_ABOUT_STORAGE = frozenset().union(
    ("data_ptr", "untyped_storage", "storage_offset", "stride", "is_contiguous", "is_pinned"),
    ("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "__set__", "__delete__"),
)
_PROPERTIES_WITH_VALUES = ("data", "T", "mT", "H", "mH", "real")


class NarrowParameter(ColoParameter):
    """A weight that is stored in 16 bits. Between steps, operators get its fp32 master value instead.

    A loop that clamps a weight or averages into one would otherwise change only the rounded half. Small changes would
    then be lost, and the master weight would undo all of them.
    """

    open_master_copy: Callable[[], Tensor]

    @classmethod
    def of(cls, weight: ManagedWeight, paths: tuple[str, ...]) -> NarrowParameter:
        parameter = cast(NarrowParameter, cls(weight.store.value, weight.spec, weight.shape, weight.trainable, paths))
        parameter.open_master_copy = weight.open_master_copy
        return parameter

    def __deepcopy__(self, memo: dict[int, Any]) -> ColoParameter:
        """A plain fp32 parameter, since the copy has no store."""
        if id(self) not in memo:
            memo[id(self)] = ColoParameter(self.open_master_copy().clone(), *self._arguments()[1:])
        return memo[id(self)]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hooks.any_active():
            return hooks.call_with_hooks(cls, function, types, args, kwargs)
        kwargs = kwargs or {}
        parameters = tuple(tensor for tensor in hooks.tensors_in((args, kwargs)) if isinstance(tensor, NarrowParameter))
        with compat.subclasses_disabled():
            if function == compat.SET_DATA:  # `weight.data = other`
                operation = Operation(Tensor.copy_, tuple(args), {}, parameters)
            else:
                operation = Operation(function, tuple(args), kwargs, parameters)
            if _is_about_the_parameter(operation):
                return operation.run()
            return operation.run(lambda parameter: cast(NarrowParameter, parameter).open_master_copy())


def _is_about_the_parameter(operation: Operation) -> bool:
    """Whether it concerns the parameter as an object, and not its values."""
    is_property = operation.function.__name__ == "__get__"
    if is_property and operation.name not in _PROPERTIES_WITH_VALUES:
        return True
    return not operation.reads_values or operation.name in _ABOUT_STORAGE


def replaced_weights(model: nn.Module, installed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By path, what the model now holds in place of a frozen weight that was ``installed``.

    A new frozen weight is the caller's own affair. Any other difference is refused.
    """
    replaced: dict[str, Tensor] = {}
    with compat.subclasses_disabled():
        now = dict(model.named_parameters(remove_duplicate=False))
        for path, old in installed.items():
            new = now.get(path)
            if new is old:
                continue
            if new is None or old.requires_grad:
                raise refusal_of_new_weight(path)
            replaced[path] = new
        for path, added in now.items():
            if path not in installed and added.requires_grad:
                raise refusal_of_new_weight(path)
    return replaced


def refusal_of_new_weight(path: str) -> ColoError:
    return ColoError(
        f"The weight {path} was added, replaced or removed after prepare, so the optimizer does not hold it. Build all "
        "weights before prepare, and set their values with engine.load_state_dict. In forward, compute a new tensor "
        "from the weight instead."
    )


def refusal_of_change_in_forward(name: str) -> ColoError:
    return ColoError(
        f"The model changes or hooks its weight {name} during forward, which would reach only a copy of it. "
        "Compute a new tensor from the weight instead, make it a buffer, or use parallel=ddp and precision=fp32."
    )
