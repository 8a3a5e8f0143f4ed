"""Price the usual layouts of a mesh quickly, to find where the integer program should start, or whether it need.

A *sketch* gives the last axis a role and all weights one kind of storage, and recomputes as little as then fits. How a
role splits each operator is solved once, and then serves for every size of micro-batch and of mesh.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from time import monotonic
from typing import Any, NamedTuple

from colo.errors import ColoError
from colo.pipeline.timetable import Timetable
from colo.planner.graph import ROWS
from colo.planner.search.accounts import Accounts, MemoryPeak
from colo.planner.search.nodes import Choice, Choices, Gathering, Node, OperatorNode, WeightMode
from colo.planner.search.problems import Problems, Request, pinned_blocks
from colo.planner.search.recomputing import recomputing_enough
from colo.planner.search.restrictions import DATA, STORAGE
from colo.planner.search.search import Search, Solution, data_parallel
from colo.planner.search.space import Space
from colo.planner.search.stages import stages_from
from colo.planner.search.timing import SegmentWork, StepTime
from colo.tensor import PARTIAL_GRAD, Shard

Roles = tuple[str, ...]
Storage = tuple[Gathering, ...]  # for each axis
Keys = list[Callable[[Node], Any] | None]  # for each axis, what gives a node's candidate, or None for data parallelism
LAST_ROLES = (DATA, "tensor", "context", "expert")
WORTH_A_LOOK = 1.12  # a layout whose work alone takes so many times the best sketch's step is not priced further

_KEEPING_ATTENTION_GAINS = 1.25  # at most, since it saves a part of one of a step's four passes


class Sketch(NamedTuple):
    roles: Roles | None  # None for the request's own
    accounts: Accounts
    choices: Choices
    step_s: float
    peak_bytes: float
    fits: bool


class Survey:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._has_attention = any(op.target == "colo.attention" for op in problems.graph.operators)
        self._has_experts = any(op.target == "colo.experts" for op in problems.graph.operators)
        # By the roles that split the model: a solution that has them, and their axes there.
        self._templates: dict[Hashable, tuple[Solution, list[int]]] = {}
        self.best_s = math.inf  # of the sketches that fit

    def sketches(self, request: Request, last_roles: Sequence[str] = LAST_ROLES) -> list[Sketch]:
        """The best one that fits for each of the last axis's roles, fastest first. Much slower ones may be missing."""
        mesh = request.pricing.mesh
        options: list[Roles | None] = [None]
        if not (request.roles or request.replicas or request.strategies or request.layouts or mesh.shape[-1] == 1):
            options = [(DATA,) * (mesh.ndim - 1) + (role,) for role in last_roles]
        found = []
        for roles in options:
            if roles and roles[-1] == "expert" and not self._has_experts:
                continue
            fitting = [each for each in self._all(request, roles) if each.fits]
            if fitting:
                found.append(min(fitting, key=lambda each: each.step_s))
        return sorted(found, key=lambda each: each.step_s)

    def _all(self, request: Request, roles: Roles | None) -> Iterator[Sketch]:
        mesh = request.pricing.mesh
        effective = roles or request.roles or (DATA,) * mesh.ndim
        splitting = [axis for axis in mesh.active_axes if effective[axis] in ("tensor", "context")]
        data_ranks = mesh.size // math.prod(mesh.shape[axis] for axis in splitting)
        rows = request.pricing.sizes.bindings.get(ROWS, 1)

        by_count = itertools.groupby(request.timetables, lambda timetable: timetable.micro_batches)
        for number, (count, group) in enumerate(by_count):
            if number and (count - 1) * data_ranks >= rows:
                return  # a rank had at most one row before
            keys = self._keys(request, effective, count)
            if keys is None:
                return
            sketcher = _Sketcher(self._problems, request, roles, keys, count)
            timetables = list(group)
            storages = _storages(request, effective)
            if sketcher.least_s(storages[0], positions=len(timetables[0].rows)) > WORTH_A_LOOK * self.best_s:
                return  # more micro-batches are only more work
            is_short_of_memory = False
            for timetable in timetables:
                for storage in storages:
                    found = self._with_each_recomputation(sketcher, storage, timetable)
                    yield from found
                    if not found or (storage is storages[0] and len(storages) > 1):
                        continue  # sharding the update may be faster even where there is room
                    is_roomy = found[0].fits and not (request.recomputed is None and found[0].accounts.recomputed)
                    if is_roomy:
                        break  # the later kinds of storage only save memory
                    is_short_of_memory = True
            if not is_short_of_memory and timetables[0].stages == 1:
                return  # and so do more micro-batches, without a pipeline

    def _with_each_recomputation(self, sketcher: _Sketcher, storage: Storage, timetable: Timetable) -> list[Sketch]:
        """Of whole blocks, and of all but their attention where there is a choice. Empty if it is too slow anyway."""
        request = sketcher.request
        limit_s = WORTH_A_LOOK * self.best_s
        whole = sketcher.sketch(request.keeps_attention, storage, timetable, limit_s)
        if whole is None:
            return []
        found = [whole]
        if request.recomputed is None and whole.fits and whole.accounts.recomputed and self._has_attention:
            found += filter(None, [sketcher.sketch(True, storage, timetable, limit_s)])
        self.best_s = min([self.best_s, *(each.step_s for each in found if each.fits)])
        return found

    def _keys(self, request: Request, roles: Sequence[str], count: int) -> Keys | None:
        """None for roles that this model cannot take."""
        mesh = request.pricing.mesh
        keys: Keys = [None] * mesh.ndim
        axes = [axis for axis in mesh.active_axes if roles[axis] not in (DATA, *STORAGE)]
        is_pinned = bool(request.strategies or request.layouts) and not request.replicas
        if is_pinned:  # its operators must suit layouts that follow no role
            axes = list(mesh.active_axes)
        if not axes or request.replicas:
            return keys

        key = mesh if is_pinned else tuple(roles[axis] for axis in axes)
        if key not in self._templates:
            try:
                with_roles = request if is_pinned else dataclasses.replace(request, roles=roles)
                space = self._problems.space(with_roles, count, keeps_attention=False)
            except ColoError:
                return None
            deadline = monotonic() + request.time_limit_s
            search = Search(space, Timetable.accumulation(1), [0] * len(space.segments), deadline)
            self._templates[key] = search.fastest(search.accounts(()), data_parallel(space), None), axes
        template, its_axes = self._templates[key]
        for axis, its_axis in zip(axes, its_axes, strict=True):
            keys[axis] = _picked_on(template, its_axis)
        return keys


