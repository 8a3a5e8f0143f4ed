"""Run this rank's stages of a `Program` on plain local tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

from colo.parallel.lowering.emit import Converter, Emitter, Runtime, Seed, converter, plain_weight
from colo.parallel.lowering.wiring import Call, Operand, OperandLayouts, StageWiring
from colo.parallel.recomputation import checkpointed
from colo.parallel.weights.inventory import install
from colo.planner.graph import Sizes, Value
from colo.planner.program import Program
from colo.tensor import ShardingSpec
from colo.tensor.modules import tensor_at
from colo.tensor.spec import value_layout

if TYPE_CHECKING:
    from colo.parallel.lowering.compiled import BlockCompiler


class Lowering:
    """One program on this rank. What does not depend on the batch's shape is worked out once, here."""

    def __init__(self, program: Program, stages: Sequence[int], runtime: Runtime, compiles: bool) -> None:
        self.runtime, self.layouts = runtime, OperandLayouts(program)
        self.constants = {name: constant.to(runtime.device) for name, constant in program.graph.constants.items()}
        self._wirings = {index: StageWiring(self.layouts, index) for index in stages}
        self.compiler: BlockCompiler | None = None
        if compiles:
            from colo.parallel.lowering import compiled  # registers operators that no other run needs

            self.compiler = compiled.BlockCompiler(self.layouts, runtime)

    def stages_at(self, sizes: Sizes) -> dict[int, LoweredStage]:
        """Blocks of one kind share one function, in all stages."""
        functions: dict[Any, Callable[..., Sequence[Tensor]]] = {}
        for wiring in self._wirings.values():
            for call in wiring.calls:
                if call.likeness not in functions:
                    functions[call.likeness] = self._function(call, sizes)
        return {index: LoweredStage(self, wiring, sizes, functions) for index, wiring in self._wirings.items()}

    def is_compiled(self, call: Call) -> bool:
        return self.compiler is not None and call.segment.is_block

    def _function(self, call: Call, sizes: Sizes) -> Callable[..., Sequence[Tensor]]:
        if self.compiler and self.is_compiled(call):
            return self.compiler.function(call, sizes)
        return fx.GraphModule(nn.Module(), Emitter(self.layouts, sizes, self.runtime, call).graph()).forward


class LoweredStage:
    """One stage at one shape of batch. It calls its segments in turn."""

    def __init__(self, lowering: Lowering, wiring: StageWiring, sizes: Sizes, functions: dict[Any, Any]) -> None:
        self._lowering, self._wiring, self._sizes, self._runtime = lowering, wiring, sizes, lowering.runtime
        self._functions = [functions[call.likeness] for call in wiring.calls]
        self.incoming = [self._describe(operand) for operand in wiring.received]
        self.outgoing = [self._describe(operand) for operand in wiring.sent]
        self._converters: dict[Operand, Converter | None] = {}
        alike: dict[Any, Converter | None] = {}
        for operand, (value, source) in wiring.sources.items():
            key = value.shape, value.requires_grad, source, operand[1]
            if key not in alike:
                alike[key] = converter(lowering.layouts, sizes, self._runtime.fetcher, operand)
            self._converters[operand] = alike[key]

    def __call__(self, inputs: Sequence[Tensor], received: Sequence[Tensor], seed: int) -> Any:
        """``inputs`` hold this rank's rows of the micro-batch."""
        wiring, runtime, layouts = self._wiring, self._runtime, self._lowering.layouts
        known: dict[Operand, Any] = dict(zip(map(layouts.as_made, layouts.program.graph.inputs), inputs, strict=True))
        known.update(zip(wiring.received, received, strict=True))

        def get(operand: Operand, hooked: bool = True) -> Any:
            if operand in known:
                return known[operand]
            source, convert = wiring.sources[operand], self._converters[operand]
            made = known[source] if source in known else self._stored(operand[0], hooked)
            if convert is None:
                return made
            known[operand] = convert(made)
            return known[operand]

        for call, function in zip(wiring.calls, self._functions, strict=True):
            hooked = not self._lowering.is_compiled(call)
            arguments = Seed((seed, call.number)), *(get(operand, hooked) for operand in call.operands)
            if call.recomputed:
                results = checkpointed(function, arguments, preserve_rng_state=False)
            else:
                results = function(*arguments)
            known.update(zip(call.results, results, strict=True))
            del arguments, results
            for operand in call.done_with:
                known.pop(operand, None)
        for name, operand in wiring.updates.items():
            # A new tensor, since backward may still need the old one.
            updated = plain_weight(runtime.fetcher, get(operand)).detach().clone()
            install(runtime.model, runtime.inventory.buffers[name], updated)
        if wiring.is_last:
            return {name: plain_weight(runtime.fetcher, get(operand)) for name, operand in wiring.outputs.items()}
        return [get(operand).to(dtype) for operand, (_, dtype, _) in zip(wiring.sent, self.outgoing, strict=True)]

    def _stored(self, value: Value, hooked: bool) -> Any:
        if value.kind == "constant":
            return self._lowering.constants[value.name]
        if value.kind == "weight":
            return self._runtime.weight(value.name, hooked)
        return tensor_at(self._runtime.model, self._runtime.inventory.buffers[value.name].paths[0])

    def _describe(self, operand: Operand) -> tuple[tuple[int, ...], torch.dtype, bool]:
        (value, layout), sizes, narrow_dtype = operand, self._sizes, self._runtime.narrow_dtype
        spec = ShardingSpec(self._lowering.layouts.program.mesh, value_layout(layout))
        dtype = narrow_dtype if value.narrow and narrow_dtype else value.dtype
        return spec.local_shape(sizes.shape(value), units=sizes.units(value)), dtype, value.requires_grad
