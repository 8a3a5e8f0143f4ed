"""What the engine gives besides the loss: token accuracy, a model's own scalars, its outputs and its text."""

import copy
import logging
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import colo
from colo.engine import StepResult, programs
from colo.tasks import CausalLM, MaskedLM, Seq2Seq
from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.parity import assert_matches, close, start
from tests.reference import VOCABULARY, Block, make_batch, make_model, next_token_loss, sgd, train_plainly


class Reporting(nn.Module):
    """A causal model that returns scalars of every kind beside its loss and logits."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 12), nn.Linear(12, VOCABULARY)
        self.probe = nn.Linear(12, 1)  # which only a scalar uses, so it must not train
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, input_ids, labels):
        is_target = labels[:, 1:] != -100

        def mean(values):
            return (values[:, :-1] * is_target).sum() / is_target.sum()

        x = self.embed(input_ids)
        x = (x + x.cumsum(1) / 4) * self.scale
        probed, penalty = mean(self.probe(x)[..., 0]), mean(x.square().mean(-1))
        logits = self.head(self.blocks(x))
        accuracy = (logits[:, :-1].detach().argmax(-1) == labels[:, 1:]).sum() / is_target.sum()
        scalars = {"penalty": penalty, "probed": probed, "accuracy": accuracy, "scale": self.scale, "constant": 0.25}
        return {"loss": next_token_loss(logits, labels) + 0.1 * penalty, "logits": logits, **scalars, "name": "text"}


SCALARS = ("penalty", "probed", "accuracy", "scale", "constant")


def _partly_right(model, batch, shift):
    """The batch with every other target changed to what the model predicts, and the number that it gets right."""
    batch = dict(batch)
    for _ in range(3):  # an encoder-decoder reads its labels too
        with torch.no_grad():
            predicted = model(**batch)["logits"].argmax(-1).roll(shift, 1)
        is_changed = (batch["labels"] != -100) & (torch.arange(predicted.shape[1]) % 2 == 1)
        batch["labels"] = torch.where(is_changed, predicted, batch["labels"])
    with torch.no_grad():
        predicted = model(**batch)["logits"].argmax(-1).roll(shift, 1)
    correct = (predicted == batch["labels"])[:, shift:].sum().item()
    assert 0 < correct < (batch["labels"][:, shift:] != -100).sum()
    return batch, correct


def _operators(engine):
    """Of each program that has been captured, the training's first: its operators by target."""
    return [{op.target: op for op in each.program.graph.operators} for each in engine._programs._captured]


def _prompts():
    """Of 5, 2, 4 and 1 tokens, padded on the left."""
    ids = torch.randint(3, VOCABULARY, (4, 5), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(5) >= torch.tensor([[0], [3], [1], [4]])).long()
    return ids * mask, mask


def _continued(model, prompt, count):
    for _ in range(count):
        ids = torch.tensor([prompt])
        prompt = [*prompt, model(ids, ids)["logits"][0, -1].argmax().item()]
    return prompt[-count:]


def _custom_model(settings):
    model = make_model(Reporting)
    plain = copy.deepcopy(model)
    batches = [_partly_right(plain, make_batch("stack", rows, seed=rows), shift=1)[0] for rows in (8, 7)]
    engine = assert_matches(model, batches, metrics=CausalLM.metrics, **settings)
    train_plainly(plain, batches)

    batch, correct = _partly_right(plain, make_batch("stack", 5, seed=3), shift=1)
    with torch.no_grad():
        expected = plain(**batch)
    scalars = {name: torch.as_tensor(expected[name]).item() for name in SCALARS}
    stepped, evaluated = engine.backward(batch), engine.evaluate(batch)
    close({name: value.item() for name, value in stepped.metrics.items()}, scalars, "a step's scalars")
    assert evaluated.metrics.pop("token_accuracy") == correct
    close({name: total / evaluated.targets for name, total in evaluated.metrics.items()}, scalars, "their sums")

    predicted = engine.predict(batch)
    assert predicted.pop("name") == expected.pop("name")
    close(predicted, expected, "outputs", rtol=1e-5, atol=2e-5, check_device=False)
    ids, mask = _prompts()
    new = engine.generate(ids, mask, max_new_tokens=4)[:, 5:]
    assert new.tolist() == [_continued(plain, row[row > 0].tolist(), 4) for row in ids]
    if engine.plan.program:
        training, evaluation = _operators(engine)[:2]
        assert "colo.linear_cross_entropy_argmax" in training.keys() & evaluation.keys()
    return engine.generate(ids, mask, max_new_tokens=4, temperature=1.0, seed=3).tolist(), new.tolist()


