"""Every private or version-dependent PyTorch API that the engine relies on, behind a stable name."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# What a torch function mode is handed for `tensor.data` and for `tensor.data = other`.
GET_DATA: Any = torch.Tensor.data.__get__  # type: ignore[attr-defined]
SET_DATA: Any = torch.Tensor.data.__set__  # type: ignore[attr-defined]
# The same for `F.scaled_dot_product_attention`, whatever stands under that name for the moment.
SCALED_DOT_PRODUCT_ATTENTION: Any = torch._C._nn.scaled_dot_product_attention


def subclasses_disabled() -> AbstractContextManager[Any]:
    """Within this context a tensor subclass's ``__torch_function__`` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def torch_functions_disabled() -> AbstractContextManager[Any]:
    """Likewise for modes."""
    return torch._C.DisableTorchFunction()


def subclasses_enabled() -> bool:
    return torch._C._is_torch_function_enabled()


def in_backward() -> bool:
    """Whether autograd is running, as it is during a recomputation."""
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Whether the forward of an autograd.Function is running, as that of a reentrant checkpoint. Not mere no_grad."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def next_autograd_number() -> int:
    """Autograd numbers its nodes as it makes them, and runs the highest first."""
    return torch.autograd._get_sequence_nr()


def autograd_number(node: Any) -> int:
    return node._sequence_nr()


def version_of(tensor: torch.Tensor) -> int:
    """A counter that each in-place change raises."""
    return tensor._version


def local_tensor(distributed: Any) -> torch.Tensor:
    """A DTensor's own shard, outside autograd."""
    return distributed._local_tensor.detach()


def reset_fsdp(root: Any) -> None:
    """Let FSDP2 start afresh after a pass that failed. Older releases do so at the next forward pass."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()


def scales_in_kernel(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer reads ``grad_scale`` and ``found_inf``, as torch's fused ones do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    module: Any = importlib.import_module("torch.optim.optimizer")
    everywhere = module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks
    return bool(everywhere or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Many copies in one launch."""
    torch._foreach_copy_(list(targets), list(sources))


