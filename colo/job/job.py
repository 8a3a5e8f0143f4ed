"""One run's components and settings, and the work that is done for it before any rank starts.

The config becomes a `Job`. `get_ready` then does what needs doing only once, and may fail for a user's mistake: it
reads the data, finds the checkpoints and makes the plan. The result, a `Ready`, is what each rank is given.
"""

import copy
import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from colo.checkpoint import CheckpointSettings, ExportSettings
from colo.checkpoint.folder import Checkpoint
from colo.checkpoint.resume import RunIdentity, find_evaluated, find_resumable
from colo.data import Corpus, Data
from colo.data.dataset import DatasetCorpus
from colo.data.tokenizer import Chars
from colo.engine import Engine, prepare
from colo.engine.graphs import capture_evaluation_ahead
from colo.engine.planning import make_or_recall_plan
from colo.engine.setup import Setup
from colo.errors import ColoError
from colo.job import out_of_memory
from colo.job.callbacks import require_events
from colo.job.compiling import settle_compiling
from colo.job.leaks import refuse_leaks
from colo.job.settings import TrainSettings
from colo.job.starting_point import reading_checkpoints
from colo.models.built import BuiltModel, ModelSource
from colo.models.huggingface import HuggingFace
from colo.models.paired import add_reference, add_teacher
from colo.optim import Schedule
from colo.parallel import Auto
from colo.planner.plan import Plan
from colo.precision.update import OptimizerFactory
from colo.tasks import DPO, CustomTask, Distill, Task, example_batch, load_corpus
from colo.tasks.preview import show_corpus
from colo.tasks.prompts import encode_prompts
from colo.tracking import WandB

logger = logging.getLogger(__name__)

MODES = ("train", "plan", "check", "data", "eval")


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that the config says about one run, as picklable objects."""

    setup: Setup
    model: ModelSource
    task: Task
    data: Data
    optim: OptimizerFactory
    lr_schedule: Schedule
    run_dir: Path
    logger: WandB | None = None
    train: TrainSettings = field(default_factory=TrainSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    export: ExportSettings = field(default_factory=ExportSettings)
    callbacks: dict[str, Any] = field(default_factory=dict)  # by name; see `callbacks`
    resume: str | None = None
    mode: str = "train"
    tune_cpu: bool = True  # whether a CPU rank calls `colo.launch.tuning.tune_cpu_rank`
    config: dict[str, Any] = field(default_factory=dict)  # resolved; goes to W&B and is compared on resume
    command: str = ""  # continues this run when pasted into a shell

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ColoError(f"mode={self.mode} is not known. Use one of: {', '.join(MODES)}.")
        # The engine knows nothing of tasks, so the task's way to count targets and metrics goes into its setup.
        setup = dataclasses.replace(self.setup, targets=self.task.count_targets, metrics=self.task.metrics)
        require_events(self.callbacks)
        object.__setattr__(self, "setup", setup)
        object.__setattr__(self, "model", reading_checkpoints(self.model, self.data.cache_dir))
        if isinstance(self.task, Distill) and not isinstance(self.task.teacher, ModelSource):
            teacher = reading_checkpoints(HuggingFace(str(self.task.teacher)), self.data.cache_dir)
            object.__setattr__(self, "task", dataclasses.replace(self.task, teacher=teacher))
        object.__setattr__(self, "run_dir", Path(self.run_dir).absolute())
        if self.checkpoint.best is not None and not self.checkpoint.enabled:
            raise ColoError("checkpoint.best needs checkpoints. Drop it, or drop checkpoint.enabled=false.")

    def fitted_to(self, corpus: Corpus) -> "Job":
        """A copy whose setup has what only the data can tell."""
        setup = dataclasses.replace(self.setup, metrics=self.task.metrics_for(corpus))
        if isinstance(corpus, DatasetCorpus):
            setup = dataclasses.replace(setup, batch_dims=corpus.batch_dims)
        return self.with_setup(setup)

    def with_setup(self, setup: Setup) -> "Job":
        job = copy.copy(self)
        object.__setattr__(job, "setup", setup)
        return job

    @property
    def optimizer(self) -> OptimizerFactory | None:
        """What the engine is given. `mode=eval` builds no optimizer."""
        return None if self.mode == "eval" else self.optim


@dataclass(frozen=True)
class Ready:
    """A job with what every rank needs to start it. `get_ready` makes one, and it is pickled to the ranks."""

    job: Job
    corpus: Corpus
    plan: Plan | None  # None leaves the planning to rank 0
    identity: RunIdentity
    checkpoints: list[Checkpoint]  # to resume from, newest first

    def build_model(self) -> BuiltModel:
        """On each rank. The built model does not travel, since a custom one has real weights."""
        return _build_model(self.job, self.corpus)

    def start_engine(self, built: BuiltModel) -> Engine:
        """Collective. Spreads the model over the ranks, and logs the plan and the model's notices."""
        job = self.job
        batch = self.corpus.example_batch(job.train.batch_size)
        engine = prepare(
            built.module, job.optimizer, job.setup, example_batch=batch, weights=built.weights, plan=self.plan
        )
        logger.info("%s", engine.plan.summary())
        for notice in built.notices():
            logger.warning("%s", notice)
        if job.data.pack:
            refuse_leaks(engine, self.corpus, job.train.batch_size)
        return engine


