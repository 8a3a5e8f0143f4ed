"""Put a derived weight on a module with `torch.nn.utils.parametrize`, and take it off again.

torch gives each parametrized module a class of its own. That class refuses pickling, is shared with deep copies
although removal edits it, and makes `torch.compile` treat identical blocks as different. So the module is moved to a
class that depends only on its original class and the attributes derived, and that never changes.
"""

from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from colo import compat
from colo.errors import ColoError
from colo.reparam.weights import parametrizations


def attach(module: nn.Module, attribute: str, parts: nn.Module) -> None:
    """Make `module.<attribute>` the result of calling `parts`."""
    original: Any = parametrize.type_before_parametrizations(module)
    if parametrize.is_parametrized(module):
        order = _order(module)
        module.__class__ = type(original.__name__, (original,), {})  # for torch to add its property to
    else:
        order = compat.parameter_names(module)
    # torch registers a stand-in, since it would make the parts anew if it were given them.
    parametrize.register_parametrization(module, attribute, _NoOriginals(), unsafe=True)
    parametrizations(module)[attribute][0] = parts
    vars(module.parametrizations)["parameter_order"] = order
    module.__class__ = _derived_class(original, tuple(parametrizations(module)))


def detach(module: nn.Module, attribute: str, weight: nn.Parameter) -> None:
    """Make `module.<attribute>` a plain parameter again, in the place that it had among the others."""
    original = parametrize.type_before_parametrizations(module)
    order = _order(module)
    delattr(module.parametrizations, attribute)
    remaining = tuple(parametrizations(module))
    if remaining:
        module.__class__ = _derived_class(original, remaining)
    else:
        module.__class__ = original
        del module.parametrizations
    module.register_parameter(attribute, weight)
    compat.reorder_parameters(module, order)


def has_foreign_parametrization(module: nn.Module) -> bool:
    """Whether the module was parametrized by torch alone, and not by `attach`."""
    return parametrize.is_parametrized(module) and not isinstance(type(module), _Sealed)


class _NoOriginals(nn.Module):
    """Stops torch from keeping tensors of its own, named original0 and so on, which it would not tie."""

    def right_inverse(self, weight: torch.Tensor) -> tuple[()]:
        return ()


class _Sealed(type):
    """Stops torch from editing a class that other modules share."""

    def __setattr__(cls, name: str, value: Any) -> None:
        if isinstance(value, property):
            raise ColoError(
                f"torch cannot parametrize '{name}' beside a derived weight. Call colo.reparam.remove first."
            )
        super().__setattr__(name, value)

    def __delattr__(cls, name: str) -> None:
        if isinstance(vars(cls).get(name), property):
            raise ColoError(f"torch's removal would untie the derived '{name}'. Use colo.reparam.remove.")
        super().__delattr__(name)


def _order(module: nn.Module) -> list[str]:
    """The names of the module's parameters, as they were before the first of them was derived."""
    return vars(module.parametrizations)["parameter_order"]


def _derived_property(attribute: str) -> property:
    """Reading it computes the weight from its parts. Assigning to it makes the parts anew."""

    def get(module: Any) -> torch.Tensor:
        return module.parametrizations[attribute][0]()

    def set_(module: Any, weight: torch.Tensor) -> None:
        module.parametrizations[attribute].right_inverse(weight)

    return property(get, set_)


@cache
def _derived_class(original: Any, attributes: tuple[str, ...]) -> Any:
    """The one subclass of `original` that has a property for each of these attributes, and can be pickled."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank_module, (original, attributes), module.__getstate__()

    members: dict[str, Any] = {"__reduce_ex__": reduce}
    for attribute in attributes:
        members[attribute] = _derived_property(attribute)
    metaclass: Any = _Sealed
    if type(original) is not type:
        # The class has a metaclass of its own, such as ABCMeta, from which ours must derive too.
        metaclass = type("_Sealed", (_Sealed, type(original)), {})
    return metaclass(f"Parametrized{original.__name__}", (original,), members)


def _blank_module(original: type, attributes: tuple[str, ...]) -> nn.Module:
    """Pickles refer to this function by name."""
    return object.__new__(_derived_class(original, attributes))
