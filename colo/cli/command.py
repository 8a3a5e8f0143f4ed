"""Reads the arguments, does what they ask through Hydra, and turns the outcome into a message and an exit code."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import shutil
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from colo.cli.config.build import Request, validate
from colo.cli.config.loader import Loader, make_hydra, make_parser, plain_errors
from colo.cli.config.overrides import fixed_keys, quote, swept, without_dashes
from colo.cli.sweep import Sweep, finished_summary
from colo.errors import ColoError
from colo.job.job import Job, get_ready
from colo.job.stopping import catching_stop_signals
from colo.launch import torchrun
from colo.launch.host import stay_forkable
from colo.launch.local import in_child, launch
from colo.launch.processes import Crashed, Stopped, exit_at_once
from colo.launch.rank import show_notices

logger = logging.getLogger(__name__)


def run(arguments: list[str]) -> int:
    rank = int(os.environ["RANK"]) if torchrun.started_by_torchrun() else None
    show_notices(rank or 0)
    stay_forkable()
    code = _report(arguments, rank)
    if rank is not None and code != 0:
        exit_at_once(code)  # torchrun restarts the job only when this process has gone
    return code


def _report(arguments: list[str], rank: int | None) -> int:
    try:
        return _dispatch(arguments)
    except Stopped as stop:
        if stop.__cause__ is not None:
            print(f"Error while stopping: {stop.__cause__}", file=sys.stderr)
        return stop.exit_code
    except (ColoError, Crashed) as error:
        if rank is not None and os.environ.get("LOCAL_RANK", "0") != "0":
            # If this host's first rank has the same to say, torchrun ends this one before it can repeat it.
            time.sleep(3)
        print(f"Error{f' on rank {rank}' if rank else ''}: {error}", file=sys.stderr, flush=True)
        return 1
    except Exception as error:
        if rank is not None:
            # So that torchrun's summary shows the earliest error as the root cause.
            get_error_handler().record_exception(error)
        traceback.print_exc()
        return 1


def _dispatch(arguments: list[str]) -> int:
    parser = make_parser()
    flags = [flag for action in parser._actions for flag in action.option_strings]
    args = parser.parse_intermixed_args(without_dashes(arguments, flags))
    if args.experimental_rerun:
        raise ColoError("--experimental-rerun is not supported. Continue a run with resume=<its folder>.")
    hydra, loader = make_hydra(args.config_path, args.config_dir)
    name = args.config_name or "config"
    with plain_errors():
        if args.help:
            hydra.app_help(name, parser, args)
        elif args.hydra_help:
            hydra.hydra_help(name, parser, args)
        elif args.cfg:
            hydra.show_cfg(name, args.overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, name, args.overrides)
        elif args.shell_completion:
            hydra.shell_completion(name, args.overrides)
        else:
            return _train(hydra, loader, name, args)
    return 0


def _train(hydra: Any, loader: Loader, name: str, args: Namespace) -> int:
    config_sweeps = hydra.get_mode(name, args.overrides) == RunMode.MULTIRUN
    task = _Task(_command_start(args, config_sweeps), os.getcwd(), Path(loader.start).name)
    if not (args.multirun or config_sweeps):
        with _writing("hydra.run.dir"):
            failure = hydra.run(name, task.run_alone, args.overrides).return_value
        if failure is not None:
            raise failure
        return 0
    if torchrun.started_by_torchrun():
        raise ColoError("A sweep cannot run under torchrun. Drop -m and start one torchrun for each job.")
    overrides = [*args.overrides, "hydra.mode=MULTIRUN"]
    task = replace(task, fixed_keys=fixed_keys(args.overrides))
    with catching_stop_signals(_stop):  # between jobs, so that the table is still printed
        try:
            with _writing("hydra.sweep.dir"):
                hydra.multirun(name, task.run_in_sweep, overrides)
        finally:
            succeeded = loader.sweep is not None and task.sweep(loader.sweep.hydra).close()
    return 0 if succeeded else 1


@dataclass(frozen=True)
class _Task:
    """What Hydra calls for each job. Picklable, since a launcher plugin may call it in another process."""

    command_start: list[str]
    cwd: str
    started: str  # tells this command from any other
    fixed_keys: frozenset[str] = frozenset()  # set for all of a sweep's jobs alike

    def run_alone(self, composed: DictConfig) -> Exception | None:
        """Returns its failure, because Hydra puts a line of its own above one that is raised."""
        own_dir = Path(HydraConfig.get().runtime.output_dir)
        try:
            # Relative paths mean what they meant in the shell, even with hydra.job.chdir=true.
            with contextlib.chdir(self.cwd):
                request = self._request(composed)
                if torchrun.started_by_torchrun():
                    _run_with_torchrun(request, self.started)
                else:
                    launch(request.build(), request.config["timeout_s"], request.save)
        except Exception as error:
            return error
        finally:
            if own_dir.name == self.started:
                with contextlib.suppress(OSError):
                    own_dir.rmdir()  # empty after a refusal, or on a rank that used rank 0's
        return None

    def run_in_sweep(self, composed: DictConfig) -> float:
        """Returns the job's validation loss, for sweepers that search."""
        hydra = HydraConfig.get()
        show_notices()
        stay_forkable()
        with contextlib.chdir(self.cwd):
            sweep = self.sweep(hydra)
            name = " ".join(swept(_overrides(hydra), self.fixed_keys)) or f"job {hydra.job.num}"
            with sweep.job(hydra.job.num, name, Path(hydra.runtime.output_dir)) as outcome:
                request = self._request(composed, logger_defaults={"group": sweep.group, "name": name})
                job = request.build()
                summary = finished_summary(job.run_dir) if job.mode == "train" and request.was_saved() else None
                if summary is None:
                    summary = launch(job, request.config["timeout_s"], request.save, isolated=True)
                else:
                    in_child(_require_same_inputs, job)
                    outcome.status = "skipped"
                outcome.take(summary)
        return outcome.objective

    def sweep(self, hydra: Any) -> Sweep:
        return Sweep(Path(self.cwd, hydra.sweep.dir), self.started)

    def _request(self, composed: DictConfig, logger_defaults: dict[str, str] | None = None) -> Request:
        hydra = HydraConfig.get()
        config, overrides, run_dir = validate(composed), _overrides(hydra), Path(hydra.runtime.output_dir)
        added = []
        for key, value in (logger_defaults or {}).items():
            if config["logger"] is not None and config["logger"].get(key, "") is None:
                config["logger"][key] = value
                added.append(f"logger.{key}={quote(value)}")
        # The run goes on from its own checkpoints, wherever it first began.
        kept = [override for override in overrides if not override.startswith("resume=")]
        command = shlex.join([*self.command_start, *kept, *added, f"hydra.run.dir={quote(str(run_dir))}"])
        return Request(config, overrides, run_dir, command)