def get_ready(job: Job, *, with_plan: bool = True) -> Ready:
    """Reads the data, checks the resume and plans, so that mistakes show before ranks start.

    Under torchrun one rank calls this for the others, with `with_plan=False`.
    """
    job = job.with_setup(out_of_memory.tightened(job.setup, job.run_dir, job.config))
    corpus = load_corpus(job.data, job.task, job.model, job.setup.seed)
    job = job.fitted_to(corpus)
    _require_data_to_suit(job, corpus)
    job = _with_compiling_settled(job, corpus, lambda: corpus.example_batch(job.train.batch_size))
    built = _build_model(job, corpus)
    identity = RunIdentity(job.config, built.fingerprint(), corpus.fingerprint() | _alphabet_of(corpus))
    checkpoints = []
    if job.mode == "train":
        checkpoints = _find_resumable(job, identity, corpus)
    elif job.mode == "eval":
        checkpoints = find_evaluated(job.run_dir, job.resume, identity)
    ready = Ready(job, corpus, None, identity, checkpoints)
    return planned(ready, built) if with_plan else ready


def planned(ready: Ready, built: BuiltModel | None = None) -> Ready:
    """With its plan. Planning uses up the model, which is built here unless it is given."""
    job, corpus = ready.job, ready.corpus
    plan = _plan(job, built or ready.build_model(), corpus, corpus.example_batch(job.train.batch_size), predict=False)
    return dataclasses.replace(ready, job=job.with_setup(job.setup.as_planned(plan)), plan=plan)


def gains_from_capturing_ahead(job: Job) -> bool:
    """Whether its ranks would begin by waiting for a capture of evaluation, which the cache could give them."""
    has_graphs = isinstance(job.setup.parallel, Auto) or job.setup.pipeline is not None
    is_cached = bool(job.config) and not _runs_users_code(job.config)
    return job.mode == "train" and job.train.eval_at_start and has_graphs and is_cached


def capture_ahead(ready: Ready) -> None:
    """Captures evaluation into the cache."""
    job, corpus = ready.job, ready.corpus
    built = ready.build_model()
    identity = _identity(job, built, corpus)
    if identity is not None and corpus.val_rows:
        capture_evaluation_ahead(built.module, job.setup, corpus.example_batch(job.train.batch_size), identity)


def show_plan(job: Job) -> dict[str, Any]:
    """`mode=plan`: prints the plan, saves it as plan.json and returns its content."""
    if job.data.path is None and not isinstance(job.task, CustomTask):
        corpus = None
        batch = example_batch(job.data, job.task, job.model, job.train.batch_size)
    else:
        corpus = load_corpus(job.data, job.task, job.model, job.setup.seed)
        job = job.fitted_to(corpus)
        batch = corpus.example_batch(job.train.batch_size)
    job = _with_compiling_settled(job, corpus, lambda: batch)
    plan = _plan(job, _build_model(job, corpus), corpus, batch, predict=True)
    job.run_dir.mkdir(parents=True, exist_ok=True)
    plan.save(job.run_dir / "plan.json")
    print(f"{plan.explain()}\n\nSaved as {job.run_dir / 'plan.json'}", flush=True)
    return plan.to_dict()


def show_data(job: Job) -> dict[str, Any]:
    """`mode=data`: prints a few encoded rows, and the counts and lengths of all, which it returns. Builds no model."""
    return show_corpus(load_corpus(job.data, job.task, job.model, job.setup.seed))


