"""Every strategy of every handler, forced on real ranks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from colo.errors import ColoError
from colo.planner import OperatorHandler, Pricing, by_label, register_handler
from colo.planner.handlers import base, handler_for
from colo.planner.search.nodes import OperatorNode
from colo.tensor import REPLICATED, Mesh, Shard
from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.parity import CLUSTER, assert_matches, start
from tests.planner.forcing import at_random, forced, one_capture, recorded


class Zoo(nn.Module):
    """``x`` is [rows, 4, 8] and ``labels`` is [rows, 4]. Every result is weighed, so that no two elements are alike."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.fused, self.head = nn.Linear(8, 8), nn.Linear(8, 24), nn.Linear(8, 12)
        self.stacked, self.table = nn.Linear(8, 16), nn.Embedding(12, 8, padding_idx=7)
        self.matrix, self.vector, self.cube = (
            nn.Parameter(torch.randn(shape) / 3) for shape in ((8, 4), (8,), (4, 8, 4))
        )
        self.convolutions = nn.ModuleDict(
            {
                "plain": nn.Conv2d(4, 4, 3, padding=1),
                "grouped": nn.Conv2d(4, 8, 1, groups=4),
                "up": nn.ConvTranspose1d(4, 8, 2),
            }
        )
        self.layer, self.batch, self.group, self.rms = (
            nn.LayerNorm(8),
            nn.BatchNorm1d(4),
            nn.GroupNorm(2, 4),
            nn.RMSNorm(8),
        )
        self.still = nn.BatchNorm1d(4).eval()

    def forward(self, x, labels):
        return sum(
            (result * torch.arange(1, 1 + result.shape[-1]).cos()).sin().mean() if result.ndim else result
            for result in self.results(self.first(x), labels)
        )


class Products(Zoo):
    def results(self, h, labels):
        yield h @ self.matrix
        yield h @ self.vector
        yield torch.baddbmm(h[:, :, :4], h, h.transpose(1, 2))
        yield torch.addmm(self.vector[:4], h.reshape(-1, 8), self.matrix)
        yield torch.einsum("...hi,hij->...hj", h, self.cube)
        yield self.table(labels)
        yield from (self.convolutions[kind](h.reshape(-1, 4, 2, 4)) for kind in ("plain", "grouped"))
        yield self.convolutions["up"](h)
        yield F.cross_entropy(self.head(h).flatten(0, 1), labels.flatten(), ignore_index=3)
        scores = self.head(h.tanh())
        yield F.cross_entropy(scores[:, 1:].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=3)
        yield h * (scores.argmax(-1) % 3)[..., None]


class Attention(Zoo):
    def results(self, h, labels):
        query, key, value = (part.unflatten(-1, (4, 2)).transpose(1, 2) for part in self.fused(h).chunk(3, -1))
        yield F.scaled_dot_product_attention(query, key[:, :2], value[:, :2], is_causal=True, enable_gqa=True)
        yield F.scaled_dot_product_attention(query, key, value, attn_mask=self.cube[:, :4])
        yield from self.stacked(h).reshape(-1, 4, 2, 4, 2).unbind(2)
        angles = torch.arange(32.0).reshape(4, 8)
        yield h * angles.cos() + torch.cat((-h[..., 4:], h[..., :4]), -1) * angles.sin()
        yield F.silu(h) * h.flip(1)
        yield self.vector * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6))


class Reductions(Zoo):
    def results(self, h, labels):
        yield from (h.sum(1), h.mean((0, 2), keepdim=True), h.amax(-1), h.var(1), h.max(1).values, h.logsumexp(0))
        yield from (h.softmax(1), h.log_softmax(-1), h.cumsum(1), h.topk(2).values)
        yield from (self.layer(h), self.batch(h), self.still(h), self.group(h), self.rms(h))
        yield from (F.max_pool2d(h.reshape(-1, 2, 4, 4), 2), F.adaptive_avg_pool1d(h, 2))
        yield F.cross_entropy(h.transpose(1, 2), labels % 8, label_smoothing=0.1)
        yield F.cross_entropy(h[:, 0], labels[:, 0] % 8, weight=torch.arange(1.0, 9), reduction="sum") / 50
        yield F.mse_loss(h, h.flip(2))


