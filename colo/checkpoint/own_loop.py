"""`Engine.save` and `Engine.load`: the trainer's checkpoints, for a loop of the user's own."""

from __future__ import annotations

import json
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colo.checkpoint.checkpointer import Checkpointer, CheckpointSettings
from colo.checkpoint.folder import Checkpoint
from colo.checkpoint.resume import RunIdentity, checkpoints_at
from colo.checkpoint.shards import ShardReader
from colo.comm.peers import Peers
from colo.errors import ColoError

if TYPE_CHECKING:
    from colo.engine import Engine


def save(engine: Engine, folder: Path, state: dict[str, Any], keep: int | None) -> Path:
    """Collective. Returns the checkpoint's own folder."""
    try:
        progress = {"state": json.loads(json.dumps(state))}
    except (TypeError, ValueError) as error:
        raise ColoError(f"`state` must be what JSON can hold: {error}. Use .tolist() on a tensor.") from None
    if engine.loss_scale:
        progress["loss_scale"] = engine.loss_scale.state_dict()
    with closing(Checkpointer(engine, folder, CheckpointSettings(keep=keep), _identity(engine), Peers())) as writer:
        writer.save(progress)
    assert writer.latest is not None
    return writer.latest


def load(engine: Engine, folder: Path) -> dict[str, Any]:
    """Collective. Returns the `state` that was saved."""
    peers = Peers()
    candidates = peers.on_first(lambda: _fitting_checkpoints(engine, folder))
    with closing(Checkpointer(engine, folder, CheckpointSettings(), _identity(engine), peers)) as reader:
        checkpoint = reader.restore(candidates)
    assert checkpoint is not None
    progress = checkpoint.manifest["progress"]
    if engine.loss_scale and "loss_scale" in progress:
        engine.loss_scale.load_state_dict(progress["loss_scale"])
    return progress.get("state", {})


def _identity(engine: Engine) -> RunIdentity:
    """There is no config. A run that starts from this checkpoint needs only to know how to fold its weights."""
    config: dict[str, Any] = {"seed": engine.setup.seed}
    if reparam := engine.setup.reparam:
        settings = {key: value for key, value in vars(reparam).items() if isinstance(value, int | float)}
        config["reparam"] = {"_target_": f"{type(reparam).__module__}.{type(reparam).__name__}", **settings}
    model = {"optimizer": type(engine.optimizer).__name__} if engine.optimizer else {}
    return RunIdentity(config, model, {})


def _fitting_checkpoints(engine: Engine, folder: Path) -> list[Checkpoint]:
    """Newest first. Names and shapes are compared before anything is loaded, so a refusal changes nothing."""
    checkpoints = checkpoints_at(folder)
    newest = checkpoints[0]
    inventory = engine.internals.inventory
    wanted = {name: inventory.weights[name].shape for name in inventory.saved_weights}
    wanted |= {name: inventory.buffers[name].shape for name in inventory.saved_buffers}
    for name in newest.manifest.get("left_out", ()):
        wanted.pop(name, None)
    saved = {key: tuple(each.size) for key, each in ShardReader(newest.path).tensors.items() if "/" not in key}
    for name in sorted(wanted.keys() | saved.keys()):
        if wanted.get(name) != saved.get(name):
            ours, theirs = wanted.get(name, "absent"), saved.get(name, "absent")
            raise ColoError(f"{name} is {ours} in the model, but {theirs} in {newest.path}.")

    identity = newest.manifest["identity"]
    before = identity["model"].get("optimizer") or identity["config"].get("optim", {}).get("_target_", "")
    now = type(engine.optimizer).__name__
    if engine.optimizer and before and before.rpartition(".")[2] not in now:
        raise ColoError(f"{newest.path} holds the state of {before}, and this engine's optimizer is {now}.")
    return checkpoints
