"""DPO against TRL's trainer, and distillation against a plain loop."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

from colo import ColoError
from colo.checkpoint.shards import ShardReader
from colo.data import Data
from colo.job import get_ready
from colo.kernels import loss_head, paired_heads
from colo.models import Custom, HuggingFace, Tiny
from colo.pipeline import OneFOneB
from colo.reparam import LoRA
from colo.tasks import DPO, Distill
from tests import grids
from tests.data.helpers import epoch, load, save_tokenizer, write_jsonl
from tests.grids import exhaustive
from tests.job.jobs import exported, metrics, run
from tests.objectives.runs import ROWS, assert_steps_match, job_for, two_steps
from tests.parity import close

TEMPLATE = (
    "{% for m in messages %}{{ m.role + ':\\n' + m.content + eos_token + '' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog")
CLASSES = 301


def save_model(folder, kind=hf.LlamaConfig, width=32, seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = kind(**sizes, num_key_value_heads=2, initializer_range=0.1, **{"vocab_size": CLASSES, **options})
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(folder, chat_template=TEMPLATE)
    return str(folder)


def make_pairs(chat):
    pairs = []
    for row in range(2 * ROWS):
        prompt, chosen, rejected = (" ".join(WORDS[row % 4 + at : 5 + row % 3 + at]) for at in range(3))
        pair = {"prompt": prompt, "chosen": f" {chosen}.", "rejected": f" {rejected} {rejected}"}
        if chat:
            roles = ("user", "assistant", "assistant")
            pair = {key: [{"role": role, "content": pair[key].strip()}] for key, role in zip(pair, roles, strict=True)}
        pairs.append(pair)
    return pairs


def data_of(folder, records, **settings):
    return Data(path=str(write_jsonl(folder / "rows.jsonl", records)), val_fraction=0, shuffle=False, **settings)


def trl_trainer(folder, name, pairs, lora):
    import datasets
    import peft
    import trl

    arguments = trl.DPOConfig(
        folder / "trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    adapter = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "down_proj"]) if lora else None
    load_model = functools.partial(hf.AutoModelForCausalLM.from_pretrained, name)
    return trl.DPOTrainer(
        load_model(),
        None if lora else load_model(),
        arguments,
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=hf.AutoTokenizer.from_pretrained(name),
        peft_config=adapter,
    )


@pytest.mark.parametrize(
    ("layout", "lora"),
    [
        *grids.pairs(["ddp", "zero", "tp", "pipeline"], [False, True]),
        *(exhaustive(layout, lora) for layout in ("fsdp", "auto") for lora in (False, True)),
    ],
)
def test_dpo_matches_trl_from_the_rows_to_the_gradients(tmp_path, layout, lora):
    chat = (layout in ("zero", "tp")) != lora
    name = save_model(tmp_path / "model", tie_word_embeddings=chat, attention_dropout=0.1)
    pairs = make_pairs(chat)
    reparam = LoRA(["q_proj", "down_proj"], rank=4) if lora else None
    job = job_for(tmp_path, HuggingFace(name), DPO(0.3), data_of(tmp_path, pairs), layout, reparam=reparam)
    if layout == "pipeline":
        job = dataclasses.replace(job, setup=dataclasses.replace(job.setup, pipeline=OneFOneB(cuts=["model.layers.1"])))
    ready, start, steps = two_steps(job)
    assert any(entry.in_frozen_model for entry in ready.plan.entries.values()) != lora
    assert not ready.plan.fallbacks and not ready.plan.note
    if layout == "pipeline":
        for weight in ready.plan.entries:
            if "layers" in weight:  # each stage has its part of both models, and no copy of the other's
                assert ready.plan.holders(weight) == (int("layers.1" in weight),)

    trainer = trl_trainer(tmp_path, name, pairs, lora)
    parameters = {}
    for path, parameter in trainer.model.eval().named_parameters():
        if parameter.requires_grad:
            path = path.removeprefix("base_model.model.").replace("lora_A.default.weight", "weight.a")
            parameters[path.replace("lora_B.default.weight", "weight.b")] = parameter
    for path, parameter in parameters.items():
        parameter.data.copy_(start[path])

    def loss_at(step):
        rows = [trainer.train_dataset[step * ROWS + row] for row in range(ROWS)]
        return trainer.compute_loss(trainer.model, trainer.data_collator(rows))

    assert_steps_match(steps, parameters, loss_at)
    logged = trainer._metrics["eval"]
    close(steps[1][2]["margin"], logged["rewards/margins"][-1], "margin")
    close(steps[1][2]["accuracy"], logged["rewards/accuracies"][-1], "accuracy")


def plain_distillation(student, teacher, batch, temperature):
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch.get("attention_mask")}
    is_target = batch["labels"][:, 1:] != -100
    ours, theirs = (model(**inputs).logits[:, :-1][is_target] / temperature for model in (student, teacher))
    return F.kl_div(ours.log_softmax(1), theirs.detach().softmax(1), reduction="batchmean") * temperature**2


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        *((layout, "llama") for layout in ("ddp", "zero", "tp")),
        ("zero", "scaled"),
        exhaustive("pipeline", "llama"),
        exhaustive("tp", "scaled"),
        exhaustive("tp", "biased"),
        exhaustive("fsdp", "llama"),
        exhaustive("auto", "llama"),
    ],
)
def test_distillation_matches_a_plain_loop(tmp_path, layout, kind):
    options = {
        "llama": {},
        "scaled": {"kind": hf.GraniteConfig, "logits_scaling": 0.5},
        "biased": {"kind": hf.PhiConfig},
    }
    student = save_model(tmp_path / "student", **options[kind])
    teacher = save_model(tmp_path / "teacher", width=64, seed=1, attention_dropout=0.5)
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in make_pairs(chat=False)]
    job = job_for(tmp_path, HuggingFace(student), Distill(teacher, 2.0), data_of(tmp_path, rows), layout)
    ready, _, steps = two_steps(job)

    models = [hf.AutoModelForCausalLM.from_pretrained(name) for name in (student, teacher)]
    assert_steps_match(
        steps,
        dict(models[0].named_parameters()),
        lambda step: plain_distillation(*models, ready.corpus.train_batch(step * ROWS, ROWS), 2.0),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_heads_give_the_gradients_of_whole_logits_over_several_chunks(monkeypatch, dtype):
    monkeypatch.setattr(paired_heads, "chunk_rows", lambda *_, **__: 4)
    torch.manual_seed(0)
    operands = [torch.randn(shape).requires_grad_() for shape in ((3, 5, 8), (11, 8), (11,))]
    teacher = torch.randn(3, 5, 6), torch.randn(11, 6), None
    labels = torch.randint(11, (3, 5)).masked_fill(torch.rand(3, 5) < 0.3, -100)
    factors, counted = 1e-4 * torch.randn(3, 5), labels != -100

    with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
        fused = [
            (paired_heads.target_log_probs(*operands, labels) * factors).sum(),
            paired_heads.summed_divergence(*operands, *teacher, counted, 3.0) * 1e-4,
        ]
    logits = F.linear(*operands)
    targets = (F.linear(*teacher) / 3).softmax(-1)[counted]
    plain = [
        -(F.cross_entropy(logits.transpose(1, 2), labels, reduction="none") * factors).sum(),
        F.kl_div((logits / 3).log_softmax(-1)[counted], targets, reduction="sum") * 1e-4,
    ]
    within = {torch.float32: 1e-5, torch.bfloat16: 0.03, torch.float16: 0.004}[dtype]
    for ours, theirs in zip(fused, plain, strict=True):
        gradients = [torch.autograd.grad(each, operands, retain_graph=each is theirs) for each in (ours, theirs)]
        for found, expected in zip(*gradients, strict=True):
            assert (found - expected).norm() <= within * expected.norm()


class _LargestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (CLASSES,) and result.shape != (32, CLASSES):
            self.rows = max(self.rows, result.numel() // CLASSES)
        return result


@pytest.mark.parametrize("parallel", ["ddp", "auto"])
@pytest.mark.parametrize("task", ["dpo", "distill"])
def test_the_logits_are_never_whole(tmp_path, monkeypatch, task, parallel):
    monkeypatch.setattr(loss_head, "_CHUNK_ROWS_ALWAYS_ALLOWED", 4)
    monkeypatch.setattr(loss_head, "_CHUNK_LOGITS_ON_CPU", 1)
    name = save_model(tmp_path / "model")
    rows = [pair | {"completion": pair["chosen"]} for pair in make_pairs(chat=False)]
    task = DPO() if task == "dpo" else Distill(name)
    ready = get_ready(job_for(tmp_path, HuggingFace(name), task, data_of(tmp_path, rows), None, parallel=parallel))
    engine = ready.start_engine(ready.build_model())
    with _LargestLogits() as largest:
        engine.step(ready.corpus.train_batch(0, ROWS))
    assert 0 < largest.rows <= 4


class OwnModel(torch.nn.Module):
    """Has no head that colo could know of, needs labels, and drops its last position."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = torch.nn.Embedding(258, 8), torch.nn.Linear(8, 258)

    def forward(self, input_ids, labels):
        return {"logits": self.out(self.embed(input_ids).cumsum(1).tanh())[:, :-1]}


