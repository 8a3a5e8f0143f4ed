"""Tell whether a capture still holds for the model as it is now. Every step asks, so the usual answer is quick."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import nn

from colo import compat
from colo.planner.graph import Graph
from colo.tensor.python_state import Contents, fingerprint, never_changes


class _Read(NamedTuple):
    """An attribute that the traced pass read, and what must stay the same of it."""

    path: str
    module: nn.Module
    name: str
    fact: Any

    def holds(self) -> bool:
        return _fact(self.module, self.name) == self.fact


class Assumptions:
    """What a graph has baked in of the model, as it is now: modes, numbers, plain tensors, submodules and hooks.

    Only what the traced pass read counts, so a loop may keep what else it likes on the model.
    """

    def __init__(self, model: nn.Module, graph: Graph) -> None:
        modules = dict(model.named_modules())
        self._hooks = compat.global_module_hooks()
        self._reads = []
        for path, name in graph.reads:
            if path in modules and name != "_parameters":
                self._reads.append(_Read(path, modules[path], name, _fact(modules[path], name)))
        self._quick = _QuickCheck(self._reads)

    def broken(self) -> str | None:
        """The name of something that has changed since."""
        if not self._quick.passes():
            for read in self._reads:
                if not read.holds():
                    return f"{read.path}.{read.name}" if read.path else read.name
            self._quick = _QuickCheck(self._reads)  # something was replaced by its equal
        return None if compat.global_module_hooks() == self._hooks else "a global hook"


class _QuickCheck:
    """Passes only if all reads hold, as they did when it was made.

    For nearly all of them, it is enough that the attribute is the same object, or a table of the same objects.
    """

    def __init__(self, reads: list[_Read]) -> None:
        scripted = [read for read in reads if isinstance(read.module, torch.jit.ScriptModule)]
        plain = [read for read in reads if not isinstance(read.module, torch.jit.ScriptModule)]
        self._modules = [read.module for read in plain]
        self._names = [read.name for read in plain]
        self._members = list(compat.members_of(self._modules, self._names))
        self._tables = []  # such as those of hooks and of submodules
        changeable = {}  # by id, since all blocks share one config
        for read, member in zip(plain, self._members, strict=True):
            if isinstance(member, dict) and all(map(never_changes, member.values())):
                self._tables.append(member)
            elif not never_changes(member):
                changeable[id(member), compat.is_buffer(read.module, read.name)] = read
        self._contents = Contents(self._tables)
        self._others = [*changeable.values(), *scripted]

    def passes(self) -> bool:
        are_the_same = all(map(operator.is_, compat.members_of(self._modules, self._names), self._members))
        return are_the_same and self._contents.are_those_of(self._tables) and all(read.holds() for read in self._others)


def _fact(module: nn.Module, name: str) -> Any:
    """What must stay the same of one attribute. A graph reads a buffer's values at each step, so those may change."""
    if name == "_buffers":
        return [key for key, _ in module.named_buffers(recurse=False)]
    member = compat.member_of(module, name)
    if compat.is_buffer(module, name):
        return member.shape, member.dtype
    return fingerprint(member)
