import json
import weakref

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GPT2Config

from colo.checkpoint import shards
from colo.checkpoint.safetensors_files import write_safetensors, write_weights
from colo.data import Data
from colo.errors import ColoError
from colo.models import HuggingFace, Tiny
from colo.parallel import DiskOffload, Zero
from colo.precision import BF16
from colo.reparam import LoRA, WeightNorm
from colo.tensor import LocalShard, Mesh, ShardingSpec
from tests.job import jobs
from tests.job.jobs import make_data, make_job, run


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=jobs.VOCAB, n_positions=16, n_embd=16, n_layer=2, n_head=2, eos_token_id=0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def val_loss(model):
    return jobs.plain_loss(lambda ids, labels: model(input_ids=ids, labels=labels).loss, jobs.make_rows(5, 1)).item()


def test_the_safetensors_library_reads_a_streamed_file_of_any_dtypes_and_shapes(tmp_path):
    tensors = {
        "odd": torch.tensor([True, False, True]),
        "transposed é": torch.randn(3, 5).T,
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 4),
        "half": torch.randn(3).bfloat16(),
        "double": torch.randn(2, 2, dtype=torch.float64),
    }
    write_safetensors(tmp_path / "file", tensors.items(), [*tensors, "never comes"])
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)


class Counter:
    """Hands out tensors, and notes how many were ever alive together."""

    def __init__(self):
        self.storages, self.most_alive = [], 0

    def tensor(self):
        tensor = torch.ones(1000)
        self.storages.append(weakref.ref(tensor.untyped_storage()))
        self.most_alive = max(self.most_alive, sum(storage() is not None for storage in self.storages))
        return tensor


@pytest.mark.parametrize("shard_bytes", [9000, 10**9])
def test_the_export_holds_one_tensor_at_a_time(tmp_path, shard_bytes):
    counter = Counter()
    write_weights(tmp_path, ((name, counter.tensor()) for name in "abcdef"), "abcdef", shard_bytes)
    assert counter.most_alive == 1 and len(counter.storages) == 6


def test_a_checkpoint_holds_one_files_shards_at_a_time(tmp_path, monkeypatch):
    counter = Counter()

    shard = LocalShard((1000,), torch.float32, ShardingSpec.split(Mesh((1,))), counter.tensor, print)
    monkeypatch.setattr(shards, "_FILE_BYTES", 8000)
    files = shards.write_pieces(list(shards.pieces_of(dict.fromkeys("abcdef", shard))), tmp_path, 0).files
    assert counter.most_alive == 2 and len(files) == 3


@pytest.mark.parametrize("reparam", [None, WeightNorm()], ids=["plain", "weight_norm"])
def test_from_pretrained_loads_a_tied_export_that_has_the_runs_loss(tmp_path, gpt2, reparam):
    data = make_data(tmp_path, val_rows=5)
    summary = run(make_job(tmp_path, data, model=HuggingFace(gpt2), mesh=2, parallel=Zero(), reparam=reparam))
    model, info = AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(info.values()) and model.lm_head.weight is model.transformer.wte.weight
    jobs.assert_matches(val_loss(model), summary["val_loss"])
    assert abs(summary["val_loss"] - summary["initial_val_loss"]) > 1e-3


def test_lora_exports_folded_weights_and_an_adapter_that_give_the_same_loss(tmp_path, gpt2):
    from peft import PeftModel

    data = make_data(tmp_path, val_rows=5)
    summary = run(make_job(tmp_path, data, model=HuggingFace(gpt2), mesh=2, parallel=Zero(), reparam=LoRA()))
    folded = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert not any("lora" in name for name in folded.state_dict())
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(gpt2), tmp_path / "export" / "adapter")
    jobs.assert_matches([val_loss(folded), val_loss(adapted)], [summary["val_loss"]] * 2)
    assert abs(summary["val_loss"] - summary["initial_val_loss"]) > 1e-3
    assert gpt2 in json.loads((tmp_path / "export" / "adapter" / "adapter_config.json").read_text()).values()


def test_a_custom_models_export_is_fp32_and_loads_strictly(tmp_path):
    run(make_job(tmp_path, make_data(tmp_path), precision=BF16()))
    assert {tensor.dtype for tensor in jobs.exported(tmp_path).values()} == {torch.float32}
    assert jobs.Net().load_state_dict(jobs.exported(tmp_path), strict=False) == ([], [])


def test_a_failed_export_leaves_the_one_before_it(tmp_path, monkeypatch):
    def fill_the_disk(path, tensors, names):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    data = make_data(tmp_path)
    run(make_job(tmp_path, data, steps=1))
    before = jobs.exported(tmp_path)
    monkeypatch.setattr("colo.checkpoint.safetensors_files.write_safetensors", fill_the_disk)
    with pytest.raises(ColoError, match="export could not be written: No space left"):
        run(make_job(tmp_path, data, steps=2))
    torch.testing.assert_close(jobs.exported(tmp_path), before, rtol=0, atol=0)
    assert [path.name for path in tmp_path.glob("export*")] == ["export"]


@pytest.mark.parametrize("offload", [None, DiskOffload()], ids=["resident", "offloaded"])
def test_there_is_a_closing_sample_unless_the_weights_are_offloaded(tmp_path, offload):
    (tmp_path / "text.txt").write_text("to be or not to be, that is the question. " * 20)
    data = Data(path=str(tmp_path / "text.txt"), seq_len=16, val_fraction=0)
    summary = run(make_job(tmp_path, data, model=Tiny(), parallel=Zero(), offload=offload, steps=1, sample=True))
    assert bool(summary.get("sample")) == (offload is None)
