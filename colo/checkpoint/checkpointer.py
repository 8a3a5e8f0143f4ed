"""Saving an engine's state, in the background where memory allows, and restoring it on any layout.

A save has three steps. Each rank writes its own pieces into `step-N.partial`, and sends rank 0 a list of them. Rank 0
adds the index, the plan and the manifest, and renames the folder. Then all ranks hear whether that worked.

Tensors are saved under the model's own names, with their places in the whole tensor. Nothing in a checkpoint depends on
the layout, so a restoring rank just reads the parts that overlap its own shards.
"""

from __future__ import annotations

import dataclasses
import logging
import pickle
import shutil
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from colo.checkpoint import folder
from colo.checkpoint.folder import Checkpoint
from colo.checkpoint.left_out import require_same_base, weights_to_leave_out
from colo.checkpoint.resume import RunIdentity, nothing_whole
from colo.checkpoint.shards import PieceToWrite, ShardReader, WrittenPieces, pieces_of, write_metadata, write_pieces
from colo.comm.peers import Peers
from colo.errors import ColoError
from colo.tensor import LocalShard

if TYPE_CHECKING:
    from colo.engine import Engine
    from colo.engine.optimizer_state import Values

logger = logging.getLogger(__name__)

# Weights keep their bare names. No attribute path has a slash, so these keys cannot clash with one.
_OPTIMIZER = "optimizer/"
_AVERAGE = "average/"
# The optimizer's state apart from its tensors. A checkpoint of the first release has no such file.
_OPTIMIZER_VALUES = "optimizer.pickle"


@dataclass(frozen=True)
class CheckpointSettings:
    """The `checkpoint.*` keys.

    `background` writes periodic checkpoints from a copy while training goes on. `allow_changes` lists the config keys
    that may differ from those of the checkpoint that the run resumes from.
    """

    enabled: bool = True
    every: int | None = 500  # None or 0: only when the run ends or is stopped
    keep: int | None = 2  # None: all
    background: bool = True
    allow_changes: Sequence[str] = ()
    best: str | None = None  # a validation figure, such as val_loss

    def __post_init__(self) -> None:
        if self.every is not None and self.every < 0:
            raise ColoError(f"checkpoint.every={self.every} is negative. Use a number of steps, or 0 for none.")
        if self.keep is not None and self.keep < 1:
            raise ColoError(
                f"checkpoint.keep={self.keep} would keep nothing. "
                "Use 1 or more, null to keep all, or checkpoint.enabled=false."
            )
        keys = self.allow_changes
        if isinstance(keys, str):
            keys = [keys]
        object.__setattr__(self, "allow_changes", tuple(keys))


@dataclass
class _StateToSave:
    """What one rank has to save for one step."""

    manifest: dict[str, Any]
    pieces: list[PieceToWrite]
    optimizer_values: Values
    prunes: bool  # whether older checkpoints are removed afterwards


class _RankReport(NamedTuple):
    """What a rank tells rank 0 once its files are written."""

    written: WrittenPieces
    optimizer_values: Values