@pytest.mark.parametrize(
    "model", [exhaustive(Tiny(layers=2, hidden_size=16, heads=2)), Custom(OwnModel)], ids=["tiny", "own"]
)
def test_the_reference_is_in_no_checkpoint_or_export_and_is_the_start_again_after_a_resume(tmp_path, model):
    data = dataclasses.replace(data_of(tmp_path, make_pairs(chat=True)), val_fraction=0.25)

    def train(folder, steps, layout):
        job = job_for(tmp_path / folder, model, DPO(), data, layout, {"steps": steps, "prompts": ["the"]})
        return run(job), job.run_dir

    _, unbroken = train("unbroken", 4, None)
    train("resumed", 2, None)
    summary, resumed = train("resumed", 4, "pipeline")
    close(exported(resumed), exported(unbroken), "export")
    close(metrics(resumed, "margin"), metrics(unbroken, "margin"), "margins")
    assert metrics(resumed, "margin")[0] == 0 < summary["val_margin"] and "perplexity" not in metrics(resumed)[0]
    saved = ShardReader(resumed / "checkpoints" / "step-000004").tensors
    assert not [name for name in (*saved, *exported(resumed)) if "frozen" in name]


def test_in_bf16_the_reference_has_half_the_bytes_and_still_equals_the_model(tmp_path):
    name = save_model(tmp_path / "model")
    job = job_for(tmp_path, HuggingFace(name), DPO(), data_of(tmp_path, make_pairs(False)), None, precision="bf16")
    ready = get_ready(job)
    engine = ready.start_engine(ready.build_model())
    assert type(engine.internals.sharded.weights["frozen.model.lm_head.weight"].store).__name__ == "RoundedStore"
    assert engine.backward(ready.corpus.train_batch(0, ROWS)).metrics["margin"] == 0


