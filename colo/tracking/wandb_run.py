"""One Weights & Biases run per job. Whatever goes wrong with W&B, training goes on."""

from __future__ import annotations

import itertools
import logging
import os
import re
import secrets
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colo.errors import ColoError

logger = logging.getLogger(__name__)

_MODES = ("online", "offline", "disabled")
_START_TIMEOUT_S = 30
_FINISH_TIMEOUT_S = 60
_ALERT_TITLE_LENGTH = 63
_ALERT_TEXT_LENGTH = 4000
_TABLE_ROWS = 1000  # the table is sent whole at each evaluation, so it holds only the latest samples
# W&B gives each prefix a section of the dashboard, so `loss` is logged as `train/loss`.
_SECTIONS = {
    "train": ("loss", "mean_loss", "perplexity", "grad_norm", "loss_scale", "lr", "tokens", "epoch"),
    "speed": ("step_s", "tokens_per_s", "mfu", "bubble"),
    "memory": ("peak_memory_mib",),
}


@dataclass(frozen=True)
class WandB:
    """The `logger.*` keys. What is None is left to W&B's own environment variables."""

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()
    mode: str | None = None
    log_export: bool = False  # uploads export/ as an artifact

    def __post_init__(self) -> None:
        if self.mode is not None and self.mode not in _MODES:
            raise ColoError(f"logger.mode={self.mode} is not known. Use one of: {', '.join(_MODES)}.")
        is_single_tag = isinstance(self.tags, str) or not isinstance(self.tags, Sequence)
        tags = [self.tags] if is_single_tag else self.tags
        object.__setattr__(self, "tags", tuple(str(tag) for tag in tags if tag is not None))
        if not all(1 <= len(tag) <= 64 for tag in self.tags):
            raise ColoError(f"logger.tags={list(self.tags)}: W&B takes tags of 1 to 64 characters. Change the tag.")
        forbidden = set(self.project or "") & set("/\\#?%:")
        if forbidden:
            raise ColoError(f"logger.project={self.project}: W&B forbids {' '.join(sorted(forbidden))}. Rename it.")


