"""Why capture removes mutation by itself, and does not leave that to torch."""

import pytest
import torch
from torch import nn

from tests.parity import plan_of


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        h = self.layer(x)
        with torch.no_grad():
            scale = h.abs() + 1
        with torch.autocast("cpu", enabled=False):
            y = h.float() @ self.layer.weight
        return (y / scale).mean()


def test_a_graph_keeps_the_regions_without_gradients_and_without_autocast():
    graph = plan_of(Regions(), {"x": torch.ones(3, 4)}, mesh="1", parallel="auto", targets="rows").program.graph
    by_family = {op.family: op for op in graph.operators}
    assert by_family["colo.linear"].output.requires_grad and not by_family["aten.abs"].output.requires_grad
    assert by_family["colo.linear"].autocasts and not by_family["aten.matmul"].autocasts


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchs_own_functionalisation_loses_those_regions():
    """If this fails, `run_decompositions` may be able to replace colo/planner/capture/mutation.py."""
    model, x = Regions(), torch.randn(3, 4)
    program = torch.export.export(model, (x,), strict=False)
    functional = program.run_decompositions({}).module()
    torch.testing.assert_close(functional(x), model(x))

    right, wrong = (torch.autograd.grad(module(x), module.layer.bias)[0] for module in (model, functional))
    assert not torch.allclose(right, wrong, rtol=0.01)
    assert "autocast" in program.graph_module.code and "autocast" not in functional.code
