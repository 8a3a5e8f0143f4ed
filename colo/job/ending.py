"""The end of a run, good or bad: the last save, the export, and the closing records."""

from __future__ import annotations

import logging
import signal
from contextlib import suppress
from pathlib import Path

from colo.checkpoint.checkpointer import Checkpointer
from colo.checkpoint.export import export_model
from colo.checkpoint.folder import Checkpoint
from colo.comm.peers import SharedError
from colo.engine.average import averaged
from colo.job.run import Run
from colo.planner.cost import profiles
from colo.tracking import memory
from colo.tracking.files import CannotWrite, write_summary

logger = logging.getLogger(__name__)

# A model this small is lost in the noise of a process's memory, so it always gets its sample.
_SMALL_MODEL_MIB = 64


def finish(run: Run) -> None:
    """Saves, exports unless the run was told to stop, frees the engine, and writes the closing records."""
    engine = run.engine
    export = run.job.run_dir / "export"
    if failure := run.peers.on_first(run.records.log_failure):
        raise SharedError(f"{failure} {run.save_before_failing()}".strip())
    trains = run.job.mode == "train"
    if trains and engine.steps:
        run.save()
    run.checkpoints.close()
    if trains and not run.stop.granted:
        _export(run, export)
    if not run.stop.granted:
        run.callbacks.tell("on_end")
        run.summary |= run.log_callbacks()

    run.summary |= run.records.meter.typical_speed()
    run.summary["peak_memory_mib"] = run.records.peak_memory_mib()
    run.summary["differences"] = run.checkpoints.differences()
    if run.stop.granted:
        run.summary |= {"status": "interrupted", "signal": run.stop.signal}
    else:
        run.summary["status"] = "finished"
    if run.ends_early and engine.steps < run.last_step:
        run.summary["stopped_early"] = True
    engine.close()
    run.peers.close()
    if run.records.tracker is not None:
        if run.records.meter.impossible_mfu is not None and engine.plan.cluster == "local":
            # The profile was measured while the machine was busy.
            profiles.forget(engine.device.type)
        if trains:
            _say_how_it_ended(run, export)
        run.records.tracker.finish(run.summary, run.records.timeline)


def _export(run: Run, export: Path) -> None:
    """Exports the best step's weights if they are kept, and else the last step's. Under `train.ema`, their average."""
    engine = run.engine
    best = run.best
    # With no step to train, the checkpoint that the command names is the one to export.
    names_checkpoint = run.last_step == 0 and run.resumed and Path(run.job.resume or "").name == run.resumed.path.name
    if best.keeps_weights and best.standing.step not in (None, engine.steps) and not names_checkpoint:
        steps = engine.steps
        reader = Checkpointer(engine, run.job.run_dir, run.job.checkpoint, run.identity, run.peers)
        reader.restore([Checkpoint.open(best.path)])
        reader.close()
        engine.steps = steps  # what is said from here on is about the whole run
    with averaged(engine):
        export_model(engine, run.built, export, run.job.export, run.peers)
    if run.records.tracker is not None:
        run.records.tracker.log_export(export)


def _say_how_it_ended(run: Run, export: Path) -> None:
    """Prints the closing lines: the sample or the signal, where the result is, and how to go on."""
    job = run.job
    is_saved = run.checkpoints.up_to_date
    if run.stop.granted:
        saved = f"Saved {run.checkpoints.latest}" if is_saved else "Nothing was saved"
        run.records.say(
            f"Stopped by {signal.Signals(run.stop.signal or 0).name} after step {run.engine.steps}. {saved}"
        )
        how_to_go_on = "To continue"
    else:
        standing = run.best.standing
        if run.callbacks.stopped:
            run.records.say(f"Stopped after step {run.engine.steps} by a callback.")
        elif run.summary.get("stopped_early"):
            run.records.say(f"Stopped after step {run.engine.steps}: {standing.without_gain} evaluations had no gain.")
        if standing.step is not None:
            run.records.say(f"Best: {standing.metric} {standing.value:.4g} at step {standing.step}")
        if job.train.sample and run.last_step:
            _sample(run, export)
        run.records.say(f"Export: {export}")
        limit = "steps" if job.train.epochs is None else "epochs"
        how_to_go_on = f"To continue with a larger train.{'patience' if run.best.out_of_patience else limit}"
    if is_saved and job.command:
        run.records.say(f"{how_to_go_on}: {job.command}")


def _sample(run: Run, export: Path) -> None:
    """Generates text from the export, unless that would take more memory than training did."""
    device = run.engine.device
    needed_mib = 4 * run.summary["parameters"] / memory.MIB
    used_mib = memory.peak_mib(device) - run.idle_mib
    if run.job.setup.offload is not None or needed_mib > max(used_mib, _SMALL_MODEL_MIB):
        logger.info("No sample: it would load the whole model, %.0f MiB, on one rank.", needed_mib)
        return
    try:
        run.summary["sample"] = run.built.sample(export, run.job.setup.seed)
    except Exception as error:
        # The run's work is safe on disk by now, and is not to be called a failure for this.
        logger.warning("No sample: generating failed (%s: %s).", type(error).__name__, error)
    run.summary["peak_memory_mib"] = max(run.summary["peak_memory_mib"], round(memory.peak_mib(device), 1))
    if run.summary.get("sample"):
        run.records.say(f"\nSample:\n{run.summary['sample']}\n")


def fail(run: Run, error: BaseException) -> None:
    """Writes down why the run ended. The caller raises the error again."""
    status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
    run.summary |= run.records.meter.typical_speed()
    run.summary |= {
        "status": status,
        "error": str(error) or type(error).__name__,
        "differences": run.checkpoints.differences(),
    }
    # A full disk may be the very cause, and must not hide it.
    with suppress(OSError, CannotWrite):
        if run.records.tracker is not None:
            run.records.tracker.finish(run.summary, run.records.timeline)
        elif run.peers.rank == 0:
            write_summary(run.job.run_dir, run.summary)
    if isinstance(error, SharedError):
        # The launcher ends all ranks when one fails, so they wait for rank 0 to write this down.
        run.peers.gather(None)
        run.checkpoints.close()
        run.engine.close()
        run.peers.close()
    elif isinstance(error, Exception):
        # The process is about to end, and would take a half-written checkpoint of a good step with it.
        with suppress(Exception):
            run.checkpoints.wait()