def test_the_usual_forms_of_a_pair_read_alike(tmp_path):
    question = {"role": "user", "content": "Two and two?"}
    good, bad = ({"role": "assistant", "content": text} for text in ("Four.", "Five."))
    chats = [
        {"prompt": [question], "chosen": [good], "rejected": [bad]},
        {"chosen": [question, good], "rejected": [question, bad]},
        {"prompt": "Two and two?", "chosen": [question, good], "rejected": [question, bad]},
        {"question": "Two and two?", "Chosen": good, "Rejected": bad},
        {"prompt": [question], "chosen": "Four.", "rejected": "Five."},
    ]
    texts = [
        {"prompt": "It is", "chosen": " four", "rejected": " five"},
        {"chosen": "It is four", "rejected": "It is five"},
    ]
    for forms in (chats, texts):
        batches = [epoch(load(write_jsonl(tmp_path / "rows.jsonl", [form]), DPO())) for form in forms]
        assert all(repr(batch) == repr(batches[0]) for batch in batches)
    with pytest.raises(ColoError, match="line 1: this row has no 'prompt'"):
        load(write_jsonl(tmp_path / "rows.jsonl", [{"chosen": "Four", "rejected": "Six"}]), DPO())


def test_a_teacher_that_cannot_be_compared_is_refused(tmp_path):
    student = save_model(tmp_path / "student")
    larger = save_model(tmp_path / "larger", vocab_size=320)
    other = save_model(tmp_path / "other")
    save_tokenizer(tmp_path / "other", vocab_size=270)
    data = data_of(tmp_path, [{"prompt": "the", "completion": " fox"}])
    for teacher, cause in ((larger, "301 tokens and task.teacher 320"), (other, "another tokenizer")):
        with pytest.raises(ColoError, match=cause):
            get_ready(job_for(tmp_path, HuggingFace(student), Distill(teacher), data, None))
