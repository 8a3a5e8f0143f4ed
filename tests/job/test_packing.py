"""Training on packed rows against plain PyTorch on each row alone, and the test for leaks."""

import contextlib
import dataclasses
import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

from colo.data import Data
from colo.errors import ColoError
from colo.job import get_ready
from colo.models import Custom, HuggingFace, Tiny
from colo.optim import SGD, Constant
from colo.reparam import LoRA
from tests.gpu.stand_in import run_on_gpus
from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.job import jobs
from tests.job.jobs import assert_matches, make_job, metrics, run
from tests.parallel.test_compile import counted
from tests.parity import CLUSTER

VOCAB, LENGTH, SEQUENCES = 61, 24, 3
SIZES = {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**SIZES, "intermediate_size": 32, "num_key_value_heads": 2}
CONFIGS = {
    "a sliding window": partial(hf.MistralConfig, **LLAMA, sliding_window=5, initializer_range=0.2),
    "learned positions": partial(hf.GPT2Config, **SIZES, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0),
    "a soft cap": partial(hf.Gemma2Config, **LLAMA, head_dim=4, sliding_window=5),
    "ALiBi": partial(hf.BloomConfig, **SIZES),
    "a state space": partial(hf.MambaConfig, **SIZES, state_size=4),
    "a convolution": partial(hf.Lfm2Config, **LLAMA, layer_types=["conv", "full_attention"]),
}


