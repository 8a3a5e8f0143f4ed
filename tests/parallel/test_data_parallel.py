import pytest

from tests.parity import check


@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "zero"])
@pytest.mark.parametrize("mesh", ["1", "2x1", "3", "2x2"])
def test_tied_llama_with_unequal_targets_matches_one_process(parallel, mesh):
    check("llama", mesh, parallel=parallel, micro_batches=2, evaluate=(7, 5))
