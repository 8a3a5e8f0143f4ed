import dataclasses
import random
import subprocess
import sys
import weakref
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.modeling_outputs import CausalLMOutput

from colo.errors import ColoError
from colo.pipeline import batches

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor | np.ndarray):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, Record):
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, list | tuple):
        for left, right in zip(actual, expected, strict=True):
            assert_same(left, right)
    else:
        assert actual == expected


def awkward_batch(rows=4, length=6):
    return {
        "ids": torch.arange(rows * length).view(rows, length),
        "pos": torch.arange(3 * rows * length).view(3, rows, length),
        "mask": torch.ones(1, 1, length, length).tril(),
        "temperature": torch.tensor(0.7),
        "nothing": None,
        "names": [f"row {index}" for index in range(rows)],
    }


@pytest.mark.parametrize("length", [4, 6])
@pytest.mark.parametrize("parts", [1, 2, 3, 4, 6])
def test_split_then_merge_returns_the_batch_and_shared_values_arrive_whole(parts, length):
    batch = awkward_batch(length=length)
    pieces = batches.split(batch, parts, dims={"pos": 1})
    for piece, rows in zip(pieces, torch.arange(4).tensor_split(parts), strict=True):
        names = [f"row {index}" for index in rows]
        assert_same(piece, batch | {"ids": batch["ids"][rows], "pos": batch["pos"][:, rows], "names": names})
    assert_same(batches.merge(pieces, dims={"pos": 1}), batch)


@pytest.mark.parametrize("rows", [3, 4])
def test_an_ambiguous_value_needs_a_declared_dimension(rows):
    with pytest.raises(ColoError, match=r"'pos' has shape .* batch_dims=\{'pos': 1\}"):
        batches.split(awkward_batch(rows), 2)
    assert batches.batch_dims(awkward_batch(rows), {"pos": -2}) == [0, 1, None, None, None, 0]


def test_an_ambiguous_batch_size_is_refused_unless_a_task_keyword_or_dims_settles_it():
    mask, ids = torch.ones(1, 1, 6, 6), torch.ones(4, 6)
    with pytest.raises(ColoError, match="batch size is ambiguous"):
        batches.batch_size({"mask": mask, "ids": ids})
    assert batches.batch_size({"mask": mask, "ids": ids}, {"ids": 0}) == 4
    assert batches.batch_size({"mask": mask, "input_ids": ids}) == 4
    assert batches.batch_size({"class_weights": torch.ones(9), "input_ids": ids[:1]}) == 1


@pytest.mark.parametrize(
    ("dims", "message"),
    [({"poss": 1}, "does not hold"), ({"pos": 3}, r"shape is \[3, 4, 6\]"), ({"ids": 0, "pos": 0}, "has 3 rows")],
)
def test_a_wrong_declaration_is_refused(dims, message):
    with pytest.raises(ColoError, match=message):
        batches.split(awkward_batch(), 2, dims)


def random_tree(rng, size, rows, path, dims, depth=3):
    """The same `rng` state gives the same tree, so other `rows` give the expected slice without any splitting."""
    if depth == 0 or rng.random() < 0.25:
        values = torch.rand(size, 11, generator=torch.Generator().manual_seed(rng.randrange(1000)))
        kind = rng.randrange(10)
        if kind == 0:
            dims[path] = 1
            return values.T[:, rows]
        if kind == 1:
            dims[path] = None
            return values
        if kind == 6 and size == 1:  # beside a single row, a leading 1 cannot be told from a batch dimension
            dims[path] = None
        with_rows = [values[rows], values[rows, 0], values.numpy()[rows], [str(row) for row in range(size)][rows]]
        return [*with_rows, values[0].expand(1, 11, 11), values[0, 0], None, (size, size)][kind - 2]
    keys, build = rng.choice(
        [
            ("ab", lambda a, b: {"a": a, "b": b}),
            ("ba", lambda b, a: OrderedDict(b=b, a=a)),
            ("ab", lambda a, b: UserDict(a=a, b=b)),
            ("ab", lambda a, b: defaultdict(list, a=a, b=b)),
            ("012", lambda a, b, c: [a, b, c, {}]),
            ("01", lambda a, b: (a, b)),
            (("left", "right"), Pair),
            (("first", "second"), Record),
            (("logits",), lambda a: CausalLMOutput(loss=torch.tensor(1.5), logits=a)),
        ]
    )
    return build(*(random_tree(rng, size, rows, f"{path}.{key}", dims, depth - 1) for key in keys))


