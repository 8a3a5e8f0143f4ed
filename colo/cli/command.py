"""One command: reads the arguments, has Hydra do what they ask, and turns the outcome into a message and an exit code.

Hydra composes a config for each job and calls `HydraTask` with it, which builds the `Job` and launches it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from colo.cli.config.loader import ConfigLoader, flags_of, make_hydra, make_parser, plain_errors
from colo.cli.config.overrides import fixed_keys, without_dashes
from colo.cli.hydra_task import HydraTask
from colo.errors import ColoError
from colo.job.stopping import catching_stop_signals
from colo.launch import torchrun
from colo.launch.child import exit_at_once
from colo.launch.host import stay_forkable
from colo.launch.processes import Crashed, Stopped
from colo.launch.rank import show_notices


def run(arguments: list[str]) -> int:
    """Carry out a command, and return its exit code."""
    torchrun_rank = None
    if torchrun.started_by_torchrun():
        torchrun_rank = int(os.environ["RANK"])
    show_notices(torchrun_rank or 0)
    stay_forkable()
    exit_code = _dispatch_and_report(arguments, torchrun_rank)
    if torchrun_rank is not None and exit_code != 0:
        exit_at_once(exit_code)  # torchrun restarts the job only when this process has gone
    return exit_code


def _dispatch_and_report(arguments: list[str], torchrun_rank: int | None) -> int:
    """An error that explains itself is printed as one message. Any other is a bug, and gets its traceback."""
    try:
        return _dispatch(arguments)
    except Stopped as stop:
        if stop.__cause__ is not None:
            print(f"Error while stopping: {stop.__cause__}", file=sys.stderr)
        return stop.exit_code
    except (ColoError, Crashed) as error:
        if torchrun_rank is not None and os.environ.get("LOCAL_RANK", "0") != "0":
            # If this host's first rank has the same to say, torchrun ends this one before it can repeat it.
            time.sleep(3)
        heading = f"Error on rank {torchrun_rank}" if torchrun_rank else "Error"
        print(f"{heading}: {error}", file=sys.stderr, flush=True)
        return 1
    except Exception as error:
        if torchrun_rank is not None:
            # So that torchrun's summary shows the earliest error as the root cause.
            get_error_handler().record_exception(error)
        traceback.print_exc()
        return 1


def _dispatch(arguments: list[str]) -> int:
    """What `@hydra.main` would do, but with colo's config loader."""
    parser = make_parser()
    args = parser.parse_intermixed_args(without_dashes(arguments, flags_of(parser)))
    if args.experimental_rerun:
        raise ColoError("--experimental-rerun is not supported. Continue a run with resume=<its folder>.")
    hydra, loader = make_hydra(args.config_path, args.config_dir)
    config_name = args.config_name or "config"
    with plain_errors():
        if args.help:
            hydra.app_help(config_name, parser, args)
        elif args.hydra_help:
            hydra.hydra_help(config_name, parser, args)
        elif args.cfg:
            hydra.show_cfg(config_name, args.overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, config_name, args.overrides)
        elif args.shell_completion:
            hydra.shell_completion(config_name, args.overrides)
        else:
            return _run_jobs(hydra, loader, config_name, args)
    return 0


def _run_jobs(hydra: Any, loader: ConfigLoader, config_name: str, args: Namespace) -> int:
    # A config may ask for a sweep by itself, with no -m on the command line.
    config_sweeps = hydra.get_mode(config_name, args.overrides) == RunMode.MULTIRUN
    task = HydraTask(
        command_start=_command_start(args, config_sweeps),
        cwd=os.getcwd(),
        command_id=Path(loader.start).name,
    )
    if args.multirun or config_sweeps:
        succeeded = _run_sweep(hydra, loader, config_name, args.overrides, task)
        return 0 if succeeded else 1

    with _explaining_unwritable_folder("hydra.run.dir"):
        failure = hydra.run(config_name, task.run_alone, args.overrides).return_value
    if failure is not None:
        raise failure
    return 0


def _run_sweep(hydra: Any, loader: ConfigLoader, config_name: str, overrides: list[str], task: HydraTask) -> bool:
    """Run a sweep's jobs and print their table, even if it is stopped. Returns whether every job succeeded."""
    if torchrun.started_by_torchrun():
        raise ColoError("A sweep cannot run under torchrun. Drop -m and start one torchrun for each job.")
    task = replace(task, fixed_keys=fixed_keys(overrides))
    succeeded = False
    # A running job catches signals itself. This handler is for those that come between two jobs.
    with catching_stop_signals(_stop_sweep):
        try:
            with _explaining_unwritable_folder("hydra.sweep.dir"):
                hydra.multirun(config_name, task.run_in_sweep, [*overrides, "hydra.mode=MULTIRUN"])
        finally:
            if loader.sweep_config is not None:
                succeeded = task.sweep(loader.sweep_config.hydra).close()
    return succeeded


def _stop_sweep(signal_number: int, _frame: Any) -> None:
    # A job that a signal has stopped hands that signal on, and has more to say about how it ended.
    if not isinstance(sys.exception(), Stopped):
        raise Stopped(signal_number)


@contextlib.contextmanager
def _explaining_unwritable_folder(key: str) -> Iterator[None]:
    """Jobs keep their errors to themselves, so an OSError that gets this far is about the folder that `key` names."""
    try:
        yield
    except OSError as error:
        raise ColoError(f"Cannot write {error.filename}: {error.strerror}. Choose another {key}.") from None


def _command_start(args: Namespace, config_sweeps: bool) -> list[str]:
    """The part of a resume command that comes before the job's own overrides: the program, and where configs are."""
    words = _program()
    flags = {"--config-path": args.config_path, "--config-dir": args.config_dir, "--config-name": args.config_name}
    for flag, value in flags.items():
        if value:
            words += [flag, value]
    for override in args.overrides:
        if override.lstrip("+").startswith("hydra.searchpath="):
            words.append(override)
    if config_sweeps:
        words.append("hydra.mode=RUN")  # or resuming one job would start the whole sweep again
    return words


def _program() -> list[str]:
    """How to start this program again: by a short name where the PATH finds the same file, else by its full path."""
    program = sys.argv[0]
    if program.endswith(".py"):
        if shutil.which("python") == sys.executable:
            return ["python", program]
        return [sys.executable, program]
    short_name = Path(program).name
    if shutil.which(short_name) == program:
        return [short_name]
    return [program]
