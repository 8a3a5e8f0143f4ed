import itertools
import pickle
from pathlib import Path

import pytest
import torch
import yaml
from hydra.types import RunMode
from omegaconf import OmegaConf, open_dict

from colo.cli.config.build import JobRequest, validate
from colo.cli.config.loader import fingerprint, make_hydra
from colo.cli.config.overrides import quote, without_dashes
from colo.errors import ColoError
from colo.parallel import Auto, Zero
from colo.precision import BF16
from tests.cli_harness import ROOT, run_cli

CUSTOM = ("model=custom", "model._target_=tests.cli.jobs.Bigram")
NEEDS = {
    "model=hf": ["model.name=x"],
    "model=custom": CUSTOM[1:],
    "parallel=tp": ["mesh=1x2"],
    "parallel=ep": ["mesh=1x2"],
    "parallel=cp": ["mesh=1x2"],
    "parallel=manual": ["parallel.axes=[shard,tensor]"],
    "task=custom": ["task.dataset._target_=examples.diffusion.NoisyRings"],
    "task=distill": ["task.teacher=x"],
    "optim=custom": ["optim._target_=torch.optim.RMSprop"],
}


def config_of(*overrides, config_dir=None):
    composed = make_hydra(None, config_dir)[1].load_configuration("config", list(overrides), RunMode.RUN)
    with open_dict(composed):
        del composed["hydra"]
    return validate(composed)


def job_of(*overrides, **where):
    return JobRequest(config_of(*overrides, **where), [], Path("unused"), "").build()


def test_the_defaults_are_those_of_the_contract():
    job = job_of()
    assert (job.mode, str(job.setup.mesh), type(job.setup.parallel)) == ("train", "1x1", Auto)
    assert job.setup.pipeline is job.setup.reparam is job.setup.offload is None
    assert (job.train.steps, job.train.batch_size, job.lr_schedule.warmup_steps) == (100, 16, 0)


def test_every_option_of_every_group_makes_a_job_that_can_travel_to_the_ranks():
    groups = {}
    for path in sorted((ROOT / "conf").glob("*/*.yaml")):
        groups.setdefault(path.parent.name, []).append(f"{path.parent.name}={path.stem}")
    assert len(groups) == 12
    # The other groups combine freely, which saves composing a config for each option.
    alone = [[option] for name in ("parallel", "experiment") for option in groups.pop(name)]
    for choice in (*alone, *itertools.zip_longest(*groups.values(), fillvalue="seed=0")):
        job = job_of("mesh=2x1", *choice, *(extra for option in choice for extra in NEEDS.get(option, [])))
        assert pickle.loads(pickle.dumps(job)).config == job.config, choice


def test_overrides_reach_their_components():
    job = job_of(
        *("parallel=zero", "parallel.bucket_mb=1", "precision=bf16", "optim.betas=[0.5,0.6]", "seed=3"),
        *("train.steps=1e3", "train.micro_batches=2", "train.clip_norm=null", "+data.seq_len=32", "logger.name=7"),
    )
    setup = job.setup
    assert (setup.parallel, setup.precision, setup.seed) == (Zero(bucket_mb=1), BF16(), 3)
    assert (setup.micro_batches, setup.clip_norm, job.optim.betas) == (2, None, (0.5, 0.6))
    assert (job.train.steps, job.data.seq_len, job.logger.name) == (1000, 32, "7")
    assert type(job.train.steps) is int


@pytest.mark.parametrize(("mesh", "shape"), [("2", (2,)), ("3x2", (3, 2)), ("2x2x5", (2, 2, 5))])
def test_any_mesh_works_without_a_file(mesh, shape):
    assert job_of(f"mesh={mesh}").setup.mesh.shape == shape


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.stpes=3", "train.stpes is not a known key. Did you mean train.steps?"),
        ("+train.stpes=3", "train.stpes is not a known key"),
        ("++optim.momentum=0.9", "optim.momentum is not a known key. optim takes lr,"),
        ("percision=bf16", "Did you mean precision?"),
        ("+colour=red", "colour is not a known key"),
        ("trian.steps=3", "trian is not a known key. Did you mean train?"),
        ("precision=fp8", "precision=fp8 is not known. Use one of: bf16, bf16_master, fp16, fp32"),
        ("precision=16", "precision=16 is not known. Use one of: bf16, bf16_master, fp16, fp32"),
        ("train.steps=many", "train.steps=many has the wrong type. It must be a whole number"),
        ("train.steps=2.5", "train.steps=2.5 has the wrong type"),
        ("train.steps=true", "train.steps=true has the wrong type"),
        ("train.steps=null", "train.steps=null has the wrong type"),
        ("train.recompute=maybe", "It must be true or false"),
        ("optim.betas=0.9", "It must be a list"),
        ("optim.lr.x=1", "optim.lr"),
        ("seed=1.5", "seed=1.5 has the wrong type"),
        ("timeout_s=0", "timeout_s=0 is out of range"),
        ("data=shakespeare", "data is a section"),
        ("reparam.rank=4", "reparam=none takes no keys"),
        ("model=hf", "model.name has no value"),
        ("model=custom", "model._target_ has no value"),
        ("model=custom model._target_=no.such.Model", "Cannot import model._target_=no.such.Model"),
        (f"{' '.join(CUSTOM)} +model.depth=3", "model.depth is not a known key"),
        (f"{' '.join(CUSTOM)} model.at=soon", "model.at=soon has the wrong type"),
        (f"{' '.join(CUSTOM)} model.inner._target_=torch.nn.Linear", "model.inner.in_features has no value"),
        ("optim.lr=${train.nothing}", "Cannot read optim.lr"),
        ("optim.lr=1,2", "--multirun"),
        ("steps", "Write key=value"),
        ("mesh=2by2", "mesh=2by2"),
        ("mode=dream", "mode=dream"),
        ("mesh=2x1 parallel=tp", "last axis"),
        ("mesh=1x2 pipeline=gpipe", "first axis"),
    ],
)
def test_a_mistake_is_refused_by_name(overrides, message):
    with pytest.raises(ColoError) as refusal:
        job_of(*overrides.split())
    assert message in str(refusal.value)


