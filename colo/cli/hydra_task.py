"""What Hydra calls with each composed config: builds the job and launches it, alone or as part of a sweep."""

from __future__ import annotations

import contextlib
import logging
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict

from colo.cli.config.build import JobRequest, validate
from colo.cli.config.loader import unresolved
from colo.cli.config.overrides import escaped, quote, swept_overrides
from colo.cli.config.sweep_keys import objective, ranking_of, swept_values
from colo.cli.sweep import Sweep, finished_summary
from colo.job.job import Job, get_ready
from colo.launch import torchrun
from colo.launch.host import stay_forkable
from colo.launch.local import in_child, launch
from colo.launch.rank import show_notices
from colo.tracking.ranking import JobOutcome

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HydraTask:
    """Hydra's task function, with what it needs to know of the command.

    It is picklable, because a launcher plugin may call it in another process.
    """

    command_start: list[str]  # a resume command, up to the job's own overrides
    cwd: str  # where the command was typed: relative paths start here, even with hydra.job.chdir=true
    command_id: str  # the start time and a random suffix, which is also the name of the default run folder
    fixed_keys: frozenset[str] = frozenset()  # the keys that have one value for all of a sweep's jobs

    def run_alone(self, composed: DictConfig) -> Exception | None:
        """Run a command's only job.

        A failure is returned, because Hydra prints a line of its own above one that is raised.
        """
        run_dir = _output_dir(HydraConfig.get())
        try:
            with contextlib.chdir(self.cwd):
                request = self._request(composed)
                if torchrun.started_by_torchrun():
                    self._run_under_torchrun(request)
                else:
                    launch(request.build(), request.config["timeout_s"], on_ready=request.save)
        except Exception as error:
            return error
        finally:
            # The folder that Hydra made is empty after a refusal, and on a rank that used rank 0's.
            if run_dir.name == self.command_id:
                with contextlib.suppress(OSError):
                    run_dir.rmdir()
        return None

    def run_in_sweep(self, composed: DictConfig) -> float:
        """Run one job of a sweep, unless it has already finished. Returns the value that a sweeper optimises."""
        hydra = HydraConfig.get()
        # Under a launcher plugin this is a new process, which has not been through `command.run`.
        show_notices()
        stay_forkable()
        with contextlib.chdir(self.cwd):
            sweep = self.sweep(hydra)
            own_overrides = swept_overrides(unresolved(hydra.overrides.task), self.fixed_keys)
            name = " ".join(own_overrides) or f"job {hydra.job.num}"
            outcome = JobOutcome(hydra.job.num, name, str(_output_dir(hydra)), settings=swept_values(own_overrides))
            ranking = ranking_of(composed, hydra.sweeper)
            with sweep.job(outcome, ranking):
                request = self._request(composed, logger_defaults={"group": sweep.group, "name": name})
                job = request.build()
                summary = None
                if job.mode == "train" and request.was_saved():
                    summary = finished_summary(job.run_dir)
                if summary is None:
                    summary = launch(job, request.config["timeout_s"], on_ready=request.save, isolated=True)
                else:
                    in_child(_require_same_inputs, job)
                    outcome.status = "skipped"
                outcome.record(summary)
        return objective(outcome, ranking, hydra.sweeper)

    def sweep(self, hydra: Any) -> Sweep:
        """The sweep that the `hydra` section of a config belongs to."""
        return Sweep(Path(self.cwd, hydra.sweep.dir), self.command_id)

    def _request(self, composed: DictConfig, logger_defaults: dict[str, str] | None = None) -> JobRequest:
        """Validate the config, fill the logger's unset keys from `logger_defaults`, and write the resume command."""
        hydra = HydraConfig.get()
        with open_dict(composed):
            composed.pop("sweep", None)  # how jobs are ranked is no part of any job
        config = validate(composed)
        overrides = unresolved(hydra.overrides.task)
        run_dir = _output_dir(hydra)

        resume_command = list(self.command_start)
        for override in overrides:
            if not override.startswith("resume="):
                resume_command.append(override)
            elif config["resume"] is not None:
                # The run goes on from its own checkpoints and its own config, wherever it first began.
                resume_command.append(f"resume={quote(escaped(str(run_dir)))}")

        logger_config = config["logger"] or {}
        for key, value in (logger_defaults or {}).items():
            if key in logger_config and logger_config[key] is None:
                logger_config[key] = value
                resume_command.append(f"logger.{key}={quote(escaped(value))}")

        resume_command.append(f"hydra.run.dir={quote(escaped(str(run_dir)))}")
        return JobRequest(config, overrides, run_dir, shlex.join(resume_command))

    def _run_under_torchrun(self, own: JobRequest) -> None:
        world = torchrun.World(own.config["timeout_s"])
        # Each rank has composed a config, with its own clock and environment. Only one can be the job's.
        request = world.from_first("request", own)
        if own.overrides != request.overrides:
            differing = shlex.join(sorted(set(own.overrides) ^ set(request.overrides)))
            message = "Rank %d was given other overrides than rank 0 (%s), and uses rank 0's."
            logger.error(message, world.rank, differing)
        if torchrun.may_restart() and request.run_dir.name == self.command_id:
            logger.warning("hydra.run.dir is not set, so a restart will not find this run's checkpoints.")
        world.run(request.build(), on_ready=request.save)


def _output_dir(hydra: Any) -> Path:
    """Hydra has resolved it already, so any `${` that is left is a part of its name."""
    return Path(unresolved(hydra.runtime)["output_dir"])


def _require_same_inputs(job: Job) -> None:
    """Refuse a finished job whose data or model has since changed under the same path: its result is stale."""
    get_ready(replace(job, resume=None), with_plan=False)
