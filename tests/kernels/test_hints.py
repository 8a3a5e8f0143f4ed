"""A lost hint changes no number and only costs memory, so no comparison with plain PyTorch would notice."""

import weakref

import torch

from colo.kernels import hints
from colo.kernels.operators import gated_silu, linear_cross_entropy


def test_a_gated_activation_can_be_made_again_and_its_hint_dies_with_it():
    gate, up = torch.randn(3, 4), torch.randn(3, 4)
    result = gated_silu(gate, up)
    remake, sources = hints.sources_of(result)
    assert torch.equal(remake(*sources), result)
    gate_is_alive = weakref.ref(gate)
    del gate, sources, result
    assert gate_is_alive() is None


def test_the_heads_weight_gradient_is_still_known_as_unshared_after_it_has_passed_through_autograd():
    weight, x, labels = torch.randn(5, 4, requires_grad=True), torch.randn(3, 4), torch.arange(3)
    received = []
    weight.register_hook(lambda gradient: received.append(hints.is_unshared(gradient)))
    linear_cross_entropy(x, weight, None, labels, ignored=-100).backward()
    (x @ weight.T).sum().backward()
    assert received == [True, False]
