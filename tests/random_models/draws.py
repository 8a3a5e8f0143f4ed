"""Draw a small model, its batches and a layout from a seed, and train it with colo and with plain PyTorch."""

import logging
import random
import tempfile
import warnings
from dataclasses import dataclass

import torch
from torch import nn

import colo
from colo.parallel import DiskOffload
from colo.precision import BF16
from tests.parity import close, start
from tests.random_models.idioms import BLOCKS, CLASSES, LOSSES


class Model(nn.Module):
    def __init__(self, draw):
        super().__init__()
        torch.manual_seed(draw.seed)
        self.embed, self.head = nn.Embedding(CLASSES, draw.width), nn.Linear(draw.width, CLASSES)
        self.blocks = nn.ModuleList(BLOCKS[name](draw.width) for name in draw.blocks)
        self.loss = LOSSES[draw.loss]
        if draw.tied:
            self.embed.weight = self.head.weight

    def forward(self, ids, mask, labels, scales):
        first = self.embed(ids)
        x = first * scales.mean()
        for block in self.blocks:
            x = block(x * 1, mask)
        return self.loss(self.head(x + first), labels, mask)

    def between_steps(self, step):
        for block in self.blocks:
            if hasattr(block, "between_steps"):
                block.between_steps(step)


@dataclass
class Draw:
    seed: int
    width: int
    blocks: list[str]
    loss: str
    tied: bool
    shapes: list[tuple[int, int]]
    settings: dict

    @classmethod
    def of(cls, seed):
        choose = random.Random(seed)
        # Half of the models are ordinary throughout, and so must match with no excuse.
        ordinary = choose.random() < 0.5
        blocks = [name for name, kind in BLOCKS.items() if not (ordinary and kind.limits)]
        losses = [name for name, kind in LOSSES.items() if not (kind.limits and (ordinary or seed % 2))]
        shapes = [(choose.randint(6, 8), choose.randint(5, 8))]
        shapes += [(choose.choice([1, 2, 3, 4, 4, 7]), choose.choice([1, 2, 4, 5, 8])) for _ in range(2)]
        model = choose.choice([6, 8]), choose.choices(blocks, k=choose.randint(1, 3)), choose.choice(losses)
        return cls(seed, *model, choose.random() < 0.3, shapes, _layout(choose))

    @property
    def ranks(self):
        return colo.Mesh.parse(self.settings["mesh"]).size

    @property
    def limits(self):
        return LOSSES[self.loss].limits.union(*(BLOCKS[name].limits for name in self.blocks))

    def batches(self):
        generator = torch.Generator().manual_seed(self.seed)
        for rows, length in self.shapes:
            rows = max(rows, 2) if "rows" in self.limits else rows
            length = max(length, 2) if "rows" in self.limits else length
            ids, labels = torch.randint(CLASSES, (2, rows, length), generator=generator)
            labels[:, 0] %= CLASSES - 1  # every row has a target under each loss
            mask = (torch.arange(length) < torch.randint(1, length + 1, (rows, 1), generator=generator)).float()
            # As many scales as a later batch may have rows.
            scales = torch.tensor([0.25, 0.5, 1.25, 2.0])
            yield {"ids": ids, "mask": mask, "labels": labels.masked_fill(mask == 0, -100), "scales": scales}


def _layout(choose):
    mesh = choose.choices(["1", "2", "3", "2x2"], [2, 14, 1, 2])[0]
    settings = {"mesh": mesh, "parallel": choose.choices(["auto", "tp", "ddp", "zero", "fsdp"], [3, 2, 3, 4, 3])[0]}
    if mesh == "1" and settings["parallel"] == "tp":
        settings["parallel"] = "auto"
    if mesh in ("2", "2x2") and choose.random() < 0.15:
        settings["pipeline"] = choose.choice(["gpipe", "1f1b"])
        settings["parallel"] = choose.choice(["auto", "ddp", "zero"] + ["tp"] * (mesh == "2x2"))
    if settings.get("pipeline") or choose.random() < 0.3:
        settings["micro_batches"] = choose.choice([2, 3])
    if settings["parallel"] != "fsdp" and choose.random() < 0.1:
        settings["offload"] = choose.choice(["host", "disk"])
    if choose.random() < 0.15:
        settings["precision"] = choose.choice(["bf16", "bf16_master", BF16(native=True)])
    return settings | {"recompute": choose.random() < 0.3, "clip_norm": choose.choice([None, 0.3])}


