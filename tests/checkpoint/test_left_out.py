"""A checkpoint leaves out the frozen weights that the model's files still hold, and verifies them on resuming."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from colo.checkpoint.shards import ShardReader
from colo.errors import ColoError
from colo.models import HuggingFace
from colo.optim import SGD, Constant
from colo.reparam import LoRA
from tests.job import jobs
from tests.models.helpers import family
from tests.parity import CLUSTER


@pytest.fixture
def make_job(tmp_path):
    family("llama", num_hidden_layers=2)[1].save_pretrained(tmp_path / "base")
    settings = {"optim": SGD(lr=1.0, momentum=0.5), "lr_schedule": Constant(), "cluster": CLUSTER}
    return partial(jobs.make_job, data=jobs.make_data(tmp_path), model=HuggingFace(str(tmp_path / "base")), **settings)


def stored(run_dir, step):
    path = run_dir / "checkpoints" / f"step-{step:06d}"
    weights = {key for key in ShardReader(path).tensors if "/" not in key}
    return weights, json.loads((path / "checkpoint.json").read_text())["format_version"]


def test_an_adapter_saves_only_its_factors_and_resumes_on_other_layouts(tmp_path, make_job):
    job = partial(make_job, reparam=LoRA(rank=2))
    jobs.run(job(tmp_path / "unbroken", steps=3))
    for steps, layout in enumerate(({"mesh": 2, "parallel": "zero"}, {"mesh": 2, "pipeline": "gpipe"}, {}), 1):
        jobs.run(job(tmp_path / "broken", steps=steps, **layout))
        weights, version = stored(tmp_path / "broken", steps)
        assert {name.rpartition(".")[2] for name in weights} == {"a", "b"} and version == 2
    jobs.assert_matches(jobs.exported(tmp_path / "broken"), jobs.exported(tmp_path / "unbroken"))


def test_one_changed_element_of_the_base_is_found_whatever_the_precision(tmp_path, make_job):
    job = partial(make_job, tmp_path / "run", freeze="layers.0")
    jobs.run(job(steps=1, mesh=2, parallel="zero", precision="bf16"))
    assert not any("layers.0" in name for name in stored(tmp_path / "run", 1)[0])
    jobs.run(job(steps=2))

    weights = load_file(tmp_path / "base/model.safetensors")
    changed = weights["model.layers.0.mlp.up_proj.weight"]
    changed[20, 20] = torch.nextafter(changed[20, 20], torch.tensor(1.0))
    save_file(weights, tmp_path / "base/model.safetensors", {"format": "pt"})
    with pytest.raises(ColoError, match=r"base model has changed.*up_proj|holds another model"):
        jobs.run(job(steps=3))


def test_frozen_weights_that_no_file_holds_are_saved(tmp_path, make_job):
    jobs.run(
        make_job(
            tmp_path / "run", steps=1, freeze="layers.0", model=HuggingFace(str(tmp_path / "base"), pretrained=False)
        )
    )
    weights, version = stored(tmp_path / "run", 1)
    assert "model.layers.0.mlp.up_proj.weight" in weights and version == 1