def grouped_mm(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(x, weight, offsets)


def mark_static(tensor: torch.Tensor, dims: Sequence[int]) -> None:
    """Tell the compiler that these sizes will not change."""
    torch._dynamo.mark_static(tensor, list(dims))


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """cuDNN rounds fp32 operands to TF32 by default. Matrix products do so only if asked, and then this does too."""
    cudnn: Any = torch.backends.cudnn
    if products_use_tf32():
        yield
        return
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    # The older switch sets both of the newer ones. torch raises an error if it finds that the three disagree.
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32 = before == ("tf32", "tf32")
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


def products_use_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def cpu_has_bf16() -> bool:
    found = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return bool(found.get("bf16") or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def world_timeout() -> Any:
    """The default group's timeout, which torch does not pass on to new groups."""
    world: Any = dist.group.WORLD
    return world._get_backend(world._device_types[0]).options._timeout


# In a Python stack: the files of torch's collectives, and the function that sleeps while backward runs.
COLLECTIVE_MODULES = ("distributed_c10d", "_functional_collectives")
RUN_BACKWARD_FUNCTION = "_engine_run_backward"


def collective_counts() -> list[int]:
    """How many collectives this rank has issued on each backend of each of its process groups."""
    counts = []
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    for group in groups:
        for device in group._device_types:
            with suppress(RuntimeError):  # a backend that keeps no count
                counts.append(group._get_backend(device)._get_sequence_number_for_group())
    return counts


def set_default_group_timeout(timeout: timedelta) -> None:
    """The timeout of process groups that are made without one. They do not inherit the world's."""
    c10d: Any = dist.distributed_c10d
    c10d.default_pg_timeout = timeout
    c10d.default_pg_nccl_timeout = timeout


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Nested lists, tuples and dicts, with `function` applied to each tensor in them."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, tree)


@contextmanager
def intercept_autograd_functions(intercept: Callable[..., Any]) -> Iterator[None]:
    """Route ``SomeFunction.apply(...)``, which ignores ``__torch_function__``, to ``intercept(cls, apply, args)``."""
    original = torch.autograd.Function.__dict__["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return intercept(cls, original.__get__(None, cls), args, kwargs)

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.autograd.Function.apply = original  # type: ignore[method-assign]


@contextmanager
def mode_suspended(kind: type) -> Iterator[None]:
    """Leave the innermost torch function mode for a while, if it is of this kind."""
    if isinstance(torch.overrides._get_current_function_mode(), kind):
        with torch.overrides._pop_mode_temporarily():
            yield
    else:
        yield


def pipeline_order(schedule: str, ranks: int, stages_per_rank: int, micro_batches: int) -> list[list[tuple[str, int]]]:
    """For each rank, the kind (F, B, I or W) and stage of each action, in the order that torch's schedule gives."""
    from torch.distributed import pipelining

    count = ranks * stages_per_rank
    facts = {"num_stages": count, "group_size": ranks, "group_rank": 0, "submod": torch.nn.Identity()}
    stages = [SimpleNamespace(stage_index=index, **facts) for index in range(0, count, ranks)]
    kind = getattr(pipelining, schedule)
    single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
    order = kind(stages[0] if single else stages, micro_batches).pipeline_order
    actions = [
        [(a.computation_type.value, a.stage_index) for a in order[rank] if a is not None] for rank in range(ranks)
    ]
    return [[action for action in row if action[0] in ("F", "B", "I", "W")] for row in actions]


def symbolic(size: Any) -> Any:
    """A traced size as a Python number where it is fixed, and otherwise as a sympy expression."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    expression = size.node.expr
    return expression if expression.free_symbols else size.node.pytype(expression)


def size_guards(fake: Any) -> list[Any]:
    """What a trace assumed of its symbolic sizes."""
    env = fake.fake_mode.shape_env
    return [env.replace(guard.expr) for guard in env.guards]


def assume_in_trace(condition: Any) -> None:
    """Tell a trace that a condition on symbolic sizes holds."""
    torch._check(condition)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Raise an error unless a boolean scalar is true. The host does not wait for a GPU's answer."""
    torch._assert_async(condition, message)


def is_operator_overload(function: Any) -> bool:
    """Whether this is one overload of a registered operator, such as ``torch.ops.aten.add.Tensor``."""
    return isinstance(function, torch._ops.OpOverload)


def operator_name(operator: Any) -> str:
    """Such as "aten.add", for a name, an operator of ``torch.ops``, or what ``torch.library.custom_op`` returned."""
    if isinstance(operator, torch.library.CustomOpDef):
        return operator._qualname.replace("::", ".")
    return str(operator)


def declared_arguments(overload: Any) -> list[Any]:
    """The arguments in an overload's schema. Each has a ``name``, ``type``, ``default_value`` and ``kwarg_only``."""
    return overload._schema.arguments


def mutated_argument_names(overload: Any) -> list[str]:
    """The arguments that an overload's schema marks as changed in place."""
    names = []
    for argument in overload._schema.arguments:
        if argument.alias_info and argument.alias_info.is_write:
            names.append(argument.name)
    return names


def same_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Works on fake tensors too, which have no address."""
    return one.untyped_storage()._cdata == other.untyped_storage()._cdata


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def loopback_group(store: Any, rank: int, size: int) -> Any:
    """A gloo group that is no part of the world and listens on loopback only."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    return gloo(store, rank, size, options)


@contextmanager
def without_stack_traces() -> Iterator[None]:
    """FX otherwise formats a Python stack for every node that it traces."""
    config: Any = importlib.import_module("torch.fx.config")
    before = getattr(config, "do_not_emit_stack_traces", False)
    config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        config.do_not_emit_stack_traces = before


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Before or after its forward, its own or those of all modules."""
    return bool(module._forward_hooks or module._forward_pre_hooks or global_module_hooks())


def has_forward_pre_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def global_module_hooks() -> list[int]:
    """The numbers of the hooks that run for every module."""
    module: Any = torch.nn.modules.module
    return [*module._global_forward_hooks, *module._global_forward_pre_hooks]


_MEMBER_TABLES = ("__dict__", "_modules", "_buffers")  # in the order in which a name is looked up


def member_of(module: torch.nn.Module, name: str) -> Any:
    """An attribute, submodule or buffer as it is stored, with no property called. None for a weight."""
    for table_name in _MEMBER_TABLES:
        if name in (table := getattr(module, table_name)):
            return table[name]
    return getattr(type(module), name, None)


def members_of(modules: Sequence[torch.nn.Module], names: Sequence[str]) -> Iterator[Any]:
    """`member_of` for each pair, with no Python between them. A step asks for thousands. None may be TorchScript."""
    found: Iterator[Any] = map(getattr, map(type, modules), names, itertools.repeat(None))
    for table_name in reversed(_MEMBER_TABLES):
        found = map(dict.get, map(attrgetter(table_name), modules), names, found)
    return found


def parameters_and_children(modules: Sequence[torch.nn.Module]) -> list[Any]:
    """The tables in which these modules keep either, by name."""
    return [*map(attrgetter("_parameters"), modules), *map(attrgetter("_modules"), modules)]


def is_buffer(module: torch.nn.Module, name: str) -> bool:
    return module._buffers.get(name) is not None


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call of an aten operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    written = []
    for position, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written.append(args[position] if position < len(args) else kwargs.get(argument.name))
    return written


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def has_other_holders(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares this one's memory."""
    # The tensor is one holder, and the storage object that is asked is another.
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def tensor_table(module: torch.nn.Module, name: str) -> dict[str, Any]:
    """The dict in which a module keeps the parameter or the buffer of this name."""
    if name in module._parameters:
        return module._parameters
    return module._buffers


def make_subclass(kind: type, data: torch.Tensor, requires_grad: bool) -> Any:
    """An instance of a tensor subclass that shares the memory of ``data``."""
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def norm_of_each(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Many 2-norms in one launch."""
    return list(torch._foreach_norm(list(tensors)))


def buffer_is_saved(module: torch.nn.Module, name: str) -> bool:
    """Whether the buffer is persistent, and so belongs in a state dict."""
    return name not in module._non_persistent_buffers_set


def returns_a_list(function: Any) -> bool:
    """Whether this is an aten operator that gives a list of tensors, even where the list holds only one."""
    returns = getattr(getattr(function, "_schema", None), "returns", None)
    return bool(returns and str(returns[0].type).startswith("List"))


def accumulated_leaf(node: Any) -> torch.Tensor | None:
    """The tensor whose `.grad` this autograd node fills, if it is such a node."""
    return getattr(node, "variable", None)


def pytree_node(container: Any) -> Any:
    """The ``flatten_fn`` and ``unflatten_fn`` that are registered for the container's type, or None."""
    pytree = torch.utils._pytree
    return pytree.SUPPORTED_NODES.get(pytree._get_node_type(container))


def parameter_names(module: torch.nn.Module) -> list[str]:
    """The module's own parameters in the order of registration, including those that are None."""
    return list(module._parameters)


def reorder_parameters(module: torch.nn.Module, order: Sequence[str]) -> None:
    """Make `named_parameters` give these names last, in this order. Names that the module lacks are passed over."""
    for name in order:
        if name in module._parameters:
            module._parameters[name] = module._parameters.pop(name)


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def is_attention_output_projection(module: torch.nn.Module) -> bool:
    """Whether this is the `out_proj` of an nn.MultiheadAttention, which reads its weight and never calls it."""
    return isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear)


def attention_implementation(config: Any) -> str | None:
    """The name of the attention that a transformers model with this config uses, such as "sdpa" or "eager"."""
    return config._attn_implementation


@contextmanager
def recorded_operators() -> Iterator[list[tuple[Any, Any, Any, Any]]]:
    """A list that gets each aten call meanwhile: the overload, its args, its kwargs and its result."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            calls.append((function, args, kwargs or {}, result))
            return result

    with Recorder():
        yield calls