def _sgd(named):
    return torch.optim.SGD([weight for _, weight in named], lr=0.05, momentum=0.5)


def _train_plainly(draw):
    """Each step's loss and gradients, then the final state, then the loss in evaluation."""
    model, results = Model(draw), {}
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    optimizer = _sgd(trained)
    for step, batch in enumerate(draw.batches()):
        optimizer.zero_grad()
        loss = model(**batch)
        loss.backward()
        results[f"loss {step}"] = loss.detach()
        for name, weight in trained:
            if weight.grad is not None:
                weight.grad = weight.grad.to_dense()
                results[f"gradient {step} of {name}"] = weight.grad.clone()
        nn.utils.clip_grad_norm_(model.parameters(), draw.settings["clip_norm"] or float("inf"))
        optimizer.step()
        model.between_steps(step)
    results |= {f"final {name}": value.clone() for name, value in model.state_dict().items()}
    with torch.no_grad():
        results["evaluation"] = model.eval()(**batch)
    return results


def _train(draw, engine):
    results = {}
    for step, batch in enumerate(draw.batches()):
        results[f"loss {step}"] = engine.backward(batch).loss
        for name, gradient in engine.full_gradients():
            if gradient is not None:
                results[f"gradient {step} of {name}"] = gradient
        engine.update()
        engine.model.between_steps(step)
    results |= {f"final {name}": value for name, value in engine.state_dict().items()}
    results["evaluation"] = torch.tensor(engine.evaluate(batch).loss)
    return results


def _assert_close_in_16_bits(found, wanted):
    names = [name for name in wanted if name.startswith("gradient 0")]
    ours, theirs = (torch.cat([side[name].flatten() for name in names]) for side in (found, wanted))
    # Rounding moves a gradient by about a percent, and by more where it tips a maximum or a clamp.
    assert (ours - theirs).norm() < 0.15 * theirs.norm(), f"gradient off by {(ours - theirs).norm() / theirs.norm()}"
    close(found["loss 0"], wanted["loss 0"], "loss", rtol=0.03, atol=0.01)


def _may_refuse(draw):
    settings, limits = draw.settings, draw.limits
    needs_graph = settings["parallel"] == "tp" or "pipeline" in settings
    return bool(
        (needs_graph and "graph" in limits)
        or "weights" in limits
        or ("16 bits" in limits and "precision" in settings)
        or (settings["parallel"] == "fsdp" and "fsdp" in limits)
        or (settings["parallel"] == "fsdp" and "precision" in settings and "fsdp in 16 bits" in limits)
    )


def verdict(draw):
    """On each rank: "matches", "refused" by prepare, or "warned". Anything else raises."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
            return _verdict(draw, folder)
    finally:
        logging.disable(logging.NOTSET)


def _verdict(draw, folder):
    wanted, settings = _train_plainly(draw), dict(draw.settings)
    if settings.get("offload") == "disk":
        settings["offload"] = DiskOffload(path=folder)
    try:
        engine = start(Model(draw), next(draw.batches()), _sgd, targets="labels", **settings)
    except colo.ColoError:
        if not _may_refuse(draw):
            raise
        return "refused"
    found = _train(draw, engine)
    if engine.differences:
        assert "cut" in draw.limits, f"a false alarm: {engine.differences}"
        return "warned"
    if "precision" in settings:
        _assert_close_in_16_bits(found, wanted)
        return "matches"
    for name, value in wanted.items():
        close(found[name], value, name)
    return "matches"
