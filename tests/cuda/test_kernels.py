"""The operators that call a GPU's own kernels, against their formulas on the CPU."""

import pytest
import torch

from tests.cuda import needs_a_gpu
from tests.kernels import layer_cases, test_packed_attention
from tests.planner.test_context import every_rule_matches

pytestmark = needs_a_gpu
HALF = torch.bfloat16


@pytest.mark.parametrize("case", layer_cases.CASES)
@pytest.mark.parametrize(
    ("dtype", "rows", "width"), [(torch.float32, 300, 5001), (HALF, 300, 4096), (torch.float16, 7, 37)], ids=str
)
def test_a_kernel_gives_the_result_and_the_gradients_of_its_formula(case, dtype, rows, width):
    layer_cases.run(case, dtype, rows, width)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("widths", [(8, 8), (12, 6)], ids=str)
def test_packed_rows_each_get_their_own_attention(dtype, window, widths):
    test_packed_attention.compare("cuda", dtype, window, widths)
    test_packed_attention.compare("cuda", dtype, window, widths, dropout=1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, {}), (HALF, {"rtol": 0.03, "atol": 0.05})], ids=str)
def test_tiles_give_attention_under_every_rule(dtype, tolerance):
    every_rule_matches("cuda", dtype, **tolerance)