@pytest.mark.parametrize("path", ["a=1/b.txt", "données/文.txt", "report (1).txt", "x-[0-9].txt", "it's,a=b", "2024"])
def test_a_path_arrives_as_typed_and_survives_quoting(path):
    assert config_of(f"data.path={path}")["data"]["path"] == path
    assert config_of(f"data.path={quote(path)}")["data"]["path"] == path


def test_a_tilde_is_the_home_folder():
    assert config_of("data.path=~/a.txt")["data"]["path"] == str(Path.home() / "a.txt")


def test_a_key_that_no_yaml_mentions_can_be_interpolated():
    assert job_of("lr_schedule.warmup_steps=${train.log_every}").lr_schedule.warmup_steps == 10


def test_a_custom_model_and_its_nested_modules_are_constructed_only_when_asked_for():
    inner = "model.inner={_target_:torch.nn.Linear,in_features:8,out_features:8}"
    factory = job_of(*CUSTOM, "model.at=5", inner).model.factory
    first, second = factory(), factory()
    assert first.at == 5 and not torch.equal(first.inner.weight, second.inner.weight)


def test_a_users_config_folder_adds_options_and_is_checked_alike(tmp_path):
    (tmp_path / "experiment").mkdir()
    recipe = "# @package _global_\ndefaults:\n  - override /precision: bf16\nmesh: 2\ntrain:\n  {}: 7\n"
    (tmp_path / "experiment" / "good.yaml").write_text(recipe.format("steps"))
    (tmp_path / "experiment" / "misspelt.yaml").write_text(recipe.format("step"))
    (tmp_path / "experiment" / "broken.yaml").write_text("train: [\n")
    job = job_of("+experiment=good", "mesh=3", config_dir=tmp_path)
    assert (job.train.steps, job.setup.precision, job.setup.mesh.size) == (7, BF16(), 3)
    for name, message in (("misspelt", "train.step is not a known key"), ("broken", "broken.yaml")):
        with pytest.raises(ColoError, match=message):
            job_of(f"experiment={name}", config_dir=tmp_path)


def test_only_values_lose_their_dashes():
    arguments = ["--mode=plan", "--config-dir=x", "--cfg", "job", "-m", "--optim.lr=1"]
    expected = ["mode=plan", "--config-dir=x", "--cfg", "job", "-m", "optim.lr=1"]
    assert without_dashes(arguments, ["--config-dir", "--cfg", "-m"]) == expected


def test_a_job_is_known_by_its_values_and_not_by_their_spelling_or_its_logging():
    base = fingerprint(config_of("optim.lr=1e-3", "optim.weight_decay=0"))
    assert fingerprint(config_of("optim.weight_decay=0.0", "logger.project=other", "tune_cpu=false")) == base
    assert fingerprint(config_of("optim.weight_decay=0", "mesh=2")) != base


def test_cfg_job_prints_every_key_and_help_every_group(tmp_path):
    shown = run_cli("optim.lr=0.5", "--cfg", "job", "mesh=2", cwd=tmp_path)
    config = yaml.safe_load(shown.output)
    assert (config["optim"]["lr"], config["mesh"]) == (0.5, 2)
    assert config["data"].keys() >= {"path", "val_path", "val_fraction", "seq_len", "shuffle", "tokenizer"}
    assert config["parallel"].keys() >= {"memory_gb", "plan"}
    helped = run_cli("--help", cwd=tmp_path)
    assert helped.returncode == 0 and "parallel: auto, cp, ddp, ep, fsdp, manual, tp, zero" in helped.output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("mistake", ["+train.stpes=3", "data.path=missing.txt", f"hydra.run.dir={__file__}/run"])
def test_a_refusal_is_one_line_and_leaves_no_run_folder(tmp_path, mistake):
    result = run_cli("mesh=2x2", mistake, cwd=tmp_path)
    assert result.returncode == 1 and result.output.startswith("Error: ") and result.output.count("\n") == 1
    assert list(tmp_path.glob("outputs/*/*")) == []


@pytest.mark.parametrize("text", ["${oc.env:HOME}.txt", "a\\${seed}", "${", "C:\\new\\\\x"])
def test_a_value_is_resolved_once_and_is_saved_so_that_it_reads_back(tmp_path, monkeypatch, text):
    monkeypatch.setenv("FILE", text)
    request = JobRequest(config_of("data.path=${oc.env:FILE}", "logger.tags=[${oc.env:FILE}]"), [], tmp_path, "")
    job = request.build()
    assert (job.data.path, list(job.logger.tags)) == (text, [text])
    request.save()
    assert request.was_saved() and OmegaConf.load(tmp_path / ".hydra/config.yaml").data.path == text


def test_an_escaped_interpolation_stays_text():
    assert job_of("data.path='\\${oc.env:HOME}.txt'").data.path == "${oc.env:HOME}.txt"
