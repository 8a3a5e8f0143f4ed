"""Op hooks: events around every operator that touches a `ColoParameter`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from colo import compat
from colo.tensor.parameter import ColoParameter

# Shared by all threads, because autograd recomputes on its own.
_active: list[OpHook] = []

_FACTS = frozenset().union(
    ("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__", "names", "layout"),
    ("dtype", "is_floating_point", "is_complex", "is_quantized", "is_sparse", "is_nested", "element_size"),
    ("device", "get_device", "is_cuda", "is_cpu", "is_meta"),
    ("requires_grad", "is_leaf", "grad", "grad_fn", "retains_grad", "output_nr", "_version"),
)


@dataclass(frozen=True)
class Operation:
    """One call of a torch function, with the ColoParameters found anywhere in its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parameters: tuple[ColoParameter, ...]

    @property
    def name(self) -> str:
        name = getattr(self.function, "__name__", "")
        return self.function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]

    @property
    def reads_values(self) -> bool:
        """False for a question such as ``weight.shape``, which raises no events."""
        return self.name not in _FACTS

    def run(self, substitute: Callable[[ColoParameter], Tensor] | None = None) -> Any:
        """Call the function, with each ColoParameter replaced by ``substitute(parameter)`` if that is given."""
        if substitute is None:
            return self.function(*self.args, **self.kwargs)
        stand_ins = {id(parameter): substitute(parameter) for parameter in self.parameters}
        return self.function(*replace_tensors(self.args, stand_ins), **replace_tensors(self.kwargs, stand_ins))


class OpHook:
    """Override any of the four events. Recomputation raises the forward events again."""

    def before_forward(self, operation: Operation) -> None:
        pass

    def after_forward(self, operation: Operation) -> None:
        """Also called when the operator fails."""

    def before_backward(self, operation: Operation) -> None:
        pass

    def after_backward(self, operation: Operation) -> None:
        """Called before the parameters' ``.grad`` is set."""

    def execute(self, operation: Operation) -> Any:
        """Run the operator. Of the active hooks that override this, the one activated last is used."""
        return operation.run()


class TracingHook(OpHook):
    """Records the order of use: one parameter for each time that an operator reads it."""

    def __init__(self) -> None:
        self.forward: list[ColoParameter] = []
        self.backward: list[ColoParameter] = []

    def before_forward(self, operation: Operation) -> None:
        self.forward.extend(operation.parameters)

    def before_backward(self, operation: Operation) -> None:
        self.backward.extend(operation.parameters)


@contextmanager
def use_hooks(*hooks: OpHook) -> Iterator[None]:
    """Activate hooks for all ColoParameters. Run backward inside too if the model recomputes."""
    with ExitStack() as stack:
        if not _active:
            # torch skips a subclass whose __torch_function__ is the disabled one, so idle parameters cost nothing.
            ColoParameter.__torch_function__ = classmethod(call_with_hooks)  # type: ignore[assignment]
            stack.callback(delattr, ColoParameter, "__torch_function__")
            stack.enter_context(compat.intercept_autograd_functions(_autograd_function))
        stack.callback(_active.__delitem__, slice(len(_active), None))
        _active.extend(hooks)
        yield


def any_active() -> bool:
    return bool(_active)


def call_with_hooks(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    found = {id(tensor): tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, ColoParameter)}
    with compat.subclasses_disabled():
        return _dispatch(Operation(function, tuple(args), kwargs, tuple(found.values())))


def _autograd_function(cls: type, apply: Any, args: Any, kwargs: Any) -> Any:
    if any(isinstance(tensor, ColoParameter) for tensor in tensors_in(args)) and compat.subclasses_enabled():
        return call_with_hooks(ColoParameter, apply, (), args, kwargs)
    return apply(*args, **kwargs)


def _dispatch(operation: Operation) -> Any:
    executors = [hook for hook in _active if type(hook).execute is not OpHook.execute]
    execute = executors[-1].execute if executors else Operation.run
    if not operation.reads_values:
        return execute(operation)
    hooks, first_node = list(_active), compat.next_autograd_number()
    for hook in hooks:
        hook.before_forward(operation)
    try:
        result = execute(operation)
    finally:
        for hook in reversed(hooks):
            hook.after_forward(operation)
    if watchers := [hook for hook in hooks if _watches_backward(hook)]:
        # Keeping the arguments until backward would keep activations alive.
        _watch_backward(result, first_node, watchers, Operation(operation.function, (), {}, operation.parameters))
    return result


def _watches_backward(hook: OpHook) -> bool:
    kind = type(hook)
    return kind.before_backward is not OpHook.before_backward or kind.after_backward is not OpHook.after_backward


def _watch_backward(result: Any, first_node: int, hooks: Sequence[OpHook], operation: Operation) -> None:
    """Raise the backward events around the autograd nodes that one operator made."""
    nodes: dict[int, Any] = {}
    frontier = [tensor.grad_fn for tensor in tensors_in(result)]
    while frontier:
        node = frontier.pop()
        if node is not None and node.next_functions:
            number = compat.autograd_number(node)
            if number >= first_node and number not in nodes:
                nodes[number] = node
                frontier.extend(earlier for earlier, _ in node.next_functions)

    def before(*_: Any) -> None:
        for hook in hooks:
            hook.before_backward(operation)

    def after(*_: Any) -> None:
        for hook in reversed(hooks):
            hook.after_backward(operation)

    if nodes:
        nodes[max(nodes)].register_prehook(before)
        nodes[min(nodes)].register_hook(after)


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(item)


def replace_tensors(tree: Any, stand_ins: dict[int, Tensor]) -> Any:
    """``stand_ins`` are keyed by the id of what they replace. A container with nothing to replace stays itself."""
    if isinstance(tree, list | tuple | dict) and not any(id(tensor) in stand_ins for tensor in tensors_in(tree)):
        return tree
    if isinstance(tree, dict):
        return {key: replace_tensors(item, stand_ins) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(replace_tensors(item, stand_ins) for item in tree)
    return stand_ins.get(id(tree), tree)
