import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

from colo.errors import ColoError
from colo.reparam import LoRA, SpectralNorm, WeightNorm, advance, derived_weights, remove
from tests.reparam.models import KINDS, Block, Tied, disturb, tied, token_ids

EVERYTHING = ["embed", "blocks"]


def in_blocks(*names, blocks=(0, 1)):
    return [f"blocks.{index}.{name}" for index in blocks for name in names]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (None, in_blocks("conv.weight", "up.weight", "down.weight")),
        ("*.weight", in_blocks("conv.weight", "up.weight", "down.weight")),
        ("blocks.1", in_blocks("conv.weight", "up.weight", "down.weight", blocks=[1])),
        ("blocks.0.up.weight", ["blocks.0.up.weight"]),
        ("up", in_blocks("up.weight")),
        (["blocks.*.up.bias", "norm"], in_blocks("norm.weight", "up.bias")),
        ("head", ["embed.weight"]),
    ],
)
def test_vectors_and_embeddings_are_skipped_unless_named(targets, expected):
    model = tied()
    assert WeightNorm(targets).apply(model) == expected
    assert list(derived_weights(model)) == expected


def test_a_full_name_means_that_weight_alone():
    model = nn.ModuleDict({"up": nn.Linear(2, 2), "block": Block()})
    assert WeightNorm("up").apply(model) == ["up.weight"]


def test_bare_matrices_count_but_tokens_and_position_tables_do_not():
    shapes = {"mixer": (4, 4), "experts": (2, 4, 4), "token": (1, 1, 4), "pos_embed": (9, 4), "scale": (4, 1, 1)}
    model = nn.ParameterDict({name: nn.Parameter(torch.ones(shape)) for name, shape in shapes.items()})
    assert sorted(WeightNorm().apply(model)) == ["experts", "mixer"]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (WeightNorm(["up", "dwon"]), "'dwon' matches no weight. Did you mean 'down'"),
        (WeightNorm("emb*"), "'embed.weight' is an embedding"),
        (WeightNorm(dim=2), r"'blocks.0.up.weight' has shape \[11, 8\]"),
        (LoRA(["up", "norm"]), "needs a matrix"),
        (LoRA(heads="classifier"), "matches no module"),
        (LoRA("up", heads="up"), "matches only heads"),
    ],
)
def test_a_bad_target_is_refused_and_leaves_the_model_unchanged(kind, message):
    model = tied()
    with pytest.raises(ColoError, match=message):
        kind.apply(model)
    assert list(model.state_dict()) == list(tied().state_dict())
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_a_tied_weight_stays_one_weight(kind):
    model = tied()
    KINDS[kind]("head").apply(model)
    assert derived_weights(model)["embed.weight"].aliases == ("embed.weight", "head.weight")
    assert torch.equal(disturb(model).head.weight, model.embed.weight)
    remove(model, "head")
    assert model.head.weight is model.embed.weight


def test_a_module_registered_twice_is_derived_once():
    layer = nn.Linear(3, 3)
    model = nn.Sequential(layer, layer)
    assert WeightNorm().apply(model) == ["0.weight"]
    assert remove(model) == ["0.weight"]
    assert type(layer) is nn.Linear


@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_layer_stays_frozen_through_application_and_removal(kind):
    model = tied()
    frozen = model.blocks[0].up.requires_grad_(False)
    before = frozen.weight.clone()
    KINDS[kind]().apply(model)
    assert not any(parameter.requires_grad for parameter in frozen.parameters())
    remove(disturb(model))
    assert torch.equal(frozen.weight, before)
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == in_blocks(
        "up.weight", "up.bias", blocks=[0]
    )


def test_lora_trains_only_its_factors_and_the_heads():
    model = tied()
    LoRA("blocks.0.up", heads="blocks.1.down").apply(model)
    model(token_ids(), token_ids()).backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is not None] == [
        "blocks.0.up.parametrizations.weight.0.a",
        "blocks.0.up.parametrizations.weight.0.b",
        "blocks.1.down.weight",
    ]


