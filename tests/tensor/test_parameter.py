import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from colo import ColoParameter, Mesh, OpHook, ShardingSpec, use_hooks
from colo.tensor import TracingHook
from tests.harness import run_on_ranks


def _round_trips():
    mesh, full = Mesh((2, 2)), torch.arange(35.0).view(5, 7)
    weight = ColoParameter.from_tensor(full, ShardingSpec.split(mesh, {0: (0, 1)}), shared_by=["a.weight", "b.weight"])
    assert weight.shape == ([2, 1, 1, 1][torch.distributed.get_rank()], 7)
    assert torch.equal(weight.to_dtensor().full_tensor(), full)
    buffer = io.BytesIO()
    torch.save(weight, buffer)
    saved = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    moved = weight.redistribute(ShardingSpec.split(mesh, {0: 1, 1: 0}))
    for other in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), saved, moved):
        assert type(other) is ColoParameter and other.shared_by == weight.shared_by and other.requires_grad
        assert other.data_ptr() != weight.data_ptr() and torch.equal(other.full_tensor(), full)
    return repr(weight), weight.spec


def test_a_sharded_parameter_survives_copies_and_gives_its_whole_value():
    text, spec = run_on_ranks(4, _round_trips)[0]
    assert "a.weight = b.weight, shape=(5, 7), local=(2, 7), ShardingSpec(S0,S0 on 2x2)" in text
    assert spec.local_shape((5, 7), rank=3) == (1, 7)


def test_a_parameter_survives_to_and_compile_and_gives_plain_tensors():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3, dtype=torch.float64)
    layer.weight = ColoParameter.from_tensor(layer.weight)
    layer.to(torch.float64)
    assert type(layer.weight) is ColoParameter and layer.weight.full_shape == (2, 3)
    result = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    result.sum().backward()
    assert type(result) is torch.Tensor
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(2, 3))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def _weights(names):
    return [ColoParameter.from_tensor(torch.randn(2, 2), shared_by=[name]) for name in names]


def test_hooks_see_uses_in_lists_by_keyword_by_index_and_through_views():
    a, b, c, d, e, f = _weights("abcdef")
    with use_hooks(trace := TracingHook()):
        assert a.shape == (2, 2)
        x = F.linear(torch.cat([a, b]), weight=c) + d[0]
        (x @ e.T @ Doubling.apply(f)).sum().backward()
    a + 1
    assert "".join(weight.shared_by[0] for weight in trace.forward) == "abcdef"
    assert "".join(weight.shared_by[0] for weight in trace.backward) == "fedcab"


def test_the_four_events_surround_an_operator_and_come_before_its_gradient_is_set():
    (weight,), events = _weights("w"), []

    class Log(OpHook):
        pass

    for event in ("before_forward", "after_forward", "before_backward", "after_backward"):
        setattr(Log, event, lambda _, operation, event=event: events.append((event, operation.name, weight.grad)))
    with use_hooks(Log()):
        F.linear(torch.ones(3, 4, 2, requires_grad=True), weight).sum().backward()
        with pytest.raises(RuntimeError):
            F.linear(torch.ones(5), weight)
    assert events[:4] == [
        (f"{when}_{way}", "linear", None) for way in ("forward", "backward") for when in ("before", "after")
    ]
    assert [event for event, *_ in events[4:]] == ["before_forward", "after_forward"]
    assert not torch.overrides.has_torch_function((weight,))
