"""Op hooks: events around every operator that touches a `ColoParameter`.

While `use_hooks` is active, torch hands each such call to `call_with_hooks`. That raises the forward events, runs the
operator, and asks the operator's autograd nodes to raise the backward events.
"""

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

# The attributes and methods that tell something about a tensor without reading its values.
_METADATA = frozenset().union(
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
        """The function's name, such as ``linear``. For reading an attribute it is the attribute's, such as ``T``."""
        name = getattr(self.function, "__name__", "")
        if name == "__get__":
            return self.function.__self__.__name__  # type: ignore[attr-defined]
        return name

    @property
    def reads_values(self) -> bool:
        """False for a question such as ``weight.shape``, which raises no events."""
        return self.name not in _METADATA

    def run(self, substitute: Callable[[ColoParameter], Tensor] | None = None) -> Any:
        """Call the function, with each ColoParameter replaced by ``substitute(parameter)`` if that is given."""
        if substitute is None:
            return self.function(*self.args, **self.kwargs)
        stand_ins = {id(parameter): substitute(parameter) for parameter in self.parameters}
        return self.function(*replace_tensors(self.args, stand_ins), **replace_tensors(self.kwargs, stand_ins))


class OpHook:
    """What `use_hooks` calls around each operator. Override any of the four events, or `execute`.

    Hooks nest: the one activated first gets each "before" first and each "after" last. Recomputation raises the forward
    events again.
    """

    def before_forward(self, operation: Operation) -> None:
        """Called before the operator runs."""

    def after_forward(self, operation: Operation) -> None:
        """Called after the operator has run, even if it failed."""

    def before_backward(self, operation: Operation) -> None:
        """Called when backward reaches the operator. The operation then has its parameters, but no arguments."""

    def after_backward(self, operation: Operation) -> None:
        """Called when backward leaves the operator, which is before the parameters' ``.grad`` is set."""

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
        outer_hooks = len(_active)
        _active.extend(hooks)
        try:
            yield
        finally:
            del _active[outer_hooks:]


def any_active() -> bool:
    return bool(_active)


def call_with_hooks(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The ``__torch_function__`` of a ColoParameter while hooks are active."""
    kwargs = kwargs or {}
    parameters = {}  # by id, so that one that is passed twice counts once
    for tensor in tensors_in((args, kwargs)):
        if isinstance(tensor, ColoParameter):
            parameters[id(tensor)] = tensor
    with compat.subclasses_disabled():
        return _run_with_events(Operation(function, tuple(args), kwargs, tuple(parameters.values())))


def _autograd_function(cls: type, apply: Any, args: Any, kwargs: Any) -> Any:
    """Treat a custom autograd function as one operator."""
    has_parameters = any(isinstance(tensor, ColoParameter) for tensor in tensors_in(args))
    # Subclasses are disabled inside an operator whose events have been raised already.
    if has_parameters and compat.subclasses_enabled():
        return call_with_hooks(ColoParameter, apply, (), args, kwargs)
    return apply(*args, **kwargs)


def _run_with_events(operation: Operation) -> Any:
    execute = _executor()
    if not operation.reads_values:
        return execute(operation)

    hooks = list(_active)
    first_node = compat.next_autograd_number()
    for hook in hooks:
        hook.before_forward(operation)
    try:
        result = execute(operation)
    finally:
        for hook in reversed(hooks):
            hook.after_forward(operation)

    watchers = [hook for hook in hooks if _watches_backward(hook)]
    if watchers:
        # Keeping the arguments until backward would keep activations alive.
        without_arguments = Operation(operation.function, (), {}, operation.parameters)
        _watch_backward(_new_nodes(result, first_node), watchers, without_arguments)
    return result


def _executor() -> Callable[[Operation], Any]:
    for hook in reversed(_active):
        if type(hook).execute is not OpHook.execute:
            return hook.execute
    return Operation.run


def _watches_backward(hook: OpHook) -> bool:
    kind = type(hook)
    return kind.before_backward is not OpHook.before_backward or kind.after_backward is not OpHook.after_backward


def _new_nodes(result: Any, first_number: int) -> dict[int, Any]:
    """The autograd nodes that one operator made, by their numbers. ``F.linear`` alone may make four."""
    nodes: dict[int, Any] = {}
    frontier = [tensor.grad_fn for tensor in tensors_in(result)]
    while frontier:
        node = frontier.pop()
        # A node with no inputs only accumulates a leaf's gradient, and all operators on that leaf share it.
        if node is None or not node.next_functions:
            continue
        number = compat.autograd_number(node)
        if number >= first_number and number not in nodes:
            nodes[number] = node
            for earlier, _ in node.next_functions:
                frontier.append(earlier)
    return nodes


def _watch_backward(nodes: dict[int, Any], hooks: Sequence[OpHook], operation: Operation) -> None:
    """Raise the backward events around these nodes. Autograd runs the highest number first."""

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
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, dict):
        for item in tree.values():
            yield from tensors_in(item)
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from tensors_in(item)


def replace_tensors(tree: Any, stand_ins: dict[int, Tensor]) -> Any:
    """Nested lists, tuples and dicts, with some tensors replaced. ``stand_ins`` are keyed by the ids of those.

    A container with nothing to replace stays itself, and so keeps its class.
    """
    if not isinstance(tree, list | tuple | dict):
        return stand_ins.get(id(tree), tree)
    if not any(id(tensor) in stand_ins for tensor in tensors_in(tree)):
        return tree
    if isinstance(tree, dict):
        return {key: replace_tensors(item, stand_ins) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(replace_tensors(item, stand_ins) for item in tree)
    # A subclass, such as a named tuple, may have any constructor.
    return tree