def _run_with_torchrun(own: Request, started: str) -> None:
    world = torchrun.World(own.config["timeout_s"])
    # Each rank has composed a config, with its own clock and environment. Only one can be the job's.
    request = world.from_first("request", own)
    if own.overrides != request.overrides:
        differing = shlex.join(sorted({*own.overrides} ^ {*request.overrides}))
        logger.error("Rank %d was given other overrides than rank 0 (%s), and uses rank 0's.", world.rank, differing)
    if torchrun.may_restart() and request.run_dir.name == started:
        logger.warning("hydra.run.dir is not set, so a restart will not find this run's checkpoints.")
    world.run(request.build(), request.save)


def _require_same_inputs(job: Job) -> None:
    """A finished job's result is stale if its data or model has since changed under the same path."""
    get_ready(replace(job, resume=None), with_plan=False)


@contextlib.contextmanager
def _writing(key: str) -> Iterator[None]:
    """Jobs keep their errors to themselves, so an OSError that gets this far is about their folder."""
    try:
        yield
    except OSError as error:
        raise ColoError(f"Cannot write {error.filename}: {error.strerror}. Choose another {key}.") from None


def _stop(number: int, _: Any) -> None:
    # A job that a signal has stopped hands that signal on, and has more to say about how it ended.
    if not isinstance(sys.exception(), Stopped):
        raise Stopped(number)


def _overrides(hydra: Any) -> list[str]:
    return list(OmegaConf.to_container(hydra.overrides.task, resolve=False))  # type: ignore[arg-type]


def _command_start(args: Namespace, config_sweeps: bool) -> list[str]:
    """The part of a resume command that comes before the job's own overrides."""
    program = sys.argv[0]
    if program.endswith(".py"):
        start = ["python" if shutil.which("python") == sys.executable else sys.executable, program]
    else:
        start = [Path(program).name if shutil.which(Path(program).name) == program else program]
    for flag in ("config_path", "config_dir", "config_name"):
        if value := getattr(args, flag):
            start += [f"--{flag.replace('_', '-')}", value]
    start += [override for override in args.overrides if override.lstrip("+").startswith("hydra.searchpath=")]
    return [*start, "hydra.mode=RUN"] if config_sweeps else start
