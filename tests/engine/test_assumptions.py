"""A change to the model between steps is noticed by the quick check that each step makes."""

import pytest
import torch
from torch import nn

from colo.engine.assumptions import Assumptions
from tests.parity import plan_of
from tests.reference import make_batch, make_model


@pytest.fixture(scope="module")
def graph():
    return plan_of(make_model("llama"), make_batch("llama")).program.graph


def shadow_forward(mlp):
    mlp.forward = lambda x: x


def change_class(mlp):
    mlp.__class__ = type("Other", (type(mlp),), {"forward": lambda self, x: x})


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda layer: setattr(layer.self_attn, "scaling", 0.5), "self_attn.scaling"),
        (lambda layer: setattr(layer.mlp, "act_fn", nn.ReLU()), "mlp.act_fn"),
        (lambda layer: layer.mlp.register_forward_hook(lambda *_: None), "mlp._forward_hooks"),
        (lambda layer: setattr(layer.self_attn.config, "num_hidden_layers", 1), "config"),
        (lambda layer: shadow_forward(layer.mlp), "mlp.forward"),
        (lambda layer: change_class(layer.mlp), "mlp.forward"),
        (lambda layer: layer.eval(), "training"),
    ],
)
def test_a_change_is_named(graph, change, name):
    model = make_model("llama")
    assumptions = Assumptions(model, graph)
    assert assumptions.broken() is None
    change(model.model.layers[1])
    assert assumptions.broken().endswith(name)


def test_an_equal_value_is_no_change_and_a_later_change_is_still_seen(graph):
    model = make_model("llama")
    attention, assumptions = model.model.layers[0].self_attn, Assumptions(model, graph)
    attention.scaling = float(repr(attention.scaling))
    model.model.rotary_emb.inv_freq = torch.zeros_like(model.model.rotary_emb.inv_freq)  # a graph reads it each time
    assert assumptions.broken() is None
    attention.scaling *= 2
    assert assumptions.broken().endswith("scaling")
