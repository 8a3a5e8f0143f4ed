"""Trace each distinct block once. Tracing is slow, and most of a deep model is one block many times over.

During the trace, the first block of a kind runs between two marks. A later block that would do the same is not run, and
leaves only a mark. Afterwards each such mark becomes a copy of the first block's operators, on its own block's weights.

"Would do the same" must be certain. So the block's code must be a known library's, it must have no hooks, it must be
given the very same arguments apart from the first, and every attribute that the first block has read must be equal.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from colo import compat
from colo.planner.graph import Graph, Operator, Value, substitute
from colo.reparam import Reparameterization
from colo.tensor.modules import find_blocks
from colo.tensor.python_state import fingerprint

# A user's own block could depend on what no attribute shows, such as a counter in a global.
_LIBRARIES = ("torch", "transformers", "colo", "builtins")
_COMPARED_OTHERWISE = ("forward", "_parameters", "_buffers", "_modules")
_MARK = "colo.block_mark"


class NotRepeatable(Exception):
    """A block has done something that its copies would not, so the model must be traced in full."""


@torch.library.custom_op("colo_trace::block_mark", mutates_args=())
def _mark(x: Tensor, role: str, block: str, original: str) -> Tensor:
    """``role`` is "start" or "end" for a block that is traced, and "copy" for one that repeats ``original``."""
    return x.clone()


@_mark.register_fake
def _(x: Tensor, role: str, block: str, original: str) -> Tensor:
    return torch.empty_like(x)


class RepeatedBlocks:
    """Stands in for the blocks' forward during one trace. ``reads`` is that of the trace's `Purity`."""

    def __init__(self, model: nn.Module, reads: set[tuple[str, str]]) -> None:
        self._reads = reads
        self._blocks = {path: block for path, block in find_blocks(model).items() if _is_library_code(block)}
        # Listed now, because looking at a module during the trace counts as a read.
        self._members = {path: dict(block.named_modules()) for path, block in self._blocks.items()}
        self._tensors = {path: _tensors_of(block) for path, block in self._blocks.items()}
        self._builds = {path: _build_of(block) for path, block in self._blocks.items()}
        self._called: set[str] = set()
        self._originals: list[tuple[str, Any, list[tuple[str, str]]]] = []  # a path, its call and what it has read

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        builds = list(self._builds.values())
        repeated = [path for path, build in self._builds.items() if builds.count(build) > 1]
        for path in repeated:
            forward = self._blocks[path].forward
            self._blocks[path].forward = functools.update_wrapper(functools.partial(self._call, path, forward), forward)
        try:
            yield
        finally:
            for path in repeated:
                del self._blocks[path].forward

    def _call(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = _describe_call(args, kwargs)
        is_first_call = path not in self._called
        self._called.add(path)
        if call is None or not is_first_call or any(map(compat.has_forward_hooks, self._members[path].values())):
            return forward(*args, **kwargs)

        for original, its_call, reads in self._originals:
            if self._builds[original] == self._builds[path] and its_call == call and self._agree(original, path, reads):
                self._reads.update((_joined(path, member), name) for member, name in reads)
                return _mark(args[0], "copy", path, original)

        x = _mark(args[0], "start", path, path)
        result = forward(x, *args[1:], **kwargs)
        if compat.version_of(x) or _describe_call(args, kwargs) != call:
            raise NotRepeatable  # it has changed an argument in place
        if not isinstance(result, Tensor) or _kind_of(result) != _kind_of(x):
            return result
        members = {_joined(path, member): member for member in self._members[path]}
        self._originals.append((path, call, [(members[at], name) for at, name in self._reads if at in members]))
        return _mark(result, "end", path, path)

    def _agree(self, original: str, path: str, reads: list[tuple[str, str]]) -> bool:
        for member, name in reads:
            first, second = (vars(self._members[block][member]) for block in (original, path))
            if name in _COMPARED_OTHERWISE or (name not in first and name not in second):
                continue
            if name not in first or name not in second or not _are_alike(first[name], second[name]):
                return False
        return True

    def spell_out(self, graph: Graph, value_at: Mapping[str, Value]) -> None:
        """Replace the graph's marks, in place. ``value_at`` has the value of each weight's and buffer's path."""
        operators: list[Operator] = []
        current: dict[Value, Value] = {}  # what stands for each mark's result
        starts: dict[str, tuple[int, Value]] = {}
        traced: dict[str, tuple[list[Operator], Value, Value]] = {}  # the operators, their input and their result

        def now(argument: Any) -> Any:
            return current.get(argument, argument) if isinstance(argument, Value) else argument

        for operator in graph.operators:
            operator.arguments = substitute(operator.arguments, now)
            if operator.target != _MARK:
                operators.append(operator)
                continue
            x, path, original = operator["x"], operator["block"], operator["original"]
            current[operator.output] = x
            if operator["role"] == "start":
                starts[path] = len(operators), x
            elif operator["role"] == "end":
                first, given = starts[path]
                traced[path] = operators[first:], given, x
            else:
                body, given, result = traced[original]
                sources = {value_at[f"{original}.{name}"]: value_at[f"{path}.{name}"] for name in self._tensors[path]}
                if x.requires_grad != given.requires_grad or any(each.name in graph.updates for each in sources):
                    raise NotRepeatable
                copies = {given: x, **sources}
                operators += _copied(body, copies, original, path)
                current[operator.output] = copies[result]
        graph.operators = operators
        graph.outputs = substitute(graph.outputs, now)
        graph.updates = substitute(graph.updates, now)