class Shapes(Zoo):
    def results(self, h, labels):
        yield from (
            h.reshape(-1, 32),
            h.reshape(-1, 8),
            h.reshape(-1, 8, 4),
            h.permute(2, 0, 1),
            h[:, None].expand(-1, 2, -1, -1),
        )
        yield from (h[:, 1:3], h[:, 2], *h.split([2, 6], -1), torch.cat([h, h * 2], 1), torch.stack([h, -h], 2))
        yield from (F.pad(h, (1, 1)), h.tril(), h.repeat(1, 2, 1), F.one_hot(labels, 12) * h[..., :1])
        yield from (
            self.matrix[labels % 8],
            h.index_select(2, torch.arange(4) * 2),
            h.gather(2, (labels % 8)[..., None]),
        )
        yield from (torch.where(labels[..., None] > 5, h, torch.ones_like(h)), h / self.vector.exp() - h)
        yield torch.zeros_like(h).scatter(2, (labels % 8)[..., None], h[..., :1])
        yield torch.histc(labels.float(), 4, 0, 11) * h.mean()
        changed = h.clone()
        view = changed[:, 1]
        changed[:, :2, 2:4] *= 3
        changed.transpose(1, 2)[:, 0].add_(1)
        yield from (changed, view)


ZOOS = [Products, Attention, Reductions, Shapes]


def _batch(rows):
    generator = torch.Generator().manual_seed(rows)
    return {
        "x": torch.randn(rows, 4, 8, generator=generator),
        "labels": torch.randint(12, (rows, 4), generator=generator),
    }


def _force_each(zoo):
    """Round by round, every node takes its next candidate, until all have had each of theirs."""
    model, turn, longest, covered, missed = zoo(), 0, 1, set(), set()

    def choose(node):
        nonlocal longest
        longest = max(longest, len(node.candidates[0]))
        choice = (turn % len(node.candidates[0]),)
        if isinstance(node, OperatorNode):
            case = type(handler_for(node.op)).__name__, node.picked(choice)[0].name
            (covered if node.option(choice) else missed).add(case)
        return choice if node.option(choice) else (0,)

    with one_capture(), forced(choose):
        while turn < longest:
            engine = assert_matches(copy.deepcopy(model), [_batch(4), _batch(3)], mesh="2", targets="rows")
            turn += 1
            longest = max(_everywhere(longest))
    return covered, missed - covered, engine.plan.to_dict()["fallbacks"]


