"""Compares what the engine did in a step with the plain model, and says what differs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.job.check.plain import PlainModel
from colo.job.job import Job
from colo.precision import FP32
from colo.tracking.files import write_json


def _largest(tensor: Tensor) -> float:
    if tensor.numel() == 0:
        return 0.0
    return float(tensor.abs().max())


def _root_mean_square(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / math.sqrt(max(tensor.numel(), 1))


@dataclass(frozen=True)
class _ErrorBounds:
    """The largest errors that rounding explains, as shares of the value."""

    loss: float
    grad_norm: float
    gradient: float  # of that gradient's scale: an absolute bound would pass any small gradient
    size: Callable[[Tensor], float]  # of a gradient, and of its error


_FP32 = _ErrorBounds(loss=1e-5, grad_norm=1e-4, gradient=1e-3, size=_largest)
# In a pretrained model, bf16 alone moves single elements by over a tenth of the largest, so the whole is measured.
_BF16 = _ErrorBounds(loss=2e-2, grad_norm=0.05, gradient=0.2, size=_root_mean_square)
_LOSS_FLOOR = 2e-5  # an absolute error that the loss may have on top of its share
# Both optimizers are given the same fp32 gradients, so this holds in any precision.
_UPDATE_BOUND = 1e-3
_MUON_UPDATE_BOUND = 0.2  # its iteration runs in bf16, and magnifies one flipped bit of the gradient


@dataclass(frozen=True)
class CheckedStep:
    """A step's batch, and what the engine made of it."""

    number: int
    batch: dict[str, Tensor]
    loss: float
    grad_norm: float