class _Sketcher:
    """Makes the sketches of one role at one number of micro-batches, which share their operators' prices."""

    def __init__(self, problems: Problems, request: Request, roles: Roles | None, keys: Keys, count: int) -> None:
        self.request = request
        self._problems, self._roles, self._keys, self._count = problems, roles, keys, count
        self._spaces: dict[bool, Space] = {}
        self._priced: dict[Hashable, tuple[Space, Choices, SegmentWork]] = {}

    def least_s(self, storage: Storage, positions: int) -> float:
        """The step's time if nothing were recomputed, and no device ever waited."""
        _, _, work = self._price(self.request.keeps_attention, storage)
        return self._count * sum(each.forward_s + each.backward_s for each in work.plain) / positions

    def sketch(self, keeps_attention: bool, storage: Storage, timetable: Timetable, limit_s: float) -> Sketch | None:
        request = self.request
        space, choices, work = self._price(keeps_attention, storage)
        stages = stages_from(space.segments, self._problems.cuts(space, request, timetable))
        accounts = Accounts(space, timetable, stages, frozenset(pinned_blocks(space, request) or ()))
        time = StepTime(accounts, work)
        if time.least_step_s > limit_s:
            return None
        state_bytes = accounts.bytes_at(choices, MemoryPeak(0, after_backward=True))
        if state_bytes > request.budget_bytes:  # which no recomputation lessens
            return Sketch(self._roles, accounts, choices, math.inf, state_bytes, fits=False)
        if request.recomputed is None:
            accounts = recomputing_enough(accounts, choices, request.budget_bytes)
            time = StepTime(accounts, work) if accounts.recomputed else time
            if time.least_step_s > limit_s * _KEEPING_ATTENTION_GAINS:
                return Sketch(self._roles, accounts, choices, math.inf, math.inf, fits=False)
        peak_bytes = accounts.peak_bytes(choices)
        fits = peak_bytes <= request.budget_bytes
        return Sketch(self._roles, accounts, choices, time.step_s if fits else math.inf, peak_bytes, fits)

    def _price(self, keeps_attention: bool, storage: Storage) -> tuple[Space, Choices, SegmentWork]:
        if keeps_attention not in self._spaces:
            self._spaces[keeps_attention] = self._problems.space(self.request, self._count, keeps_attention)
        if (keeps_attention, storage) not in self._priced:
            space = self._spaces[keeps_attention]
            choices = _choices(space, self._keys, storage)
            self._priced[keeps_attention, storage] = space, choices, SegmentWork(space, choices)
        return self._priced[keeps_attention, storage]


