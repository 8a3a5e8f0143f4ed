"""One run's components and settings, and the work that is done for it before any rank starts.

The config becomes a `Job`. `get_ready` then does what needs doing only once, and may fail for a user's mistake: it
reads the data, finds the checkpoints and makes the plan. The result, a `Ready`, is what each rank is given.
"""

import dataclasses
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from colo.checkpoint import CheckpointSettings, ExportSettings
from colo.checkpoint.folder import Checkpoint
from colo.checkpoint.resume import RunIdentity, find_resumable
from colo.data import Corpus, Data
from colo.data.limits import MAX_BATCH_ROWS
from colo.engine import Engine, make_plan, prepare
from colo.engine.setup import Setup
from colo.errors import ColoError
from colo.job.leaks import refuse_leaks
from colo.models.built import BuiltModel, ModelSource
from colo.optim import SGD, AdamW, Schedule
from colo.planner.plan import Plan
from colo.tasks import Task, example_batch, load_corpus
from colo.tasks.preview import show_corpus
from colo.tracking import WandB

logger = logging.getLogger(__name__)

MODES = ("train", "plan", "check", "data")


@dataclass(frozen=True)
class TrainSettings:
    """The `train.*` keys that the loop reads. `micro_batches`, `clip_norm`, `recompute` and `compile` go to `Setup`."""

    steps: int = 100
    batch_size: int = 16
    log_every: int = 10
    eval_every: int | None = 500  # None or 0: only at the start and the end
    eval_at_start: bool = True
    eval_rows: int | None = None  # None: the whole validation set
    sample: bool = True
    check_steps: int = 3  # for mode=check

    def __post_init__(self) -> None:
        optional = ("eval_every", "eval_rows")
        least = {"steps": 0, "batch_size": 1, "log_every": 1, "eval_every": 0, "eval_rows": 1, "check_steps": 1}
        for name, minimum in least.items():
            value = getattr(self, name)
            if value is None and name in optional:
                continue
            if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
                raise ColoError(f"train.{name}={value} must be a whole number, {minimum} or more.")
        if self.batch_size > MAX_BATCH_ROWS:
            raise ColoError(f"train.batch_size={self.batch_size} is past the limit of {MAX_BATCH_ROWS:,}. Lower it.")


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that the config says about one run, as picklable objects."""

    setup: Setup
    model: ModelSource
    task: Task
    data: Data
    optim: AdamW | SGD
    lr_schedule: Schedule
    run_dir: Path
    logger: WandB | None = None
    train: TrainSettings = field(default_factory=TrainSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    export: ExportSettings = field(default_factory=ExportSettings)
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
        object.__setattr__(self, "setup", setup)
        object.__setattr__(self, "run_dir", Path(self.run_dir).absolute())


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
        engine = prepare(built.module, job.optim, job.setup, example_batch=batch, weights=built.weights, plan=self.plan)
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
    corpus = load_corpus(job.data, job.task, job.model, job.setup.seed)
    built = _build_model(job, corpus)
    identity = RunIdentity(job.config, built.fingerprint(), corpus.fingerprint())
    checkpoints = []
    if job.mode == "train":
        checkpoints = find_resumable(job.run_dir, job.resume, identity, job.train.steps, job.checkpoint.allow_changes)
    plan = None
    if with_plan:
        plan = make_plan(built.module, job.optim, job.setup, corpus.example_batch(job.train.batch_size))
    return Ready(job, corpus, plan, identity, checkpoints)


def show_plan(job: Job) -> dict[str, Any]:
    """`mode=plan`: prints the plan, saves it as plan.json and returns its content."""
    if job.data.path is None:
        corpus = None
        batch = example_batch(job.data, job.task, job.model, job.train.batch_size)
    else:
        corpus = load_corpus(job.data, job.task, job.model, job.setup.seed)
        batch = corpus.example_batch(job.train.batch_size)
    plan = make_plan(_build_model(job, corpus).module, job.optim, job.setup, batch, predict=True)
    job.run_dir.mkdir(parents=True, exist_ok=True)
    plan.save(job.run_dir / "plan.json")
    print(f"{plan.explain()}\n\nSaved as {job.run_dir / 'plan.json'}", flush=True)
    return plan.to_dict()


def show_data(job: Job) -> dict[str, Any]:
    """`mode=data`: prints a few encoded rows, and the counts and lengths of all, which it returns. Builds no model."""
    return show_corpus(load_corpus(job.data, job.task, job.model, job.setup.seed))


def _build_model(job: Job, corpus: Corpus | None) -> BuiltModel:
    """The job's model, in the mode that the job runs it in."""
    built = job.model.build(job.task, corpus, job.setup.seed)
    if job.mode == "check":
        # No two layouts draw the same dropout masks.
        built.module.eval()
    return built