def test_the_base_stays_frozen_until_the_last_lora_is_removed():
    model = tied()
    LoRA("up").apply(model)
    LoRA(rank=2).apply(model)
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 12
    remove(model, "up")
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 8
    remove(model)
    assert all(parameter.requires_grad for parameter in model.parameters())


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def train_one_step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(token_ids(), token_ids()).backward()
    optimizer.step()
    advance(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_copies_are_independent_and_removal_leaves_nothing(kind, stepped, duplicate):
    model, fresh = tied(), tied()
    KINDS[kind](EVERYTHING).apply(model)
    if stepped:
        train_one_step(model)
    logits = model(token_ids())
    other = duplicate(model)
    assert torch.equal(other(token_ids()), logits)

    train_one_step(other)
    trained = other(token_ids())
    assert not torch.equal(trained, logits)
    remove(other)
    assert torch.equal(model(token_ids()), logits)
    assert torch.equal(other(token_ids()), trained)

    assert list(other.state_dict()) == list(fresh.state_dict())
    assert other.head.weight is other.embed.weight
    assert all(type(p) is nn.Parameter and p.requires_grad for p in other.parameters())
    for folded, original in zip(other.modules(), fresh.modules(), strict=True):
        assert type(folded) is type(original)
        assert vars(folded).keys() == vars(original).keys()
        assert not any(hooks for name, hooks in vars(folded).items() if name.endswith("hooks"))


def test_two_weights_of_one_module_come_off_in_either_order():
    for order in (["weight", "bias"], ["bias", "weight"]):
        layer, x = nn.Linear(3, 3), torch.ones(3)
        SpectralNorm("weight").apply(layer)
        WeightNorm("bias").apply(layer)
        expected = layer(x)
        for name in order:
            layer = pickle.loads(pickle.dumps(layer))
            assert remove(layer, name) == [name]
            assert torch.equal(layer(x), expected)
        assert list(layer.state_dict()) == ["weight", "bias"]
    with pytest.raises(ColoError, match="matches none of the 0 derived"):
        remove(layer, "weight")


def test_stacking_and_mixing_with_torchs_parametrizations_are_refused():
    model = tied()
    parametrizations.weight_norm(model.blocks[0].conv)
    assert "blocks.0.conv.weight" not in WeightNorm().apply(model)
    with pytest.raises(ColoError, match="already has a WeightNorm"):
        LoRA("up").apply(model)
    with pytest.raises(ColoError, match="torch's own"):
        WeightNorm("blocks.0.conv.bias").apply(model)
    with pytest.raises(ColoError, match=r"colo\.reparam\.remove"):
        parametrize.remove_parametrizations(model.blocks[0].up, "weight")
    assert model(token_ids()).isfinite().all()


def test_assigning_a_tensor_makes_the_parts_again():
    layer = nn.Linear(3, 2)
    WeightNorm().apply(layer)
    layer.weight = torch.tensor([[3.0, 4, 0], [0, 0, 2]])
    assert layer.parametrizations.weight[0].magnitude.tolist() == [[5], [2]]


@pytest.mark.parametrize("kind", KINDS)
def test_parts_made_later_for_a_meta_model_equal_those_of_a_real_one(kind):
    real, weights = tied(), tied().state_dict()
    with torch.device("meta"):
        empty = Tied()
        KINDS[kind](EVERYTHING).apply(empty)
    KINDS[kind](EVERYTHING).apply(real, seed=5)
    assert all(tensor.is_meta for tensor in empty.state_dict().values())
    for name, derived in reversed(derived_weights(empty).items()):
        made = derived.make(weights[name], 5)
        assert_close(made, {part: real.state_dict()[path] for part, path in derived.parts.items()}, rtol=0, atol=0)
        assert torch.equal(derived.compute(made), real.get_submodule(name.removesuffix(".weight")).weight)


def test_random_parts_differ_between_layers_and_seeds():
    model = tied()
    LoRA().apply(model)
    first, second = (derived_weights(model)[name].make for name in in_blocks("up.weight"))
    weight = torch.ones(11, 8)
    assert not torch.equal(first(weight, 0)["a"], second(weight, 0)["a"])
    assert not torch.equal(first(weight, 0)["a"], first(weight, 1)["a"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_derived_block_exports_and_its_repeats_compile_once(kind):
    model, x, graphs = tied(), torch.randn(2, 6, 8), []
    KINDS[kind]().apply(model)
    disturb(model)
    assert_close(torch.export.export(model.blocks[0], (x,), strict=False).module()(x), model.blocks[0](x))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for block in model.blocks:
        assert_close(torch.compile(block, backend=backend, fullgraph=True)(x), block(x))
    assert len(graphs) == 1
