"""A new run that starts from an earlier one's folder or checkpoint. That run's export is the oracle."""

import dataclasses
import json
import pickle
import shutil
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from colo.checkpoint import folder
from colo.checkpoint.shards import pieces_of, write_metadata, write_pieces
from colo.data import Data
from colo.errors import ColoError
from colo.job.starting_point import reading_checkpoints
from colo.models import Custom, HuggingFace, Tiny
from colo.optim import SGD
from colo.parallel import Zero
from colo.reparam import LoRA, SpectralNorm, WeightNorm
from colo.tasks import CausalLM
from colo.tensor import LocalShard, Mesh, ShardingSpec
from tests.job.jobs import Net, assert_matches, exported, make_data, make_job, make_rows, run
from tests.models.helpers import assert_starts_as, family, scrambled

TINY = Tiny(hidden_size=16, layers=1, heads=2)
CHECKPOINT = "checkpoints/step-000002"


def section(component):
    """What the command line would have stored of it."""
    if component is None:
        return None
    values = {key: value for key, value in vars(component).items() if not key.startswith("_")}
    return {"_target_": f"{type(component).__module__}.{type(component).__name__}", **values}


def train(run_dir, model, data, reparam=None, **settings):
    config = {"model": section(model), "task": section(CausalLM()), "reparam": section(reparam), "seed": 0}
    config["data"] = {"tokenizer": data.tokenizer, "chat_template": data.chat_template}
    job = make_job(run_dir, data, **{"steps": 2, "reparam": reparam, "config": config, **settings})
    return run(dataclasses.replace(job, model=model))


def build(name, **settings):
    source = reading_checkpoints(HuggingFace(str(name), **settings))
    source.build(CausalLM(), None, 5)
    return pickle.loads(pickle.dumps(source)).build(CausalLM(), None, 5)


def test_a_tiny_runs_folder_and_checkpoint_go_on_from_its_loss_with_its_tokenizer(tmp_path):
    (tmp_path / "text.txt").write_text("a café, and then some more text. " * 20)
    data = Data(path=str(tmp_path / "text.txt"), seq_len=16, chat_template="{{ messages[0].content }}!")
    first = train(tmp_path / "a", TINY, data)
    shutil.copytree(tmp_path / "a", tmp_path / "unfinished", ignore=shutil.ignore_patterns("export"))
    with pytest.raises(ColoError, match=f"no export yet.*{CHECKPOINT}"):
        build(tmp_path / "unfinished")

    for number, name in enumerate(["a", f"a/{CHECKPOINT}", f"unfinished/{CHECKPOINT}"]):
        new = tmp_path / f"new{number}"
        summary = train(new, HuggingFace(str(tmp_path / name)), dataclasses.replace(data, chat_template=None), steps=0)
        assert summary["val_loss"] == first["val_loss"], name
        torch.testing.assert_close(exported(new), exported(tmp_path / "a"), rtol=0, atol=0)
        assert (new / "export" / "chat_template.jinja").read_text() == data.chat_template


@pytest.mark.parametrize("reparam", [LoRA(rank=2, alpha=3), WeightNorm(), SpectralNorm()], ids=repr)
def test_a_checkpoints_reparameterized_weights_are_folded(tmp_path, reparam):
    scrambled(family("gpt2", n_layer=1)[1]).save_pretrained(tmp_path / "base")
    train(tmp_path / "a", HuggingFace(str(tmp_path / "base")), make_data(tmp_path), reparam)
    weights = build(tmp_path / "a" / CHECKPOINT).weights
    expected = exported(tmp_path / "a")
    name = "transformer.h.0.attn.c_proj.weight"  # square, and stored as [inputs, outputs]
    assert (expected[name] - load_file(tmp_path / "base" / "model.safetensors")[name]).abs().max() > 1e-4
    torch.testing.assert_close({name: weights(name) for name in expected}, expected, rtol=0, atol=1e-7)