def _with_compiling_settled(job: Job, corpus: Corpus | None, make_batch: Callable[[], Any]) -> Job:
    def plan_under(setup: Setup) -> Plan:
        # Planning uses a model up, so this builds its own. The solver's plans are priced without being asked.
        predict = not isinstance(setup.parallel, Auto)
        return _plan(job.with_setup(setup), _build_model(job, corpus), corpus, make_batch(), predict)

    return job.with_setup(settle_compiling(job.setup, plan_under))


def _plan(job: Job, built: BuiltModel, corpus: Corpus | None, batch: Any, predict: bool) -> Plan:
    """With the figures of the run that it is for."""
    plan = make_or_recall_plan(built.module, job.optimizer, job.setup, batch, predict, _identity(job, built, corpus))
    assumed = plan.assumed
    assumed.rows = job.train.batch_size
    if job.train.epochs is None:
        assumed.steps = job.train.steps
    elif corpus is not None and corpus.has_epochs:
        assumed.steps = math.ceil(job.train.epochs * corpus.train_rows / job.train.batch_size)
    if assumed.length:
        assumed.step_flops = assumed.rows * assumed.length * built._step_flops_per_token(assumed.length)
    return plan


def _identity(job: Job, built: BuiltModel, corpus: Corpus | None) -> str | None:
    """What decides the model's graph. None if the job runs code of the user's, which may have changed or be patched."""
    config = job.config
    if not config or not hasattr(built.module, "config") or _runs_users_code(config):
        return None
    sections = {name: config.get(name) for name in ("model", "task", "data", "reparam")}
    return repr((sections, built.module.config, built.fingerprint(), corpus and corpus.fingerprint()))


def _runs_users_code(values: Any) -> bool:
    if not isinstance(values, dict):
        return False
    is_foreign = not str(values.get("_target_", "colo.")).startswith(("colo.", "torch."))
    # A teacher is a second model, whose files the config only names.
    return (
        is_foreign
        or any(values.get(key) for key in ("trust_remote_code", "teacher"))
        or any(map(_runs_users_code, values.values()))
    )


def _require_data_to_suit(job: Job, corpus: Corpus) -> None:
    """Refuses the settings that this data cannot serve."""
    if job.train.prompts:
        encode_prompts(job.train.prompts, job.task, corpus)
    need_validation = {"mode=eval": job.mode == "eval"}
    if job.mode == "train":
        need_validation["checkpoint.best"] = job.checkpoint.best is not None
        need_validation["train.patience"] = job.train.patience is not None
        if job.train.epochs is not None and not corpus.has_epochs:
            raise ColoError("A mixture or a stream has no epochs. Set train.steps in place of train.epochs.")
    for setting, is_set in need_validation.items():
        if is_set and corpus.val_rows == 0:
            raise ColoError(f"{setting} needs validation rows, and there are none. Set data.val_path or val_fraction.")


def _alphabet_of(corpus: Corpus) -> dict[str, str]:
    """`data.tokenizer=chars` numbers the characters that the data has, so other data can give an id another meaning."""
    tokenizer = corpus.encoding.tokenizer
    return {"alphabet": tokenizer.fingerprint()} if isinstance(tokenizer, Chars) else {}


def _find_resumable(job: Job, identity: RunIdentity, corpus: Corpus) -> list[Checkpoint]:
    end_position = job.train.end_position(corpus.train_rows)
    steps = job.train.steps if end_position is None else 0
    checkpoints = find_resumable(job.run_dir, job.resume, identity, steps, job.checkpoint.allow_changes)
    if checkpoints and end_position is not None:
        position = checkpoints[0].manifest["progress"]["position"]
        if position > end_position:
            raise ColoError(
                f"train.epochs={job.train.epochs:g}, but {checkpoints[0].path} is already at epoch "
                f"{position / corpus.train_rows:.4g}. Raise train.epochs, or start a new run in another hydra.run.dir."
            )
    return checkpoints


def _build_model(job: Job, corpus: Corpus | None) -> BuiltModel:
    """The job's model, in the mode that the job runs it in."""
    built = job.model.build(job.task, corpus, job.setup.seed)
    if corpus is not None:
        corpus.fit_to(built.module)
    if isinstance(job.task, DPO):
        add_reference(built, lambda: job.model.build(job.task, corpus, job.setup.seed), job.setup.reparam)
    if isinstance(job.task, Distill):
        add_teacher(built, job.task.teacher, job.setup.seed)
    if job.mode == "check":
        # No two layouts draw the same dropout masks.
        built.module.eval()
    return built