class Checkpointer:
    """One run's checkpoints. Every rank has one, and calls its methods at the same points."""

    def __init__(
        self, engine: Engine, run_dir: Path, settings: CheckpointSettings, identity: RunIdentity, peers: Peers
    ):
        self.latest: Path | None = None  # the newest checkpoint known to be whole
        self._engine = engine
        self._root = run_dir / "checkpoints"
        self._settings = settings
        self._identity = identity
        self._peers = peers
        self._saved_step: int | None = None  # of the latest save, which may still be under way
        self._inherited_differences: list[str] = []
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="colo-checkpoint")
        # The background thread talks over a group of its own, or its messages would cross the training loop's.
        self._thread_peers: Peers | None = None
        self._pending: Future[None] | None = None

    def restore(self, candidates: list[Checkpoint]) -> Checkpoint | None:
        """Loads the first candidate whose checksums hold, and returns it.

        Returns None if there is no candidate, and refuses to start afresh if there are some but all are damaged. An
        engine with no optimizer gets only the weights, or their average if the checkpoint has one.
        """
        damage: list[str] = []
        for checkpoint in candidates:
            # Each rank checks a share of the files.
            findings = self._peers.gather(checkpoint.damage(self._peers.rank, self._peers.size))
            problems = [problem for problem in findings if problem is not None]
            if problems:
                damage.append(problems[0])
                continue
            for problem in damage:
                logger.warning("Skipping a damaged checkpoint: %s.", problem)
            self._load(checkpoint)
            self.latest = checkpoint.path
            self._saved_step = checkpoint.step
            self._inherited_differences = checkpoint.manifest.get("differences", [])
            return checkpoint
        if damage:
            raise nothing_whole(damage)
        return None

    def differences(self) -> list[str]:
        """The warnings so far of how the run differs from one device, with those of the runs that it continues."""
        engine = self._engine
        found = self._inherited_differences + engine.differences + engine.internals.optimizer_state.differences
        return list(dict.fromkeys(found))

    def due(self, step: int) -> bool:
        """Whether `checkpoint.every` asks for a save after this step."""
        every = self._settings.every
        return self._settings.enabled and bool(every and step % every == 0)

    def save(self, progress: dict[str, Any], *, background: bool = False, prune: bool = True) -> None:
        """Saves the engine with the loop's `progress`. Only a background save makes a copy of the state.

        Without `prune`, no older checkpoint is removed, whatever `checkpoint.keep` says.
        """
        self.wait()
        engine = self._engine
        if not self._settings.enabled or engine.steps == self._saved_step:
            return
        self._saved_step = engine.steps
        shards = self._shards_to_save()
        left_out = weights_to_leave_out(engine, self._peers)
        pieces = list(pieces_of({key: shard for key, shard in shards.items() if key not in left_out}))
        optimizer_values = self._optimizer_values_to_save()
        manifest = {
            # An earlier release would miss the weights that are left out, and drop the average without a word.
            "format_version": 2 if left_out or engine.internals.updater.average else 1,
            "step": engine.steps,
            "left_out": list(left_out),
            "left_out_digests": left_out,
            "progress": progress,
            "identity": dataclasses.asdict(self._identity),
            "differences": self.differences(),  # last, since taking the optimizer's state apart may add one
        }
        state = _StateToSave(manifest, pieces, optimizer_values, prunes=prune)
        # Offload means that the state does not fit in memory, so a copy of it would not either.
        if background and self._settings.background and engine.setup.offload is None:
            self._thread_peers = self._thread_peers or Peers(own_group=True)
            state.pieces = [piece.copied() for piece in state.pieces]
            self._pending = self._thread.submit(self._write, state, self._thread_peers)
        else:
            self._write(state, self._peers)

    @property
    def up_to_date(self) -> bool:
        """Whether this run's own folder has a whole checkpoint of the engine's present step."""
        return self.latest == folder.checkpoint_path(self._root, self._engine.steps)

    @property
    def failed(self) -> bool:
        """Whether a background save has failed, as far as this rank knows yet. `wait` raises its error."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Returns once no background save is under way."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        """Finishes a background save, and ends its thread."""
        self.wait()
        self._thread.shutdown()
        if self._thread_peers is not None:
            self._thread_peers.close()

    def _shards_to_save(self) -> dict[str, LocalShard]:
        """This rank's weights, buffers, averages and optimizer tensors, by their keys in the checkpoint."""
        internals = self._engine.internals
        shards = {}
        for name, shard in self._engine.shards().items():
            if self._is_saved_here(name):
                shards[name] = shard
        average = internals.updater.average
        for name, weight in internals.sharded.weights.items():
            if average and weight.trainable and self._is_saved_here(name):
                key = f"{_AVERAGE}{name}"
                shards[key] = weight.view_of(average.of(weight))
                if average.is_swapped_in:
                    shards[name], shards[key] = shards[key], shards[name]
        for (name, key), shard in self._engine.optimizer_shards().items():
            if self._is_saved_here(name) and internals.optimizer_state.is_saved_here(name):
                shards[f"{_OPTIMIZER}{name}/{key}"] = shard
        return shards

    def _is_saved_here(self, name: str) -> bool:
        """Whether this rank's pipeline stage saves the tensor. A weight that stages share is left to the first."""
        plan = self._engine.plan
        if name not in plan.entries:
            return True  # all ranks have each buffer
        return self._peers.rank // plan.stage_mesh.size == plan.holders(name)[0]

    def _optimizer_values_to_save(self) -> Values:
        """The first rank of a stage speaks for it, since its share of a weight is never empty. So does any owner."""
        engine = self._engine
        if engine.optimizer is None:
            return {}
        is_first = self._peers.rank % engine.plan.stage_mesh.size == 0
        if is_first or self._peers.rank in engine.internals.updater.owners.values():
            return engine.internals.optimizer_state.values()
        return {}

    def _load(self, checkpoint: Checkpoint) -> None:
        """Each rank reads its own shards, whichever layout wrote them."""
        engine = self._engine
        require_same_base(engine, self._peers, checkpoint)
        reader = ShardReader(checkpoint.path)
        left_out = set(checkpoint.manifest.get("left_out", ()))
        for name, shard in engine.shards().items():
            if engine.optimizer is None and f"{_AVERAGE}{name}" in reader.tensors:
                reader.read_into(f"{_AVERAGE}{name}", shard)
            elif name not in left_out:
                reader.read_into(name, shard)
        if engine.optimizer is not None:
            self._load_average(reader)
            self._load_optimizer(checkpoint, reader)
        engine.steps = checkpoint.step

    def _load_average(self, reader: ShardReader) -> None:
        """An average that the checkpoint lacks starts from the restored weight."""
        internals = self._engine.internals
        average = internals.updater.average
        for name, weight in internals.sharded.weights.items():
            weight.average = None
            if average and weight.trainable and f"{_AVERAGE}{name}" in reader.tensors:
                reader.read_into(f"{_AVERAGE}{name}", weight.view_of(average.of(weight)))

    def _load_optimizer(self, checkpoint: Checkpoint, reader: ShardReader) -> None:
        """A new optimizer has no state yet, so its tensors are first made in the shapes that the checkpoint has."""
        engine = self._engine
        saved = {}
        for stored, tensor in reader.tensors.items():
            if stored.startswith(_OPTIMIZER):
                name, key = stored.removeprefix(_OPTIMIZER).rsplit("/", 1)
                saved[name, key] = tuple(tensor.size), tensor.properties.dtype
        for (name, key), shard in engine.optimizer_shards(saved).items():
            reader.read_into(f"{_OPTIMIZER}{name}/{key}", shard)

        if _OPTIMIZER_VALUES in checkpoint.manifest["files"]:
            values = pickle.loads((checkpoint.path / _OPTIMIZER_VALUES).read_bytes())
            engine.internals.optimizer_state.load_values(values, engine.device)
        elif not type(engine.optimizer).__module__.startswith("torch.optim."):
            # torch's own optimizers keep nothing but tensors.
            logger.warning(
                "%s is from a release that saved only the optimizer's tensors. If %s keeps other state, such as a "
                "count of steps, this run differs from an unbroken one.",
                checkpoint.path,
                type(engine.optimizer).__name__,
            )

    def _write(self, state: _StateToSave, peers: Peers) -> None:
        """Each rank writes its files and sends rank 0 one message about them. Only the outcome comes back."""
        path = folder.checkpoint_path(self._root, state.manifest["step"])
        peers.on_first(lambda: folder.remove_leftovers(self._root))
        outcome: _RankReport | str
        try:
            written = write_pieces(state.pieces, folder.partial_path(path), peers.rank)
            outcome = _RankReport(written, state.optimizer_values)
        except OSError as error:
            outcome = _describe(error, path)
        except Exception as error:  # the other ranks must hear of it, or they would wait for this one
            outcome = f"rank {peers.rank} failed with {error!r}"
        state.pieces.clear()
        outcomes = peers.gather_on_first(outcome)
        peers.on_first(lambda: self._commit(path, state, outcomes))
        self.latest = path

    def _commit(self, path: Path, state: _StateToSave, outcomes: list[_RankReport | str]) -> None:
        """On rank 0. `outcomes` holds what each rank wrote, or why it could not."""
        partial = folder.partial_path(path)
        step = state.manifest["step"]
        written = []
        files = {}  # the size and checksum of each, by name
        optimizer_values: Values = {}
        for outcome in outcomes:
            if isinstance(outcome, str):
                raise self._abandon(partial, step, outcome)
            written.append(outcome.written)
            files.update(outcome.written.files)
            optimizer_values = outcome.optimizer_values | optimizer_values  # the earlier stage has the last word
        try:
            write_metadata(partial, written)
            self._engine.plan.save(partial / "plan.json")
            (partial / _OPTIMIZER_VALUES).write_bytes(pickle.dumps(optimizer_values))
            folder.sync(partial / "plan.json")
            folder.sync(partial / _OPTIMIZER_VALUES)
            files |= folder.describe_files(partial, [".metadata", "plan.json", _OPTIMIZER_VALUES])
            folder.commit(path, state.manifest, files)
            folder.prune(self._root, step, self._settings.keep if state.prunes else None)
        except OSError as error:
            raise self._abandon(partial, step, _describe(error, path)) from None

    def _abandon(self, partial: Path, step: int, reason: str) -> ColoError:
        """Removes a save that has failed, and returns the error to raise."""
        shutil.rmtree(partial, ignore_errors=True)
        survivor = f"{self.latest} is whole" if self.latest else "There is no earlier checkpoint"
        return ColoError(
            f"The checkpoint of step {step} could not be saved: {reason}. {survivor}. "
            "Free some space or fix the folder, then run again in the same folder."
        )


def _describe(error: OSError, path: Path) -> str:
    """The file that could not be written, and what the system said."""
    return f"{error.filename or folder.partial_path(path)}: {error.strerror}"