def test_random_trees_split_into_their_rows_and_merge_back():
    for seed in range(150):
        size, parts, dims = 1 + seed % 7, 1 + seed % 5, {"ids": 0}

        def make(rows, seed=seed, size=size, dims=dims):
            return {"tree": random_tree(random.Random(seed), size, rows, "tree", dims), "ids": torch.arange(size)[rows]}

        batch, start = make(slice(None)), 0
        assert batches.batch_size(batch, dims) == size
        pieces = batches.split(batch, parts, dims)
        for piece, rows in zip(pieces, torch.arange(size).tensor_split(parts), strict=True):
            assert_same(piece, make(slice(start, start + len(rows))))
            assert_same(batches.take_rows(batch, start, start + len(rows), dims), piece)
            start += len(rows)
        assert_same(batches.merge(pieces, dims=dims), batch)


def test_losses_merge_by_their_weights_into_the_whole_batch_loss_and_gradient():
    logits = torch.randn(5, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels = torch.tensor([1, 2, -100, 3, -100])
    pieces = batches.split((logits, labels), 3)
    outputs = [CausalLMOutput(loss=F.cross_entropy(*piece), logits=piece[0]) for piece in pieces]
    assert outputs[2].loss.isnan()
    merged, expected = batches.merge(outputs, weights=[2, 1, 0]), F.cross_entropy(logits, labels)
    torch.testing.assert_close(merged.loss, expected)
    torch.testing.assert_close(merged.logits, logits)
    torch.testing.assert_close(torch.autograd.grad(merged.loss, logits), torch.autograd.grad(expected, logits))


def test_losses_are_weighted_by_rows_unless_told_otherwise():
    assert batches.merge([(1.0, torch.ones(3)), (5.0, torch.ones(1))])[0] == 2.0
    assert batches.merge([torch.tensor(1.0), torch.tensor(5.0)]) == 3.0


def test_merging_a_batch_with_itself_doubles_it():
    batch = {"ids": torch.ones(2, 3), "table": torch.ones(5)}
    assert_same(batches.merge([batch, batch]), {"ids": torch.ones(4, 3), "table": torch.ones(5)})


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"a": torch.ones(2)}, {"b": torch.ones(2)}], "one structure"),
        ([torch.ones(2, 3), torch.ones(2, 4)], "do not join"),
        ([(torch.ones(2), torch.ones(5)), (torch.ones(2), torch.zeros(5))], "differs between the parts"),
        ([], "nothing to merge"),
    ],
)
def test_merge_refuses_parts_that_it_would_have_to_drop_something_from(parts, message):
    with pytest.raises(ColoError, match=message):
        batches.merge(parts)


def test_call_passes_previous_values_first_then_the_batch_by_its_kind():
    def model(*args, **kwargs):
        return args, kwargs

    x = torch.ones(1)
    assert batches.call(model, {"x": x}, 1, 2) == ((1, 2), {"x": x})
    assert batches.call(model, (x, 3), 1) == ((1, x, 3), {})
    assert batches.call(model, x) == ((x,), {})
    assert batches.call(model, ["a", "b"]) == ((["a", "b"],), {})
    assert batches.call(model, None, x) == ((x,), {})


def test_moving_detaching_and_retaining_reach_every_tensor():
    hidden = torch.ones(2, requires_grad=True) * 2
    tree = Record(first=[hidden, "text"], second={"ids": torch.arange(2)})
    moved = batches.to_device(tree, "meta")
    assert moved.first[0].is_meta and moved.second["ids"].is_meta and moved.first[1] == "text"
    assert not batches.detach(tree).first[0].requires_grad
    (batches.retain_grad(tree).first[0] * 3).sum().backward()
    assert hidden.grad.tolist() == [3, 3]


def test_rebuild_keeps_no_leaf_alive():
    tree = {"a": Record(Pair(torch.ones(2), None), None)}
    leaf, rebuild = weakref.ref(tree["a"].first.left), batches.flatten(tree)[2]
    del tree
    assert leaf() is None
    assert rebuild([1, 2, 3]) == {"a": Record(Pair(1, 2), 3)}


def test_importing_and_using_the_module_changes_no_pytree_registry():
    # Run by path, so that only this module's own imports count.
    code = f"""
import dataclasses, runpy, torch, colo.errors
before = set(torch.utils._pytree.SUPPORTED_NODES)
split = runpy.run_path({batches.__file__!r})["split"]
split(dataclasses.make_dataclass("Batch", ["ids"])(torch.ones(2)), 2)
assert set(torch.utils._pytree.SUPPORTED_NODES) == before
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