def _everywhere(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def test_every_strategy_of_every_handler_matches_one_process():
    covered = set()
    for zoo in ZOOS:
        found, missed, fallbacks = run_on_ranks(2, _force_each, zoo)[0]
        assert not missed and not fallbacks
        covered |= found
    shipped = {type(handler).__name__ for handler in base._registry.values() if "colo" in type(handler).__module__}
    # Only transformers' models and the paired tasks make these. test_experts.py and test_paired.py have them.
    shipped -= {"ExpertsHandler", "ExpertLoadHandler", "LogProbsHandler", "DivergenceHandler"}
    assert {handler for handler, strategy in covered if strategy.startswith("split")} == shipped


def _priced_and_run(zoo):
    def not_streamed(node, choice):
        # A streamed weight is priced for its worst case, since the prefetcher merges uses that are close.
        return isinstance(node, OperatorNode) or not node.option(choice).layout.streams

    pairs = []
    with one_capture():
        for seed in range(3):
            with at_random(seed, not_streamed):
                engine = assert_matches(zoo(), [_batch(8), _batch(3)], mesh="2x2", targets="rows")
            with recorded(engine.plan.mesh) as totals:
                engine.step(_batch(8))
            pairs.append(({key: size for key, (size, _) in engine.plan.estimate.traffic.items()}, dict(totals)))
    return pairs


@pytest.mark.parametrize("zoo", [zoo if zoo is Attention else exhaustive(zoo) for zoo in ZOOS])
def test_random_plans_on_two_axes_match_and_run_the_collectives_that_were_priced(zoo):
    for priced, run in run_on_ranks(4, _priced_and_run, zoo)[0]:
        assert priced and run == pytest.approx(priced)


class Stopped(Zoo):
    def results(self, h, labels):
        with torch.no_grad():
            scale = h.abs() + self.vector.abs()
        yield from (h / scale, h * h.detach(), h * self.vector.data, F.dropout(h.clone(), 0.0, inplace=True))


def test_gradients_stop_where_the_model_stops_them():
    assert assert_matches(Stopped(), [_batch(4)], targets="rows").plan.to_dict()["parallel"] == "auto"


@torch.library.custom_op("colo_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Unknown(Zoo):
    def results(self, h, labels):
        yield cube(h)


def _with_and_without_a_handler(by_function):
    before = assert_matches(Unknown(), [_batch(4)], mesh="2", targets="rows").plan.to_dict()

    @register_handler(cube if by_function else torch.ops.colo_tests.cube)
    class CubeHandler(OperatorHandler):
        def strategies(self, op):
            dims = range(op.output.ndim)
            return by_label(op, [dims], [dims])

    try:
        return before, assert_matches(Unknown(), [_batch(4)], mesh="2", targets="rows").plan.to_dict()
    finally:
        del base._registry["colo_tests.cube"]


@pytest.mark.parametrize("by_function", [False, True])
def test_unknown_operator_runs_replicated_until_a_user_registers_a_handler(by_function):
    before, after = run_on_ranks(2, _with_and_without_a_handler, by_function)[0]
    assert before["fallbacks"] == ["colo_tests.cube in the model"] and before["operators"][":cube"][0].startswith(
        "replicate"
    )
    assert after["fallbacks"] == [] and after["operators"][":cube"][0].startswith("split")


class Cubing(nn.Linear):
    def forward(self, x):
        return cube(super().forward(x))


class UnknownInBlocks(nn.Sequential):
    def forward(self, x, labels):
        return super().forward(x).mean()


def _with_an_unknown_operator_in_each_block():
    torch.manual_seed(0)
    model = UnknownInBlocks(Cubing(8, 8), Cubing(8, 8))
    return assert_matches(model, [_batch(64)], mesh="2", targets="rows").plan.to_dict()


def test_auto_runs_the_models_own_code_where_operators_without_a_handler_make_its_graph_slow():
    plan = run_on_ranks(2, _with_an_unknown_operator_in_each_block)[0]
    assert plan["parallel"] in ("ddp", "zero") and "no handler splits colo_tests.cube" in plan["note"]


def test_a_handler_for_a_python_function_is_warned_of(monkeypatch):
    monkeypatch.setattr(base, "_registry", {})
    with pytest.warns(UserWarning, match="never be used"):
        register_handler(torch.cdist)(OperatorHandler)


def test_a_wrong_number_of_labels_names_the_operator():
    graph = start(Unknown(), _batch(4), targets="rows").plan.program.graph
    op = next(op for op in graph.operators if op.family == "colo_tests.cube")
    with pytest.raises(ColoError, match=r"inputs of colo_tests.cube.* gives them \[1\] labels"):
        list(by_label(op, [["rows"]], [range(op.output.ndim)]))


def test_a_strategy_is_priced_in_seconds_and_bytes_and_forward_only_drops_backward():
    graph = start(Unknown(), _batch(4), targets="rows").plan.program.graph
    op = next(op for op in graph.operators if op.target == "colo.linear")
    columns = next(s for s in handler_for(op).strategies(op) if s.name == "split output features")
    both, forward = (Pricing(Mesh((2,)), CLUSTER, graph.example, forward_only=flag) for flag in (False, True))
    priced = both.strategy(op, [columns])
    assert priced.forward_s > 2 * 16 * 8 * 4 / 1e9
    assert priced.forward_memory == (16 * 8 * 4, (4 * 8 + 4) * 4, 0)
    assert priced.backward_s > 0 == forward.strategy(op, [columns]).backward_s
    moves = [[t.move for t in p.resharding(op.output, (REPLICATED,), (Shard(0),)).transfers] for p in (both, forward)]
    assert moves == [["all-gather"], []]
