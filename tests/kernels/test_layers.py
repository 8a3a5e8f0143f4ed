"""The Triton kernels of the layers, run by Triton's interpreter under the stand-in. tests/cuda runs them on a GPU."""

import importlib.util
from unittest import mock

import pytest
import torch

from colo.kernels import norms, triton_launch
from tests.gpu.interpreter import source_of
from tests.gpu.stand_in import run_on_gpus
from tests.grids import exhaustive, pairs
from tests.kernels import layer_cases

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
KINDS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64", int: "i32", float: "fp32"}


def _with_small_tiles(case, dtype):
    """So that a few numbers take several tiles each way, and a program of the norm's backward several turns."""
    elements = 4096 if case is layer_cases.head else 32
    with (
        mock.patch.object(triton_launch, "_TILE_ELEMENTS", elements),
        mock.patch.object(norms, "_BACKWARD_PROGRAMS", 2),
    ):
        layer_cases.run(case, dtype, 3, 37)


@pytest.mark.parametrize(("case", "dtype"), pairs(layer_cases.CASES, [torch.float32, torch.bfloat16, torch.float16]))
def test_a_kernel_gives_the_result_and_the_gradients_of_its_formula(case, dtype):
    run_on_gpus(1, _with_small_tiles, case, dtype, noise=0)


def _launches(case):
    """Each kernel's name and arguments, with a tensor's dtype in its place."""
    with mock.patch.object(triton_launch, "launch", wraps=triton_launch.launch) as launch:
        layer_cases.run(case, torch.bfloat16, 3, 64)
    launches = set()
    for call in launch.call_args_list:
        name, _, tile, reads, writes, *numbers = call.args
        launches.add((name, *(getattr(value, "dtype", value) for value in (*reads, *writes, *numbers, *tile))))
    return launches


@pytest.mark.parametrize("case", [exhaustive(case) for case in layer_cases.CASES])
def test_the_kernels_compile_for_a_gpu(case):
    import triton
    from triton.backends.compiler import GPUTarget

    kernels = source_of("layers_triton", interpreted=False)
    for name, *arguments in run_on_gpus(1, _launches, case, noise=0)[0]:
        kernel = getattr(kernels, name)
        kinds, constants = {}, {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            if parameter.is_constexpr or value is None:
                kinds[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                kinds[parameter.name] = KINDS[value if isinstance(value, torch.dtype) else type(value)]
        source = triton.compiler.ASTSource(kernel, kinds, constants)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