def test_two_ranks_train_from_a_checkpoint_as_plain_pytorch_does_from_its_export(tmp_path):
    scrambled(family("mixtral", num_hidden_layers=1, num_local_experts=2)[1]).save_pretrained(tmp_path / "base")
    data = make_data(tmp_path)
    train(tmp_path / "a", HuggingFace(str(tmp_path / "base")), data, mesh=2, parallel=Zero())
    job = make_job(tmp_path / "b", data, steps=1, mesh=2, parallel=Zero(), clip_norm=None)
    source = reading_checkpoints(HuggingFace(str(tmp_path / "a" / CHECKPOINT)))
    run(dataclasses.replace(job, model=source, optim=SGD(lr=0.1)))

    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path / "a" / "export")
    pad = partial(torch.nn.utils.rnn.pad_sequence, [torch.tensor(row) for row in make_rows(120)[:4]], batch_first=True)
    model(pad(padding_value=0), labels=pad(padding_value=-100)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_matches(load(tmp_path / "b" / "export").state_dict(), model.state_dict())
    assert exported(tmp_path / "b").keys() == load_file(tmp_path / "base" / "model.safetensors").keys()


def rewrite(source, path, tensors, **manifest):
    """A checkpoint of the same run as `source` that holds these tensors."""
    spec = ShardingSpec.split(Mesh.parse(1))
    shards = {name: LocalShard.of(tensor, spec, tuple(tensor.shape)) for name, tensor in tensors.items()}
    written = write_pieces(list(pieces_of(shards)), folder.partial_path(path), 0)
    write_metadata(folder.partial_path(path), [written])
    content = {key: folder.Checkpoint.open(source).manifest[key] for key in ("step", "identity")}
    folder.commit(path, content | manifest, written.files)
    return path


@pytest.mark.parametrize("start", ["files", "the seed"])
def test_the_average_is_preferred_and_weights_that_were_left_out_come_from_the_runs_own_start(tmp_path, start):
    scrambled(family("llama")[1]).save_pretrained(tmp_path / "base")
    model, data = HuggingFace(str(tmp_path / "base")) if start == "files" else TINY, make_data(tmp_path)
    train(tmp_path / "a", model, data)
    train(tmp_path / "untrained", model, data, steps=0)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "untrained" / "export")
    norm = expected.model.norm.weight.detach().mul_(3)
    left_out = [name for name, _ in expected.named_parameters() if name != "model.norm.weight"]
    tensors = {"average/model.norm.weight": norm, "model.norm.weight": norm + 1}
    path = rewrite(tmp_path / "a" / CHECKPOINT, tmp_path / "a/checkpoints/best", tensors, left_out=left_out)
    assert_starts_as(build(path), expected)

    if start == "files":
        scrambled(expected).save_pretrained(tmp_path / "base")
        with pytest.raises(ColoError, match="whose files have changed"):
            build(path)


class Extended(Net):
    def __init__(self):
        super().__init__()
        self.extra = torch.nn.Parameter(torch.ones(2))


@pytest.mark.parametrize("name", ["", "export", CHECKPOINT])
def test_a_custom_model_starts_from_an_earlier_run(tmp_path, name):
    train(tmp_path / "a", Custom(Net), make_data(tmp_path))

    def start(factory):
        return reading_checkpoints(Custom(factory, str(tmp_path / "a" / name))).build(CausalLM(), None, 5)

    built = start(Extended)
    expected = {**exported(tmp_path / "a"), "extra": torch.ones(2)}
    torch.testing.assert_close(built.module.state_dict(), expected, rtol=0, atol=0)
    assert built.notices() == [
        f"Not in model.start_from={tmp_path / 'a' / name}, so left as the constructor made them: extra."
    ]
    with pytest.raises(ColoError, match=r"gain is \[12\] in model.start_from=.*\[8\] in Net"):
        start(partial(Net, width=8))
    with pytest.raises(ColoError, match="No name is in both"):
        start(partial(torch.nn.Linear, 2, 2))
    with pytest.raises(ColoError, match=r"model\.start_from="):
        build(tmp_path / "a" / name)


def test_a_damaged_checkpoint_and_an_unknown_reparameterization_are_refused(tmp_path):
    train(tmp_path / "a", TINY, make_data(tmp_path))
    path = tmp_path / "a" / CHECKPOINT
    identity = json.loads((path / folder.MANIFEST).read_text())["identity"]
    identity["config"]["reparam"] = {"_target_": "mine.LoRA"}
    with pytest.raises(ColoError, match=r"mine\.LoRA.*train\.steps=0"):
        build(rewrite(path, path.with_name("other"), {"x": torch.ones(1)}, identity=identity))

    shard = next(path.glob("*.distcp"))
    content = bytearray(shard.read_bytes())
    content[1000] ^= 1
    shard.write_bytes(content)
    with pytest.raises(ColoError, match=f"{shard.name} does not match its checksum"):
        build(path)


def test_lora_from_a_checkpoint_exports_no_adapter_for_a_base_that_peft_could_not_load(tmp_path, caplog):
    data = make_data(tmp_path)
    train(tmp_path / "a", TINY, data)
    train(tmp_path / "b", HuggingFace(str(tmp_path / "a" / CHECKPOINT)), data, LoRA(rank=1))
    assert not (tmp_path / "b/export/adapter").exists() and "no adapter" in caplog.text
    train(tmp_path / "c", HuggingFace(str(tmp_path / "a")), data, LoRA(rank=1))
    torch.testing.assert_close(exported(tmp_path / "b"), exported(tmp_path / "c"), rtol=0, atol=0)
    # And that run's adapter, on its base, is that run's export.
    weights = build(tmp_path / "c/export/adapter").weights
    expected = exported(tmp_path / "c")
    torch.testing.assert_close({name: weights(name) for name in expected}, expected, rtol=0, atol=1e-7)
