from unittest import mock

import pytest
import torch

import colo
from colo.comm import pool
from tests.cli.jobs import command, note
from tests.cli_harness import run_cli
from tests.reference import make_batch, make_model, sgd


@pytest.mark.parametrize(
    ("overrides", "pooled"),
    [((), True), (("tune_cpu=false",), False), (("parallel=zero", "offload=disk"), False)],
)
def test_the_commands_cpu_ranks_get_a_pool_unless_it_is_turned_off_or_they_offload(tmp_path, overrides, pooled):
    result = run_cli(*command(tmp_path, "device=cpu", *overrides), cwd=tmp_path)
    assert result.returncode == 0, result.output
    assert note(tmp_path, 0)["pooled"] == pooled


def test_prepare_leaves_its_callers_process_as_it_is():
    with mock.patch("ctypes.CDLL") as load_library, mock.patch.object(pool, "Pool") as make_pool:
        engine = colo.prepare(make_model("stack"), sgd, device="cpu", targets="labels")
        assert torch.isfinite(engine.step(make_batch("stack")).loss)
        engine.close()
    load_library.return_value.mallopt.assert_not_called()
    make_pool.assert_not_called()