@pytest.fixture(scope="module")
def on_one_process():
    return _custom_model({"parallel": "ddp"})


@pytest.mark.parametrize(
    "settings",
    [
        {"mesh": "2", "parallel": "ddp", "micro_batches": 2},
        {"mesh": "2", "parallel": "zero", "recompute": True},
        exhaustive({"mesh": "2x2", "parallel": "tp"}),
        {"mesh": "2x2", "parallel": "zero", "pipeline": "1f1b", "micro_batches": 2},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_custom_models_scalars_accuracy_outputs_and_text_are_those_of_one_process(settings, on_one_process):
    sampled, greedy = on_one_process
    assert [row[5:] for row in sampled] != greedy
    for result in run_on_ranks(colo.Mesh.parse(settings["mesh"]).size, _custom_model, settings):
        assert result == on_one_process


def _hugging_face_model(name, settings):
    task, shift = {"t5": (Seq2Seq, 0), "bert": (MaskedLM, 0)}.get(name, (CausalLM, 1))
    model = make_model(name, **({"initializer_range": 0.5} if name in ("llama", "gpt2") else {}))
    plain = copy.deepcopy(model).eval()
    batch, correct = _partly_right(plain, make_batch(name, 5), shift)
    engine = start(model, batch, metrics=task.metrics, mesh="2", **settings)
    before = engine.backward(batch)
    random_state = torch.get_rng_state()

    assert engine.evaluate(batch).metrics == {"token_accuracy": correct}
    if engine.plan.program:
        training, evaluation = _operators(engine)[:2]
        assert "colo.linear_cross_entropy" in training and "colo.linear_cross_entropy_argmax" in evaluation
    else:
        predicted, expected = engine.predict(batch), plain(**batch)
        assert type(predicted) is type(expected)
        close(dict(predicted), dict(expected), "outputs", rtol=1e-5, atol=2e-5, check_device=False)
    if name == "bert":
        with pytest.raises(colo.ColoError, match="does not write text"):
            engine.generate(batch["input_ids"], max_new_tokens=1)
        return

    ids, mask = _prompts()
    options = {"max_new_tokens": 14, "pad_token_id": 0}
    unstopped = plain.generate(ids, attention_mask=mask, **options)
    stops = [unstopped[0, -10].item(), 2]
    lengths = []
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: lengths.append(args[0].shape[1]))
    with mock.patch.object(programs, "trace", wraps=programs.trace) as trace:
        stopped = engine.generate(ids, mask, stop_token_ids=stops, **options)
        assert torch.equal(stopped, plain.generate(ids, attention_mask=mask, eos_token_id=stops, **options))
        assert torch.equal(engine.generate(ids, mask, **options), unstopped)
        assert trace.call_count <= 1
    if not engine.plan.program and name != "t5":
        assert sorted(lengths)[-3:] == [1, 5, 5]  # only the prompts go in whole, since there is a cache
    assert torch.equal(torch.get_rng_state(), random_state) and model.training
    assert torch.equal(engine.backward(batch).grad_norm, before.grad_norm)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"parallel": "zero"}),
        exhaustive("llama", {"parallel": "tp"}),
        exhaustive("gpt2", {"parallel": "ddp", "pipeline": "gpipe", "micro_batches": 2}),
        ("t5", {"parallel": "fsdp"}),
        ("bert", {"parallel": "ddp"}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else value,
)
def test_token_accuracy_and_greedy_text_are_those_of_the_plain_hugging_face_model(name, settings):
    run_on_ranks(2, _hugging_face_model, name, settings)


