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
from colo.checkpoint.shards import Piece, ShardReader, pieces_of, write_pieces
from colo.errors import ColoError
from colo.peers import Peers, SharedError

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
        state = {f"{_OPTIMIZER}{name}/{key}": shard for (name, key), shard in engine.optimizer_shards().items()}
        pieces = list(pieces_of({**engine.shards(), **state}))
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
        path = folder.checkpoint_path(self._root, content["step"])
        partial = folder.partial_path(path)

        def failure(error: OSError) -> SharedError:
            if peers.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            survivor = f"{self.latest} is whole" if self.latest else "There is no earlier checkpoint"
            return SharedError(
                f"The checkpoint of step {content['step']} could not be saved: {error.filename or partial}: "
                f"{error.strerror}. {survivor}. Free some space or fix the folder, then run again in the same folder."
            )

        def finish(files: dict[str, dict[str, int]]) -> None:
            try:
                self._engine.plan.save(partial / "plan.json")
                folder.sync(partial / "plan.json")
                folder.commit(path, content, files | folder.describe_files(partial, [".metadata", "plan.json"]))
                folder.prune(self._root, content["step"], self._settings.keep)
            except OSError as error:
                raise failure(error) from None

        peers.on_first(lambda: folder.remove_leftovers(self._root))
        try:
            names = write_pieces(pieces, partial, peers)
        except OSError as error:
            raise failure(error) from None
        finally:
            pieces.clear()
        described = peers.gather(folder.describe_files(partial, names))
        peers.on_first(lambda: finish({name: entry for files in described for name, entry in files.items()}))
        self.latest = path
