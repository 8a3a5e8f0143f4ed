import subprocess
import sys

import pytest

import colo
from tests.cli_harness import ROOT


def test_a_bare_import_loads_no_torch_and_finds_a_submodule_on_first_use():
    code = "import sys, colo; assert colo.errors.ColoError is colo.ColoError; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", ["reparam", "parallel", "precision", "pipeline", "optim", "models", "checkpoint"])
def test_each_subpackage_is_an_attribute(monkeypatch, name):
    monkeypatch.delitem(vars(colo), name, raising=False)  # as before anything has imported it
    assert getattr(colo, name) is sys.modules[f"colo.{name}"] and name in dir(colo)
    assert not hasattr(colo, f"{name}_")
