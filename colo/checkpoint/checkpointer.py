"""Saving an engine's state, in the background where memory allows, and restoring it on any layout."""

from __future__ import annotations

import dataclasses
import logging
import shutil
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colo.checkpoint import folder
from colo.checkpoint.folder import Checkpoint
from colo.checkpoint.resume import Identity, nothing_whole
from colo.checkpoint.shards import Piece, ShardReader, Written, pieces_of, write_metadata, write_pieces
from colo.errors import ColoError
from colo.peers import Peers
from colo.tensor import LocalShard

if TYPE_CHECKING:
    from colo.engine import Engine

logger = logging.getLogger(__name__)

# Weights keep their bare names. No attribute path has a slash, so these keys cannot clash with one.
_OPTIMIZER = "optimizer/"


@dataclass(frozen=True)
class CheckpointSettings:
    """The `checkpoint.*` keys."""

    enabled: bool = True
    every: int | None = 500  # None or 0: only when the run ends or is stopped
    keep: int | None = 2  # None: all
    background: bool = True
    allow_changes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.every is not None and self.every < 0:
            raise ColoError(f"checkpoint.every={self.every} is negative. Use a number of steps, or 0 for none.")
        if self.keep is not None and self.keep < 1:
            raise ColoError(
                f"checkpoint.keep={self.keep} would keep nothing. "
                "Use 1 or more, null to keep all, or checkpoint.enabled=false."
            )
        keys = (self.allow_changes,) if isinstance(self.allow_changes, str) else tuple(self.allow_changes)
        object.__setattr__(self, "allow_changes", keys)


class Checkpointer:
    """One run's checkpoints. Every rank has one, and calls its methods at the same points."""

    def __init__(self, engine: Engine, run_dir: Path, settings: CheckpointSettings, identity: Identity, peers: Peers):
        self.latest: Path | None = None  # the newest checkpoint known to be whole
        self._engine = engine
        self._root = run_dir / "checkpoints"
        self._settings = settings
        self._identity = identity
        self._peers = peers
        self._saved_step: int | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="colo-checkpoint")
        self._thread_peers: Peers | None = None
        self._pending: Future[None] | None = None

    def restore(self, candidates: list[Checkpoint]) -> Checkpoint | None:
        """Loads the first candidate whose checksums hold, and returns it."""
        damage: list[str] = []
        for checkpoint in candidates:
            found = self._peers.gather(checkpoint.damage(self._peers.rank, self._peers.size))
            if any(found):
                damage.append(next(filter(None, found)))
                continue
            for problem in damage:
                logger.warning("Skipping a damaged checkpoint: %s.", problem)
            self._load(checkpoint)
            self.latest, self._saved_step = checkpoint.path, checkpoint.step
            return checkpoint
        if damage:
            raise nothing_whole(damage)
        return None

    def due(self, step: int) -> bool:
        every = self._settings.every
        return self._settings.enabled and bool(every and step % every == 0)

    def save(self, progress: dict[str, Any], *, background: bool = False) -> None:
        """Saves the engine with the loop's `progress`. Only a background save makes a copy of the state."""
        self.wait()
        engine = self._engine
        if not self._settings.enabled or engine.steps == self._saved_step:
            return
        self._saved_step = engine.steps
        content = {"step": engine.steps, "progress": progress, "identity": dataclasses.asdict(self._identity)}
        pieces = list(pieces_of(self._shards_to_save()))
        # Offload means that the state does not fit in memory, so a copy of it would not either.
        if background and self._settings.background and engine.setup.offload is None:
            self._thread_peers = self._thread_peers or Peers(own_group=True)
            copies = [piece.copied() for piece in pieces]
            self._pending = self._thread.submit(self._write, copies, content, self._thread_peers)
        else:
            self._write(pieces, content, self._peers)

    @property
    def up_to_date(self) -> bool:
        """Whether this run's own folder has a whole checkpoint of the engine's present step."""
        return self.latest == folder.checkpoint_path(self._root, self._engine.steps)

    @property
    def failed(self) -> bool:
        """Whether a background save has failed, as far as this rank knows yet. `wait` raises its error."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()
        if self._thread_peers is not None:
            self._thread_peers.close()

    def _shards_to_save(self) -> dict[str, LocalShard]:
        """By stored key. A weight that several pipeline stages share is left to the first of them."""
        engine = self._engine
        owned = [(name, name, shard) for name, shard in engine.shards().items()]
        for (name, key), shard in engine.optimizer_shards().items():
            owned.append((name, f"{_OPTIMIZER}{name}/{key}", shard))
        shards = {}
        for name, stored, shard in owned:
            ranks = shard.spec.mesh.size  # of a stage for a weight, and of the whole mesh for a buffer
            if ranks == self._peers.size or self._peers.rank // ranks == engine.plan.holders(name)[0]:
                shards[stored] = shard
        return shards

    def _load(self, checkpoint: Checkpoint) -> None:
        reader = ShardReader(checkpoint.path)
        for name, shard in self._engine.shards().items():
            reader.read_into(name, shard)
        saved = {}
        for stored, tensor in reader.tensors.items():
            if stored.startswith(_OPTIMIZER):
                name, key = stored.removeprefix(_OPTIMIZER).rsplit("/", 1)
                saved[name, key] = tuple(tensor.size), tensor.properties.dtype
        for (name, key), shard in self._engine.optimizer_shards(saved).items():
            reader.read_into(f"{_OPTIMIZER}{name}/{key}", shard)
        self._engine.steps = checkpoint.step

    def _write(self, pieces: list[Piece], content: dict[str, Any], peers: Peers) -> None:
        """Each rank writes its files and sends rank 0 one message about them. Only the outcome comes back."""
        path = folder.checkpoint_path(self._root, content["step"])
        peers.on_first(lambda: folder.remove_leftovers(self._root))
        outcome: Written | str
        try:
            outcome = write_pieces(pieces, folder.partial_path(path), peers.rank)
        except OSError as error:
            outcome = _describe(error, path)
        except Exception as error:  # the other ranks must hear of it, or they would wait for this one
            outcome = f"rank {peers.rank} failed with {error!r}"
        pieces.clear()
        outcomes = peers.gather_on_first(outcome)
        peers.on_first(lambda: self._commit(path, content, outcomes))
        self.latest = path

    def _commit(self, path: Path, content: dict[str, Any], outcomes: list[Written | str]) -> None:
        """On rank 0. `outcomes` holds what each rank wrote, or why it could not."""
        partial = folder.partial_path(path)
        written, files = [], {}
        for outcome in outcomes:
            if isinstance(outcome, str):
                raise self._abandon(partial, content["step"], outcome)
            written.append(outcome)
            files.update(outcome.files)
        try:
            write_metadata(partial, written)
            self._engine.plan.save(partial / "plan.json")
            folder.sync(partial / "plan.json")
            folder.commit(path, content, files | folder.describe_files(partial, [".metadata", "plan.json"]))
            folder.prune(self._root, content["step"], self._settings.keep)
        except OSError as error:
            raise self._abandon(partial, content["step"], _describe(error, path)) from None

    def _abandon(self, partial: Path, step: int, reason: str) -> ColoError:
        shutil.rmtree(partial, ignore_errors=True)
        survivor = f"{self.latest} is whole" if self.latest else "There is no earlier checkpoint"
        return ColoError(
            f"The checkpoint of step {step} could not be saved: {reason}. {survivor}. "
            "Free some space or fix the folder, then run again in the same folder."
        )


def _describe(error: OSError, path: Path) -> str:
    return f"{error.filename or folder.partial_path(path)}: {error.strerror}"