class WandBRun:
    """A job's W&B run. It does nothing when `settings` is None, and nothing more once W&B has failed.

    `state` is the run's id, name and so on, which a checkpoint keeps. `previous` is the `state` of the run that this
    one continues. wandb itself is imported on first use, because that is slow and many runs do without it.
    """

    def __init__(self, settings: WandB | None, run_dir: Path, config: dict[str, Any], previous: dict[str, Any]):
        self.state = previous
        self._run: Any = None
        self._wants_export = settings is not None and settings.log_export
        self._metric_keys = set(itertools.chain(*_SECTIONS.values()))  # `log` adds those of the model's own
        if settings is not None and _requested_mode(settings) != "disabled":
            with self._surviving_failure():
                self._start(settings, run_dir, config)

    def log(self, row: dict[str, Any]) -> None:
        if self._run is None:
            return
        self._metric_keys.update(row)
        # The step is a metric, because W&B drops rows behind its own counter, and a resumed run goes back.
        with self._surviving_failure():
            self._run.log({_metric_name(key): value for key, value in row.items()})

    def log_samples(self, step: int, rows: list[dict[str, Any]]) -> None:
        """`rows` are all samples so far, since a panel shows only the table that was logged last."""
        if self._run is None:
            return
        with self._surviving_failure():
            import wandb
            from wandb.sdk.data_types.table import MEDIA_TMP

            # A table goes through a folder that W&B made on import, which another fork may have removed.
            os.makedirs(MEDIA_TMP.name, mode=0o700, exist_ok=True)
            cells = [[row["step"], row["prompt"], row["completion"]] for row in rows[-_TABLE_ROWS:]]
            self._run.log({"step": step, "samples": wandb.Table(["step", "prompt", "completion"], cells)})

    def alert(self, title: str, text: str) -> None:
        if self._run is None:
            return
        with self._surviving_failure():
            self._run.alert(title[:_ALERT_TITLE_LENGTH], text[:_ALERT_TEXT_LENGTH], level="ERROR")

    def log_export(self, folder: Path) -> None:
        """Add the folder as an artifact of type `model`. Online, this waits for the upload."""
        if self._run is None or not self._wants_export:
            return
        with self._surviving_failure():
            import wandb

            online = self.state["online"]
            # A sweep's job is named after its overrides, whose signs an artifact's name may not have.
            name = re.sub(r"[^\w.-]+", "-", self.state["name"], flags=re.ASCII).strip("-")[:80]
            artifact = wandb.Artifact(f"model-{name}-{self.state['id']}", type="model")
            # An offline run is uploaded later, when a resume may have replaced the export. So it needs a copy.
            artifact.add_dir(str(folder), skip_cache=True, policy="immutable" if online else "mutable")
            self._run.log_artifact(artifact)
            if online:
                logger.info("Uploading %s to W&B.", folder)
                artifact.wait()  # `finish` would give up on a large one

    def finish(self, summary: dict[str, Any], pages: dict[str, str], files: list[Path]) -> list[str]:
        """Upload the HTML `pages` and the `files`, and close the run. Returns lines that say where the run is."""
        if self._run is None:
            return []
        import wandb

        run = self._run
        with self._surviving_failure():
            directions = _where_to_find(run)
            for path in files:
                # A copy, because W&B would link to the original, which a resumed run overwrites.
                run.save(shutil.copy(path, run.dir), base_path=run.dir, policy="now", glob=False)
            # Given as text, a page goes through a folder that W&B made on import, which another fork may have removed.
            with tempfile.TemporaryDirectory() as scratch:
                panels = {}
                for name, page in pages.items():
                    path = Path(scratch, f"{name}.html")
                    path.write_text(page, encoding="utf-8")
                    panels[f"report/{name}"] = wandb.Html(str(path), inject=False)
                run.log(panels)
            run.summary.update(self._under_metric_names(summary))
            run.finish(exit_code=int(summary["status"] == "failed"))
            self._run = None
            return directions
        return []

    def _under_metric_names(self, summary: dict[str, Any]) -> dict[str, Any]:
        """W&B's summary already has each metric's last value. A closing figure takes its place."""
        renamed = {}
        for key, value in summary.items():
            if key not in self._metric_keys and not key.startswith("val_"):
                renamed[key] = value
            elif value is not None:
                renamed[_metric_name(key)] = value
        return renamed

    def _start(self, settings: WandB, run_dir: Path, config: dict[str, Any]) -> None:
        """Start online if that is wanted and works, and otherwise offline. It never asks for a key."""
        import wandb

        if _requested_mode(settings) not in ("offline", "dryrun"):
            try:
                if wandb.login(prompt=False, verify=False):
                    self._open(settings, run_dir, config, online=True)
                    logger.info("W&B run: %s", self._run.url)
                    return
                logger.info("W&B is not logged in, so it runs offline. To follow runs live: wandb login")
            except Exception as error:
                logger.warning("W&B could not start online (%s), so it runs offline.", error)
        self._open(settings, run_dir, config, online=False)

    def _open(self, settings: WandB, run_dir: Path, config: dict[str, Any], *, online: bool) -> None:
        import wandb

        previous = self.state
        # An offline run cannot be appended to, so each segment is a run of its own, and they share a group.
        continued_id = None
        if online and previous.get("online"):
            continued_id = previous.get("id")
        run_id = continued_id or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4)
        # The config comes first, then W&B's variables, then the run that this one continues.
        name = settings.name or os.environ.get("WANDB_NAME") or previous.get("name") or run_dir.name
        group = settings.group or os.environ.get("WANDB_RUN_GROUP") or previous.get("group")
        if not group:
            group = None if online else f"run-{run_id}"
        project = settings.project or os.environ.get("WANDB_PROJECT") or previous.get("project") or "colo"
        entity = settings.entity or previous.get("entity")
        self._run = wandb.init(
            project=project,
            entity=entity,
            name=name,
            group=group,
            tags=list(settings.tags) or None,
            id=run_id,
            resume="allow" if continued_id else None,
            mode="online" if online else "offline",
            dir=str(run_dir),
            config=config,
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True, console="off", init_timeout=_START_TIMEOUT_S, finish_timeout=_FINISH_TIMEOUT_S
            ),
        )
        self._run.define_metric("step", hidden=True, summary="none")  # the summary has `steps`
        for section in (*_SECTIONS, "val", "lr"):
            self._run.define_metric(f"{section}/*", step_metric="step")
        self.state = {
            "id": run_id,
            "online": online,
            "project": project,
            "entity": entity,
            "name": name,
            "group": group,
        }

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        """Turn any error into a warning, and give up on W&B for the rest of the run."""
        try:
            yield
        except Exception as error:
            logger.warning("W&B failed (%s: %s). The run goes on without it.", type(error).__name__, error)
            self._run = None
            # Left to W&B's exit hook, this would end a good run with a traceback.
            with suppress(Exception, SystemExit):
                import wandb

                wandb.teardown()


def _requested_mode(settings: WandB) -> str | None:
    return settings.mode or os.environ.get("WANDB_MODE")


def _where_to_find(run: Any) -> list[str]:
    if not run.offline and run.url is not None:
        return [f"W&B run: {run.url}"]
    folder = shlex.quote(str(Path(run.dir).parent))
    return [f"View the W&B run:  wandb leet {folder}", f"Upload it:         wandb sync {folder}"]


def _metric_name(key: str) -> str:
    """W&B's name for a key of metrics.jsonl. What is not known is a figure that the model returns in training."""
    if key == "step" or key.startswith("lr/"):
        return key
    if key.startswith("val_"):
        return f"val/{key.removeprefix('val_')}"
    for section, keys in _SECTIONS.items():
        if key in keys:
            return f"{section}/{key}"
    return f"train/{key}"