def _picked_on(solution: Solution, axis: int) -> Callable[[Node], Any]:
    """What a solution in another space of the same graph has for a node."""

    def picked(node: Node) -> Any:
        its_node = solution.accounts.space.node_of(node.members[-1])
        return its_node.candidates[axis][solution.choices[its_node][axis]]

    return picked


def carried_over(solution: Solution, space: Space) -> Choices:
    """The same choices in another space of the same graph and mesh, as far as that has them."""
    choices: dict[Node, Choice] = {}
    for node in space.nodes:
        wanted = [_picked_on(solution, axis)(node) for axis in range(len(node.candidates))]
        choices[node] = node.preferring_on_each_axis([functools.partial(operator.ne, each) for each in wanted])
    return choices


def _storages(request: Request, roles: Sequence[str]) -> list[Storage]:
    """The usual ways to store weights, as a gathering for each axis, from the roomiest to the leanest."""
    mesh = request.pricing.mesh
    axes = [axis for axis in mesh.active_axes if roles[axis] != "tensor"]

    def over(chosen: Sequence[int], gathering: Gathering) -> Storage:
        return tuple(gathering if axis in chosen else Gathering.NEVER for axis in range(mesh.ndim))

    if request.layouts or not axes:
        return [over((), Gathering.NEVER)]
    hybrid = over(axes[-1:], Gathering.PER_USE)  # sharded within a host, and replicated across them
    storages = [over((), Gathering.NEVER), over(axes, Gathering.ONCE), hybrid, over(axes, Gathering.PER_USE)]
    return list(dict.fromkeys(storages))


def _choices(space: Space, keys: Keys, storage: Storage) -> Choices:
    choices: dict[Node, Choice] = {}
    for node in space.operators:
        choices[node] = node.preferring_on_each_axis([_nearness(node, key) for key in keys])
    for weight in space.weights:
        orders = []
        for key, gathering in zip(keys, storage, strict=False):
            orders.append(_mismatches(key(weight).used if key else PARTIAL_GRAD, gathering))
        choices[weight] = weight.preferring_on_each_axis(orders)
    return choices


def _nearness(node: OperatorNode, key: Callable[[Node], Any] | None) -> Callable[[Any], Any]:
    if key is None:
        return node.data_parallel_fit
    wanted = key(node).name
    return lambda strategy: strategy.name != wanted


def _mismatches(used: Any, gathering: Gathering) -> Callable[[WeightMode], Any]:
    def mismatches(mode: WeightMode) -> tuple[bool, ...]:
        is_split_otherwise = mode.used != used and (isinstance(used, Shard) or isinstance(mode.used, Shard))
        return is_split_otherwise, mode.gathering is not gathering, mode.used != used

    return mismatches
