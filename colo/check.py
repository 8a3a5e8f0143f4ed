"""`mode=check`: a few steps of the user's model and layout, against one plain PyTorch process in fp32.

Rank 0 keeps the plain model. Each step compares the loss, every gradient, their norm and the update. The plain model
then takes the engine's weights, so that rounding does not compound and a difference is always one step's own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from colo.errors import ColoError
from colo.job import Ready
from colo.peers import Peers
from colo.precision import FP32
from colo.reparam import derived_weights
from colo.tracking.files import write_json


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _root_mean_square(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / math.sqrt(max(tensor.numel(), 1))


@dataclass(frozen=True)
class _Bounds:
    """The largest errors that rounding explains, as shares of the value."""

    loss: float
    grad_norm: float
    gradient: float  # of that gradient's scale: an absolute bound would pass any small gradient
    size: Callable[[torch.Tensor], float]  # of a gradient, and of its error


_FP32 = _Bounds(loss=1e-5, grad_norm=1e-4, gradient=1e-3, size=_largest)
# In a pretrained model, bf16 alone moves single elements by over a tenth of the largest, so the whole is measured.
_BF16 = _Bounds(loss=2e-2, grad_norm=0.05, gradient=0.2, size=_root_mean_square)
_LOSS_FLOOR = 2e-5
# Both optimizers are given the same fp32 gradients, so this holds in any precision.
_UPDATE_BOUND = 1e-3


def check(ready: Ready) -> dict[str, Any]:
    """Runs on every rank. Returns what check.json holds, or raises ColoError naming the first difference."""
    job, peers = ready.job, Peers()
    engine = ready.start_engine(ready.build_model())
    plain = _PlainModel(ready, engine.device) if peers.rank == 0 else None
    size = job.train.batch_size

    def whole(tensors: Iterable[tuple[str, torch.Tensor | None]]) -> dict[str, Any]:
        # Gathering is collective, but only rank 0 keeps what comes.
        return {name: None if value is None else value.to("cpu", copy=True) for name, value in tensors if plain}

    try:
        for step in range(1, job.train.check_steps + 1):
            batch = ready.corpus.train_batch((step - 1) * size, size)
            result = engine.backward(batch)
            weights, gradients = whole(engine.full_tensors()), whole(engine.full_gradients())
            engine.update()
            updated = whole(engine.full_tensors())
            seen = _Step(step, batch, float(result.loss), float(result.grad_norm), weights, gradients, updated)
            peers.on_first(partial(_PlainModel.compare, plain, seen))  # type: ignore[arg-type]
            del seen, weights, gradients, updated  # three copies of the model, before the next three are gathered
        return peers.on_first(lambda: plain.conclude() if plain else {})
    finally:
        engine.close()
        peers.close()


@dataclass(frozen=True)
class _Step:
    """What the engine did in one step."""

    number: int
    batch: dict[str, torch.Tensor]
    loss: float
    grad_norm: float
    weights: dict[str, torch.Tensor]  # before the update
    gradients: dict[str, torch.Tensor | None]
    updated: dict[str, torch.Tensor]


class _PlainModel:
    def __init__(self, ready: Ready, device: torch.device) -> None:
        self.job, self.device = ready.job, device
        self.exact = isinstance(self.job.setup.precision, FP32)
        self.bounds = _FP32 if self.exact else _BF16
        built = ready.build_model()
        self.model: nn.Module = built.module
        self.notices = built.notices()
        if built.weights is not None:
            _materialise(self.model, built.weights)
        if self.job.setup.reparam is not None:
            self.job.setup.reparam.apply(self.model, seed=self.job.setup.seed)
        self.model.to(device).eval()
        self.tensors = _tensors_by_saved_name(self.model)
        self.trained = {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}
        self.optimizer = self.job.optim(list(self.trained.items()))
        self.steps: list[dict[str, Any]] = []

    def compare(self, seen: _Step) -> None:
        try:
            self._take_weights(seen)
            self._compare_backward(seen)
            self._compare_update(seen)
        except ColoError as error:
            self._save("failed", error=str(error))
            raise
        row = self.steps[-1]
        print(
            f"step {seen.number}  loss {seen.loss:.6f} (plain {row['plain_loss']:.6f})  "
            f"grad_norm {seen.grad_norm:.6f} (plain {row['plain_grad_norm']:.6f})  "
            f"worst gradient error {row['gradient_error']:.1e} in {row['worst_parameter']}",
            flush=True,
        )

    def conclude(self) -> dict[str, Any]:
        print(
            f"The check passed: for {len(self.steps)} steps, the loss, all {len(self.trained)} gradients and the "
            f"update match one plain process. Gradients may be off by {self.bounds.gradient:g} of their scale.",
            flush=True,
        )
        if not self.exact:
            print("The plain process is fp32, so bf16 gets wide bounds. For the tight ones add precision=fp32.")
        return self._save("finished")

    @torch.no_grad()
    def _take_weights(self, seen: _Step) -> None:
        for name, tensor in self.tensors.items():
            if name not in seen.weights:
                if isinstance(tensor, nn.Parameter):
                    raise self._differs(seen, f"the engine has no weight {name}")
                continue
            weight = seen.weights[name].to(self.device)
            starting = seen.number == 1 and isinstance(tensor, nn.Parameter)
            if starting and not torch.allclose(weight, tensor.to(weight.dtype), rtol=1e-5, atol=1e-8):
                raise self._differs(seen, f"{name} starts from other values")
            # bf16 computes with rounded matrices. Small updates are not in those yet, which is no fault of a layout's.
            rounded = not self.exact and isinstance(tensor, nn.Parameter) and tensor.ndim >= 2
            tensor.copy_(weight.bfloat16() if rounded else weight)

    def _compare_backward(self, seen: _Step) -> None:
        self.model.zero_grad()
        output = self.model(**{key: value.to(self.device) for key, value in seen.batch.items()})
        loss = output if torch.is_tensor(output) else output["loss"] if isinstance(output, Mapping) else output.loss
        loss.backward()
        expected = {name: _dense(weight.grad, weight) for name, weight in self.trained.items()}
        scales, errors = _scales({name: self.bounds.size(value) for name, value in expected.items()}), {}
        norm = math.sqrt(sum(float(gradient.double().square().sum()) for gradient in expected.values()))
        if not math.isfinite(loss.item() + norm):
            raise ColoError(
                f"Nothing can be checked: at step {seen.number} the plain process itself has a loss of "
                f"{loss.item():.4g} and a gradient norm of {norm:.4g}. Lower optim.lr, or look at the model and data."
            )
        losses = f"{seen.loss:.7g} against {loss.item():.7g}"
        for name, gradient in expected.items():
            errors[name] = self.bounds.size(_dense(seen.gradients.get(name), gradient) - gradient) / scales[name]
            if not errors[name] <= self.bounds.gradient:
                raise self._differs(
                    seen,
                    f"the gradient of {name} is off by {errors[name]:.2g} of its scale, where rounding explains "
                    f"{self.bounds.gradient:g} (the loss is {losses})",
                )
        if not abs(seen.loss - loss.item()) <= self.bounds.loss * abs(loss.item()) + _LOSS_FLOOR:
            raise self._differs(seen, f"the loss is {losses}")
        if not abs(seen.grad_norm - norm) <= self.bounds.grad_norm * norm:
            raise self._differs(seen, f"the gradient norm is {seen.grad_norm:.7g} against {norm:.7g}")
        worst = max(errors, key=errors.__getitem__)
        self.steps.append(
            {
                "step": seen.number,
                "loss": seen.loss,
                "plain_loss": loss.item(),
                "grad_norm": seen.grad_norm,
                "plain_grad_norm": norm,
                "gradient_error": errors[worst],
                "worst_parameter": worst,
            }
        )

    @torch.no_grad()
    def _compare_update(self, seen: _Step) -> None:
        # Adam would magnify the rounding in a gradient near zero, so both sides step from the engine's gradients.
        for name, weight in self.trained.items():
            weight.copy_(seen.weights[name])
            gradient = seen.gradients.get(name)
            weight.grad = None if gradient is None else gradient.to(weight)
        if self.job.setup.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(
                self.trained.values(), self.job.setup.clip_norm, torch.tensor(seen.grad_norm)
            )
        self.optimizer.step()
        for name, weight in self.trained.items():
            expected = weight.cpu()
            update = _largest(expected - seen.weights[name])
            error = _largest(seen.updated[name] - expected)
            if not error <= _UPDATE_BOUND * update + 2 * torch.finfo(torch.float32).eps * _largest(expected):
                raise self._differs(seen, f"the update of {name}, of up to {update:.2g}, is off by {error:.2g}")

    def _differs(self, seen: _Step, what: str) -> ColoError:
        rerun = "" if self.exact else " To rule out bf16's rounding, add precision=fp32."
        notices = "".join(f"\n{notice}" for notice in self.notices)
        return ColoError(
            f"The check failed at step {seen.number}: compared with one plain process, {what}.{rerun} "
            "A model cannot match if it mixes the rows of a batch, returns a loss that is not the mean over its "
            "targets, or draws random numbers in eval mode. If it does none of these, this layout is at fault: "
            f"use parallel=ddp, and report it.{notices}"
        )

    def _save(self, status: str, **more: str) -> dict[str, Any]:
        content = {"status": status, "gradient_bound": self.bounds.gradient, "steps": self.steps, **more}
        self.job.run_dir.mkdir(parents=True, exist_ok=True)
        write_json(self.job.run_dir / "check.json", content)
        return content


def _scales(own: dict[str, float]) -> dict[str, float]:
    """Each gradient's own size, raised towards its neighbours' where it is no more than their rounding.

    Some gradients, such as that of attention's key bias, are zero in exact arithmetic and pure noise in practice.
    """
    in_module: dict[str, float] = {}
    for name, size in own.items():
        module = name.rpartition(".")[0]
        in_module[module] = max(in_module.get(module, 0.0), size)
    floor = max(1e-5 * max(own.values()), torch.finfo(torch.float32).tiny)
    return {name: max(size, 0.1 * in_module[name.rpartition(".")[0]], floor) for name, size in own.items()}


def _dense(gradient: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    return torch.zeros(like.shape) if gradient is None else gradient.to_dense().cpu()


def _materialise(model: nn.Module, weights: Callable[[str], torch.Tensor]) -> None:
    real = {id(meta): nn.Parameter(weights(name), meta.requires_grad) for name, meta in model.named_parameters()}
    owners = [
        (module, name, id(meta))
        for module in model.modules()
        for name, meta in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    for module, name, key in owners:
        setattr(module, name, real[key])


def _tensors_by_saved_name(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers under the engine's names, in which a reparameterization's are `<weight>.<part>`."""
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    renamed = {
        path: f"{weight}.{part}"
        for weight, derived in derived_weights(model).items()
        for part, path in derived.parts.items()
    }
    return {renamed.get(path, path): tensor for path, tensor in tensors.items()}