class Pairs(nn.Linear):
    """Its outputs have rows in another dim than the first, or in two, and some batches give one scalar more."""

    def forward(self, x, compare=False):
        y = super().forward(x)
        output = {"loss": y.square().mean(), "transposed": y.T, "cache": object()}
        if compare:
            output["similarity"] = y @ y.T
        for name, threshold in (("large", 50), ("late", 500)):
            if x.max() > threshold:
                output[name] = y.new_tensor(4.0)
        return output


def _awkward_outputs():
    plain = make_model(lambda: Pairs(3, 2))
    engine = start(copy.deepcopy(plain), {"x": torch.zeros(4, 3)}, parallel="zero")
    for rows, compare in ((4, False), (4, True), (1, False)):
        batch = {"x": torch.arange(3.0 * rows).reshape(rows, 3), "compare": compare}
        predicted, expected = engine.predict(batch), plain(**batch)
        assert predicted.pop("cache") is None and expected.pop("cache")
        close(predicted, expected, "outputs")

    x = torch.tensor([[1.0] * 3, [100.0] * 3])  # only the second rank's row is large
    assert engine.backward({"x": x}).metrics == {"large": 2.0}
    assert engine.evaluate({"x": 10 * x}).metrics == {"large": 4.0, "late": 4.0}
    with mock.patch.object(logging.Logger, "warning") as warning:
        assert engine.backward({"x": 10 * x}).metrics == {"large": 2.0}
    return [call.args[1] for call in warning.call_args_list]


def test_outputs_join_along_their_own_rows_and_ranks_may_return_different_scalars():
    assert run_on_ranks(2, _awkward_outputs) == [[], ["late"]]


def test_a_step_result_is_still_three_items_and_keeps_its_metrics():
    result = StepResult(1, 2, 3, {"aux": 4})
    assert tuple(result) == (1, 2, 3) and StepResult(1, 2, 3).metrics == {}
    assert pickle.loads(pickle.dumps(result)).metrics == result._replace(loss=0).metrics == {"aux": 4}


def test_samples_follow_the_models_distribution_and_its_generation_config_is_obeyed():
    model = make_model("gpt2", initializer_range=0.5)
    model.generation_config.update(repetition_penalty=1.5, no_repeat_ngram_size=2, forced_eos_token_id=7)
    plain = copy.deepcopy(model).eval()
    engine = start(model, make_batch("gpt2"), parallel="ddp")
    ids, mask = _prompts()
    expected = plain.generate(ids, attention_mask=mask, max_new_tokens=12)
    assert torch.equal(engine.generate(ids, mask, max_new_tokens=12), expected)
    # The same prompts, padded on the right.
    order = (1 - mask).argsort(dim=1, stable=True)
    on_the_right = engine.generate(ids.gather(1, order), mask.gather(1, order), max_new_tokens=12)
    assert torch.equal(on_the_right[:, 5:], expected[:, 5:])

    model.generation_config.update(repetition_penalty=None, forced_eos_token_id=None)
    drawn = engine.generate(torch.full((2000, 1), 9), max_new_tokens=1, temperature=2.0, top_k=3)[:, 1]
    best = plain(torch.tensor([[9]])).logits[0, -1].topk(3)
    shares = (drawn[:, None] == best.indices).float().mean(0)
    assert torch.isin(drawn, best.indices).all()
    close(shares, (best.values / 2).softmax(0), "shares", rtol=0, atol=0.04)  # over three standard deviations


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("gpt2", {"input_ids": torch.tensor([1, 2])}, r"\[rows, length\]"),
        ("gpt2", {"input_ids": torch.tensor([[70]])}, "knows only 65 ids"),
        ("gpt2", {"attention_mask": torch.zeros(1, 2)}, "prompt is empty"),
        ("gpt2", {"max_new_tokens": 2000}, "2001 positions, but the model has 1024"),
        ("gpt2", {"temperature": -1}, "temperature=-1"),
        ("stack", {}, "gave no logits"),
    ],
)
def test_what_cannot_be_generated_is_refused_with_its_cause(name, arguments, cause):
    engine = colo.prepare(make_model(name), sgd, device="cpu")
    with pytest.raises(colo.ColoError, match=cause):
        engine.generate(**{"input_ids": torch.tensor([[1, 2]]), "max_new_tokens": 3, **arguments})