class Referee:
    """Holds the engine to the plain model, and raises ColoError at the first difference.

    For each step call `take_weights`, `compare_backward` and `compare_update`, in that order. Each takes the engine's
    whole tensors as `(name, tensor)` pairs, and holds one at a time. Comparisons are written as `not error <= bound`,
    so that a NaN fails them.
    """

    def __init__(self, job: Job, plain: PlainModel) -> None:
        self._job = job
        self._plain = plain
        self._is_fp32 = isinstance(job.setup.precision, FP32) and not job.setup.parallel.reduce_in_bf16
        self._bounds = _FP32 if self._is_fp32 else _BF16
        self._steps: list[dict[str, Any]] = []  # the figures of each step that has passed, for check.json
        self._update_sizes: dict[str, float] = {}  # the most that the plain optimizer moved each weight by

    @torch.no_grad()
    def take_weights(self, step: CheckedStep, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Give the plain model the engine's weights and buffers. At the first step the weights must be its own."""
        plain = self._plain
        missing = dict.fromkeys(plain.parameters)  # a set that keeps its order
        for name, value in tensors:
            if name in plain.buffers:
                plain.buffers[name].copy_(value)
            elif name in plain.parameters:
                if step.number == 1 and not self._starts_alike(name, value):
                    raise self._differs(step, f"{name} starts from other values")
                plain.set_weight(name, value)
                del missing[name]
        if missing:
            raise self._differs(step, f"the engine has no weight {next(iter(missing))}")

    def compare_backward(self, step: CheckedStep, gradients: Iterable[tuple[str, Tensor | None]]) -> None:
        """Compare the loss and the gradients, and step the plain optimizer."""
        plain = self._plain
        loss = plain.backward(step.batch)
        sizes, norm = self._measure_plain_gradients()
        scales = _gradient_scales(sizes)
        if not math.isfinite(loss + norm):
            raise self._failed(
                f"Nothing can be checked: at step {step.number} the plain process itself has a loss of "
                f"{loss:.4g} and a gradient norm of {norm:.4g}. Lower optim.lr, or look at the model and data."
            )

        # Where the engine has no gradient, the error is all of the plain one.
        errors = {name: sizes[name] / scales[name] for name in plain.trained}
        self._update_sizes = dict.fromkeys(plain.trained, 0.0)
        for name, gradient in gradients:
            if name in errors and gradient is not None:
                errors[name] = self._bounds.size(gradient - plain.gradient(name)) / scales[name]
                # Adam would magnify the rounding in a gradient near zero, so both sides step from the engine's.
                before = plain.weight(name)
                plain.step(name, gradient, step.grad_norm)
                self._update_sizes[name] = _largest(before.sub_(plain.weight(name)))
        self._judge_backward(step, loss, norm, errors)

    def compare_update(self, step: CheckedStep, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Compare the updated weights, and print the step's line."""
        for name, updated in tensors:
            if name not in self._update_sizes:
                continue
            expected = self._plain.weight(name)
            update = self._update_sizes[name]
            error = _largest(updated - expected)
            rounding = 2 * torch.finfo(torch.float32).eps * _largest(expected)
            bound = _MUON_UPDATE_BOUND if name in self._plain.orthogonalized else _UPDATE_BOUND
            if not error <= bound * update + rounding:
                raise self._differs(step, f"the update of {name}, of up to {update:.2g}, is off by {error:.2g}")
        row = self._steps[-1]
        print(
            f"step {step.number}  loss {step.loss:.6f} (plain {row['plain_loss']:.6f})  "
            f"grad_norm {step.grad_norm:.6f} (plain {row['plain_grad_norm']:.6f})  "
            f"worst gradient error {row['gradient_error']:.1e} in {row['worst_parameter']}",
            flush=True,
        )

    def conclude(self) -> dict[str, Any]:
        """Announce that every step has passed. Returns what check.json holds."""
        print(
            f"The check passed: for {len(self._steps)} steps, the loss, all {len(self._plain.trained)} gradients and "
            f"the update match one plain process. Gradients may be off by {self._bounds.gradient:g} of their scale.",
            flush=True,
        )
        if not self._is_fp32:
            name, cure = self._job.setup.precision.name, "precision=fp32"
            if self._job.setup.parallel.reduce_in_bf16:
                name, cure = "a sum in bf16", "precision=fp32 parallel.reduce_in_bf16=false"
            print(f"The plain process is fp32, so {name} gets wide bounds. For the tight ones add {cure}.")
        return self._save("finished")

    def _measure_plain_gradients(self) -> tuple[dict[str, float], float]:
        """The size of each of the plain model's gradients, and their global norm."""
        sizes = {}
        squared_norm = 0.0
        for name in self._plain.trained:
            gradient = self._plain.gradient(name)
            sizes[name] = self._bounds.size(gradient)
            squared_norm += float(torch.linalg.vector_norm(gradient, dtype=torch.float64)) ** 2
        return sizes, math.sqrt(squared_norm)

    def _judge_backward(self, step: CheckedStep, loss: float, norm: float, errors: dict[str, float]) -> None:
        """`loss` and `norm` are the plain model's. The gradients are judged first, since they name a parameter."""
        bounds = self._bounds
        losses = f"{step.loss:.7g} against {loss:.7g}"
        for name, error in errors.items():
            if not error <= bounds.gradient:
                raise self._differs(
                    step,
                    f"the gradient of {name} is off by {error:.2g} of its scale, where rounding explains "
                    f"{bounds.gradient:g} (the loss is {losses})",
                )
        if not abs(step.loss - loss) <= bounds.loss * abs(loss) + _LOSS_FLOOR:
            raise self._differs(step, f"the loss is {losses}")
        if not abs(step.grad_norm - norm) <= bounds.grad_norm * norm:
            raise self._differs(step, f"the gradient norm is {step.grad_norm:.7g} against {norm:.7g}")
        worst = max(errors, key=errors.__getitem__)
        self._steps.append(
            {
                "step": step.number,
                "loss": step.loss,
                "plain_loss": loss,
                "grad_norm": step.grad_norm,
                "plain_grad_norm": norm,
                "gradient_error": errors[worst],
                "worst_parameter": worst,
            }
        )

    def _starts_alike(self, name: str, value: Tensor) -> bool:
        """A frozen matrix may keep only its 16 bits. It must then be the plain one's to within that rounding."""
        expected = self._plain.weight(name).to(value)
        dtype = self._job.setup.precision.dtype
        if name not in self._plain.trained and dtype.itemsize == 2 and torch.equal(value, value.to(dtype).to(value)):
            limits = torch.finfo(dtype)
            return torch.allclose(value, expected, rtol=limits.eps / 2, atol=limits.smallest_normal * limits.eps)
        return torch.allclose(value, expected, rtol=1e-5, atol=1e-8)

    def _differs(self, step: CheckedStep, what: str) -> ColoError:
        rerun = ""
        if not self._is_fp32:
            rerun = f" To rule out {self._job.setup.precision.name}'s rounding, add precision=fp32."
        notices = "".join(f"\n{notice}" for notice in self._plain.notices)
        return self._failed(
            f"The check failed at step {step.number}: compared with one plain process, {what}.{rerun} "
            "A model cannot match if it mixes the rows of a batch, returns a loss that is not the mean over its "
            "targets, or draws random numbers in eval mode. If it does none of these, this layout is at fault: "
            f"use parallel=ddp, and report it.{notices}"
        )

    def _failed(self, message: str) -> ColoError:
        """The error to raise, which is also written to check.json."""
        self._save("failed", error=message)
        return ColoError(message)

    def _save(self, status: str, **more: str) -> dict[str, Any]:
        content = {"status": status, "gradient_bound": self._bounds.gradient, "steps": self._steps, **more}
        write_json(self._job.run_dir / "check.json", content)
        return content


def _gradient_scales(sizes: dict[str, float]) -> dict[str, float]:
    """What each gradient's error is measured against: its own size, unless that is tiny beside its neighbours'.

    Some gradients, such as that of attention's key bias, are zero in exact arithmetic and pure noise in practice.
    """
    largest_in_module: dict[str, float] = {}
    for name, size in sizes.items():
        module = name.rpartition(".")[0]
        largest_in_module[module] = max(largest_in_module.get(module, 0.0), size)
    floor = max(1e-5 * max(sizes.values()), torch.finfo(torch.float32).tiny)

    scales = {}
    for name, size in sizes.items():
        module = name.rpartition(".")[0]
        scales[name] = max(size, 0.1 * largest_in_module[module], floor)
    return scales