def _rows(count, seed):
    """Row i, from 1, starts with the token i. Its first third is a prompt."""
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for number in range(1, count + 1):
        ids = [number, *torch.randint(1, VOCAB, (2 + number * 5 % 17,), generator=generator).tolist()]
        rows.append({"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]})
    return rows


ROWS, VAL_ROWS = _rows(30, seed=0), _rows(5, seed=1)


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.qkv, self.out = kind, nn.Linear(16, 48), nn.Linear(16, 16)
        if kind == "a silent convolution":
            self.mix = nn.Conv1d(16, 16, 2, bias=False)
            nn.init.zeros_(self.mix.weight)

    def forward(self, x, mask):
        operands = [part.unflatten(-1, (2, 8)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1)]
        attend = partial(F.scaled_dot_product_attention, attn_mask=mask, is_causal=mask is None)
        seen = checkpoint(attend, *operands, use_reentrant=True) if self.kind == "checkpoints" else attend(*operands)
        if self.kind == "a silent convolution":
            x = x + self.mix(F.pad(x.mT, (1, 0))).mT
        return x + self.out(seen.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.embed, self.places = kind, nn.Embedding(VOCAB, 16), nn.Embedding(LENGTH, 16)
        self.layers = nn.ModuleList(Layer(kind) for _ in range(2))
        self.head = nn.Linear(16, VOCAB)

    def forward(self, input_ids, labels, position_ids):
        mask = None
        if self.kind == "its own mask":
            places = torch.arange(input_ids.shape[1])
            distance = places[:, None] - places
            mask = (distance >= 0) & (distance <= position_ids[:, None, :, None])
        if self.kind == "its own positions":
            position_ids = torch.arange(input_ids.shape[1])
        x = self.embed(input_ids) + self.places(position_ids)
        for layer in self.layers:
            x = layer(x, mask)
        return {"loss": F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


def plain_model(kind):
    torch.manual_seed(0)
    if kind in CONFIGS:
        return hf.AutoModelForCausalLM.from_config(CONFIGS[kind](bos_token_id=0, eos_token_id=0))
    return Decoder(kind)


def packed_job(folder, kind, **settings):
    paths = {}
    for key, rows in (("path", ROWS), ("val_path", VAL_ROWS)):
        paths[key] = str(folder / f"{key}.jsonl")
        (folder / f"{key}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = Tiny(hidden_size=16, layers=2) if kind == "tiny" else Custom(partial(Decoder, kind))
    if kind in CONFIGS:
        plain_model(kind).save_pretrained(folder / "model")
        model = HuggingFace(str(folder / "model"))
    settings = {"batch_size": SEQUENCES, "cluster": CLUSTER, "optim": SGD(lr=0.1), "model": model, **settings}
    return make_job(folder / "run", Data(**paths, seq_len=LENGTH, pack=True), **settings)


def plain_loss(model, rows):
    """The mean over all targets, with each row in a forward pass of its own."""
    total = targets = 0
    for row in rows:
        batch = {name: torch.tensor([values]) for name, values in row.items()}
        if isinstance(model, Decoder):
            batch["position_ids"] = torch.arange(len(row["labels"]))[None]
        count = (batch["labels"][:, 1:] != -100).sum()
        total, targets = total + model(**batch)["loss"] * count, targets + count
    return total / targets


def rows_of(batch):
    return [ROWS[number - 1] for number in batch["input_ids"][batch["position_ids"] == 0].tolist() if number]


def _matches(ready, kind):
    """Two steps' losses and gradients. On a GPU the second is steady, and must not wait."""
    plain = plain_model(kind)
    with counted() if ready.job.setup.compile else contextlib.nullcontext() as compiler:
        engine = ready.start_engine(ready.build_model())
        for step in range(2):
            batch = ready.corpus.train_batch(step * SEQUENCES, SEQUENCES)
            assert len(rows_of(batch)) > SEQUENCES
            plain.zero_grad()
            loss = plain_loss(plain, rows_of(batch))
            loss.backward()
            result = engine.backward(batch)
            expected = {name: weight.grad for name, weight in plain.named_parameters()}
            assert_matches((result.loss.item(), dict(engine.full_gradients())), (loss.item(), expected))
            engine.update()
            plain.load_state_dict(engine.state_dict())
    assert compiler is None or compiler.calls


def _ids(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else value


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        exhaustive("a sliding window", {"parallel": "ddp"}),
        exhaustive("a sliding window", {"parallel": "zero", "recompute": True}),
        exhaustive("a sliding window", {"parallel": "tp"}),
        ("a sliding window", {"parallel": "cp"}),
        exhaustive("a sliding window", {"parallel": "tp", "compile": True}),
        ("a sliding window", {"pipeline": "1f1b", "micro_batches": 2}),
        ("learned positions", {"parallel": "fsdp"}),
        ("a soft cap", {"parallel": "ddp"}),
        exhaustive("causal", {"parallel": "zero", "recompute": True, "compile": True}),
        ("causal", {"parallel": "auto"}),
        ("its own mask", {"parallel": "ddp"}),
    ],
    ids=_ids,
)
def test_packed_gradients_are_those_of_the_rows_alone(tmp_path, kind, layout):
    ready = get_ready(packed_job(tmp_path, kind, mesh=2, **layout))
    run_on_ranks(2, _matches, ready, kind)
    if ready.plan.program:
        operators = ready.plan.program.graph.operators
        assert [op["lengths"] is not None for op in operators if op.target == "colo.attention"] == [True, True]
        assert not any(op.output.ndim == 4 and op.output.dtype is torch.bool for op in operators)


def _on_a_gpu(job, kind):
    _matches(get_ready(dataclasses.replace(job, setup=dataclasses.replace(job.setup, device="cuda"))), kind)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("a sliding window", {"parallel": "zero"}), ("causal", {"parallel": "ddp", "recompute": True})],
    ids=_ids,
)
def test_a_gpu_matches_too_and_does_not_wait(tmp_path, kind, layout):
    run_on_gpus(2, _on_a_gpu, packed_job(tmp_path, kind, mesh=2, **layout), kind)


def test_a_run_resumes_on_another_layout_with_the_unpacked_validation_loss_and_tokens(tmp_path):
    kind = "a sliding window"
    job = packed_job(tmp_path, kind, steps=3, lr_schedule=Constant(), eval_rows=4, clip_norm=None)
    run(job)
    longer = dataclasses.replace(job.train, steps=6)  # into the second epoch
    other = dataclasses.replace(job.setup, mesh=2, parallel="zero")
    summary = run(dataclasses.replace(job, train=longer, setup=other, resume=str(job.run_dir)))

    plain, corpus = plain_model(kind), get_ready(dataclasses.replace(job, mode="check"), with_plan=False).corpus
    assert_matches(summary["initial_val_loss"], plain_loss(plain, VAL_ROWS[:4]).item())
    optimizer, losses, tokens = torch.optim.SGD(plain.parameters(), lr=0.1), [], 0
    for step in range(6):
        rows = rows_of(corpus.train_batch(step * SEQUENCES, SEQUENCES))
        optimizer.zero_grad()
        loss = plain_loss(plain, rows)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        tokens += sum(len(row["input_ids"]) for row in rows)
    lines = [line for line in metrics(job.run_dir) if "loss" in line]
    assert_matches([line["loss"] for line in lines], losses)
    assert lines[-1]["tokens"] == tokens and lines[-1]["epoch"] > 1
    assert_matches(summary["val_loss"], plain_loss(plain, VAL_ROWS[:4]).item())
    exported = hf.AutoModelForCausalLM.from_pretrained(job.run_dir / "export")
    assert_matches(exported.state_dict(), plain.state_dict())


def test_lora_on_the_tiny_model_learns_what_it_learns_unpacked(tmp_path):
    job = packed_job(tmp_path, "tiny", reparam=LoRA(rank=2), steps=2, optim=SGD(lr=5.0))
    sequences = get_ready(job, with_plan=False).corpus.train_rows
    results = []
    for pack, batch_size in ((True, sequences), (False, len(ROWS))):  # a step is a whole epoch
        data, train = dataclasses.replace(job.data, pack=pack), dataclasses.replace(job.train, batch_size=batch_size)
        run(dataclasses.replace(job, data=data, train=train, run_dir=tmp_path / str(pack)))
        results.append(jobs.exported(tmp_path / str(pack)))
    assert_matches(*results)


def _refusal(ready):
    with pytest.raises(ColoError) as error:
        ready.start_engine(ready.build_model())
    return str(error.value)


@pytest.mark.parametrize(
    ("kind", "layout", "reason"),
    [
        ("ALiBi", {"parallel": "zero"}, "leak across packed rows"),
        ("a state space", {"parallel": "ddp"}, "leak across packed rows"),
        ("a convolution", {"parallel": "fsdp"}, "leak across packed rows"),
        ("a silent convolution", {"pipeline": "gpipe"}, "leak across packed rows"),
        ("its own positions", {"parallel": "zero"}, "do not count from position_ids"),
        ("checkpoints", {"parallel": "ddp"}, "use train.recompute=true"),
    ],
    ids=_ids,
)
def test_a_model_that_packing_would_change_is_refused_on_every_rank(tmp_path, kind, layout, reason):
    messages = run_on_ranks(2, _refusal, get_ready(packed_job(tmp_path, kind, mesh=2, **layout)))
    assert all(reason in message for message in messages), messages


def test_a_packed_mixture_of_sources_of_two_lengths_learns_what_its_rows_teach_alone(tmp_path):
    kind = "a sliding window"
    job = packed_job(tmp_path, kind, mesh=2, parallel="zero")
    short = tmp_path / "short.jsonl"
    short.write_text("".join(json.dumps(row) + "\n" for row in ROWS if len(row["labels"]) < 7))
    mix = [{"path": job.data.path, "weight": 2}, {"path": str(short), "seq_len": 13}]
    data = dataclasses.replace(job.data, path=None, mix=mix)
    run_on_ranks(2, _matches, get_ready(dataclasses.replace(job, data=data)), kind)
