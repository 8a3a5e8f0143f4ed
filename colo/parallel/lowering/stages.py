"""Run this rank's stages of a `Program` on plain local tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx, nn

from colo.parallel.lowering.emit import Converter, Emitter, Runtime, Seed, SegmentFunction, converter, plain_weight
from colo.parallel.lowering.host_labels import traced_labels
from colo.parallel.lowering.wiring import CodeKey, Operand, OperandLayouts, SegmentCall, StageWiring
from colo.parallel.recomputation import checkpointed
from colo.parallel.weights.inventory import install
from colo.pipeline.runner import BoundaryTensor, upload
from colo.planner.graph import Sizes, Value
from colo.planner.program import Program
from colo.tensor import ShardingSpec
from colo.tensor.modules import tensor_at
from colo.tensor.spec import value_layout


class Lowering:
    """One program on this rank. What does not depend on the batch's shape is worked out once, here."""

    def __init__(
        self, program: Program, stages: Sequence[int], runtime: Runtime, compiles: bool, whole_outputs: bool
    ) -> None:
        self.runtime = runtime
        self.layouts = OperandLayouts(program)
        self.constants = {name: constant.to(runtime.device) for name, constant in program.graph.constants.items()}
        self.traced_labels = traced_labels(self.layouts)
        self._wirings = {index: StageWiring(self.layouts, index, whole_outputs) for index in stages}
        self._compiler = None
        if compiles:
            from colo.parallel.lowering.compiled import BlockCompiler  # registers operators that no other run needs

            self._compiler = BlockCompiler(self.layouts, runtime)

    def stages_at(self, sizes: Sizes) -> dict[int, LoweredStage]:
        """This rank's stages for one shape of batch. Blocks of one kind share one function, in all stages."""
        functions: dict[CodeKey, SegmentFunction] = {}
        stages = {}
        for index, wiring in self._wirings.items():
            for call in wiring.calls:
                if call.code_key not in functions:
                    functions[call.code_key] = self._function(call, sizes)
            stages[index] = LoweredStage(self, wiring, sizes, functions)
        return stages

    def is_compiled(self, call: SegmentCall) -> bool:
        return self._compiler is not None and call.segment.is_block

    def _function(self, call: SegmentCall, sizes: Sizes) -> SegmentFunction:
        if self._compiler and self.is_compiled(call):
            return self._compiler.function(call, sizes)
        graph = Emitter(self.layouts, sizes, self.runtime, call).graph()
        return fx.GraphModule(nn.Module(), graph).forward


class LoweredStage:
    """One stage's forward pass at one shape of batch. It calls its segments in turn, and autograd does the backward."""

    def __init__(
        self, lowering: Lowering, wiring: StageWiring, sizes: Sizes, functions: dict[CodeKey, SegmentFunction]
    ) -> None:
        self._lowering = lowering
        self._runtime = lowering.runtime
        self._wiring = wiring
        self._sizes = sizes
        self._functions = [functions[call.code_key] for call in wiring.calls]
        self._converters = self._make_converters()
        self._incoming = [self._boundary_tensor(operand) for operand in wiring.received]
        self._outgoing = [self._boundary_tensor(operand) for operand in wiring.sent]

    def __call__(self, batch: Sequence[Tensor], received: Sequence[Tensor], seed: int) -> Any:
        """The values for the next stage, or from the last stage the graph's outputs by name.

        ``batch`` holds this rank's rows of the micro-batch, on any device. ``received`` is from the stage before.
        """
        wiring = self._wiring
        layouts = self._lowering.layouts
        live: dict[Operand, Any] = {}  # the tensors that a later segment still needs
        uploaded = upload(batch, self._runtime.device)
        live.update(zip(map(layouts.as_made, layouts.program.graph.inputs), uploaded, strict=True))
        live.update(zip(wiring.received, received, strict=True))

        for call, function in zip(wiring.calls, self._functions, strict=True):
            for traced in self._lowering.traced_labels:
                if traced.labels in live and traced.labels in call.operands:
                    traced.note_bound(live[traced.labels], batch)
            self._run_segment(call, function, live, seed)
            for operand in call.last_uses:
                live.pop(operand, None)

        for name, operand in wiring.buffer_updates.items():
            # A new tensor, since backward may still need the old one.
            updated = self._plain_tensor(operand, live).detach().clone()
            install(self._runtime.model, self._runtime.inventory.buffers[name], updated)
        if wiring.is_last:
            return {name: self._plain_tensor(operand, live) for name, operand in wiring.outputs.items()}
        sent = []
        for operand, boundary in zip(wiring.sent, self._outgoing, strict=True):
            sent.append(self._get(operand, live).to(boundary.dtype))
        return sent

    def boundary_tensors(self, outgoing: bool) -> list[BoundaryTensor]:
        return self._outgoing if outgoing else self._incoming

    def _run_segment(self, call: SegmentCall, function: SegmentFunction, live: dict[Operand, Any], seed: int) -> None:
        hooked = not self._lowering.is_compiled(call)
        arguments = [Seed((seed, call.number))]
        for operand in call.operands:
            arguments.append(self._get(operand, live, hooked))
        if call.recomputed:
            # Each random operator is seeded from `Seed`, so there is no generator's state to restore.
            results = checkpointed(function, arguments, preserve_rng_state=False)
        else:
            results = function(*arguments)
        live.update(zip(call.results, results, strict=True))

    def _get(self, operand: Operand, live: dict[Operand, Any], hooked: bool = True) -> Any:
        """The operand's tensor, converted if need be. A weight that needs no conversion is not fetched yet."""
        if operand in live:
            return live[operand]
        source = self._wiring.sources[operand]
        made = live[source] if source in live else self._stored(operand.value, hooked)
        convert = self._converters[operand]
        if convert is None:
            return made
        live[operand] = convert(made)
        return live[operand]

    def _plain_tensor(self, operand: Operand, live: dict[Operand, Any]) -> Tensor:
        return plain_weight(self._runtime.fetcher, self._get(operand, live))

    def _stored(self, value: Value, hooked: bool) -> Any:
        """A value that no operator makes and that is not in the batch."""
        if value.kind == "constant":
            return self._lowering.constants[value.name]
        if value.kind == "weight":
            return self._runtime.weight(value.name, hooked)
        return tensor_at(self._runtime.model, self._runtime.inventory.buffers[value.name].paths[0])

    def _make_converters(self) -> dict[Operand, Converter | None]:
        """Each block converts tensors of the same few shapes, so those share their converters."""
        converters = {}
        shared: dict[Any, Converter | None] = {}
        for operand, source in self._wiring.sources.items():
            key = operand.value.shape, operand.value.requires_grad, source.layout, operand.layout
            if key not in shared:
                shared[key] = converter(self._lowering.layouts, self._sizes, self._runtime.fetcher, operand)
            converters[operand] = shared[key]
        return converters

    def _boundary_tensor(self, operand: Operand) -> BoundaryTensor:
        value = operand.value
        spec = ShardingSpec(self._lowering.layouts.program.mesh, value_layout(operand.layout))
        shape = spec.local_shape(self._sizes.shape(value), units=self._sizes.units(value))
        dtype = value.dtype
        if value.narrow and self._runtime.narrow_dtype:
            dtype = self._runtime.narrow_dtype
        return BoundaryTensor(shape, dtype, value.requires_grad)