def _copied(body: list[Operator], copies: dict[Value, Value], original: str, path: str) -> list[Operator]:
    """The operators for another block. ``copies`` has what stands for their inputs there, and gains their outputs."""

    def copy_of(argument: Any) -> Any:
        return copies.get(argument, argument) if isinstance(argument, Value) else argument

    def moved(module: str) -> str:
        is_inside = module == original or module.startswith(f"{original}.")
        return path + module.removeprefix(original) if is_inside else module

    operators = []
    for operator in body:
        arguments = substitute(operator.arguments, copy_of)
        outputs = [dataclasses.replace(output) for output in operator.outputs]
        copies.update(zip(operator.outputs, outputs, strict=True))
        places = {"module": moved(operator.module), "block": moved(operator.block)}
        operators.append(Operator(operator.target, arguments, outputs, **places, autocasts=operator.autocasts))
    return operators


def _are_alike(first: Any, second: Any) -> bool:
    """A block may keep settings in objects of its own, and helper modules in a dict. Those go by their content."""
    if isinstance(first, Reparameterization) and type(first) is type(second):
        return _is_of_a_library(type(first)) and _are_alike(vars(first), vars(second))
    if isinstance(first, nn.Module) and type(first) is type(second) and first is not second:
        return next(first.children(), None) is None and _are_alike(vars(first), vars(second))
    if isinstance(first, dict) and isinstance(second, dict):
        return list(first) == list(second) and all(_are_alike(item, second[key]) for key, item in first.items())
    return fingerprint(first) == fingerprint(second)


def _joined(path: str, member: str) -> str:
    return f"{path}.{member}" if member else path


def _is_library_code(block: nn.Module) -> bool:
    for module in block.modules():
        if "forward" in vars(module) or not _is_of_a_library(*type(module).__mro__, type(module).forward):
            return False
    return True


def _is_of_a_library(*code: Any) -> bool:
    return all(str(each.__module__).partition(".")[0] in _LIBRARIES for each in code)


def _tensors_of(block: nn.Module) -> dict[str, Tensor]:
    return dict(block.named_parameters(remove_duplicate=False)) | dict(block.named_buffers(remove_duplicate=False))


def _build_of(block: nn.Module) -> list[Any]:
    """Its modules and tensors, and which of those are tied. Classes go by name: a parametrized module has its own."""
    build: list[Any] = []
    for name, module in block.named_modules(remove_duplicate=False):
        build.append((name, [repr(kind) for kind in type(module).__mro__]))
    first_names: dict[int, str] = {}
    for name, tensor in _tensors_of(block).items():
        build.append((name, first_names.setdefault(id(tensor), name), _kind_of(tensor)))
    return build


def _kind_of(tensor: Tensor) -> tuple[Any, ...]:
    """Sizes are text, because comparing symbolic ones would make the trace assume the answer."""
    return [str(size) for size in tensor.shape], tensor.dtype, tensor.requires_grad


def _describe_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Equal for two calls that differ only in their first tensor's values. None if that cannot be told."""
    if not args or not isinstance(args[0], Tensor):
        return None
    others = [*args[1:], *kwargs.values()]
    described: list[Any] = []
    while others:
        argument = others.pop()
        if isinstance(argument, tuple):
            described.append(len(argument))
            others += argument
        elif isinstance(argument, Tensor) and argument is not args[0]:
            described.append((fingerprint(argument), compat.version_of(argument)))
        elif isinstance(argument, int | float | str | None):
            described.append(repr(argument))
        else:
            return None  # such as a cache, or a dict through which blocks talk to each other
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    return _kind_of(args[0]), list(kwargs), described, modes
