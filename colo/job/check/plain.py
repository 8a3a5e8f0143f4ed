"""The plain PyTorch model that the engine is compared with: unsplit, in fp32, and under the engine's names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from colo.engine.trained_weights import fit_optimizer, settle_weights
from colo.errors import ColoError
from colo.job.check.shelf import Shelf
from colo.job.check.streaming import placeholders, streamed
from colo.job.job import Ready
from colo.pipeline import batches
from colo.precision import FP32
from colo.reparam import derived_weights

_RESIDENT_BYTES = 2**30  # a model with more weights than this has them on its device only while an operator runs


class PlainModel:
    """The user's model, trained by a plain loop that takes one weight at a time.

    Its exact weights, gradients and optimizer state are on a `Shelf`, and are read and updated on the CPU. Only the
    forward and backward passes use the device, on copies of the weights. It runs in eval mode, so without dropout.
    """

    def __init__(self, ready: Ready, device: torch.device) -> None:
        self._job = ready.job
        self._device = device
        built = ready.build_model()
        self._model = built.module.eval()
        self.notices = built.notices()
        inventory = settle_weights(self._model, self._job.setup)
        self._make_optimizer = fit_optimizer(self._job.optim, self._model, inventory)
        self._shelf = Shelf(self._job.run_dir)

        self.parameters: dict[str, nn.Parameter] = _by_saved_name(self._model, self._model.named_parameters())
        self.trained = [name for name, parameter in self.parameters.items() if parameter.requires_grad]
        self._streams = sum(parameter.nbytes for parameter in self.parameters.values()) > _RESIDENT_BYTES
        self._place(_starting_values(self._model, built.weights, self._job.setup.seed))
        # Only now, because moving a model to a device replaces its buffers.
        self.buffers: dict[str, Tensor] = _by_saved_name(self._model, self._model.named_buffers())

        self._has_gradient: set[str] = set()
        self.orthogonalized: set[str] = set()  # the weights that Muon has stepped
        self._state_keys: dict[str, list[str]] = {}  # of each weight's optimizer state, such as "exp_avg"
        for name in self.trained:
            self.parameters[name].register_post_accumulate_grad_hook(functools.partial(self._shelve_gradient, name))

    def weight(self, name: str) -> Tensor:
        """A copy of the exact weight, on the CPU."""
        return self._shelf.get(("weight", name))

    def set_weight(self, name: str, value: Tensor) -> None:
        self._shelf.put(("weight", name), value.to(self.parameters[name].dtype))

    def gradient(self, name: str) -> Tensor:
        """The gradient from the latest `backward`. It is zeros for a weight that it did not reach."""
        if name not in self._has_gradient:
            return torch.zeros(self.parameters[name].shape)
        return self._shelf.get(("gradient", name))

    def backward(self, batch: Mapping[str, Tensor]) -> float:
        """Forward and backward on the whole batch at once. Returns the loss."""
        self._has_gradient.clear()
        try:
            with _without_tf32(), self._weights_on_device():
                output = batches.call(self._model, batches.to_device(batch, self._device))
                loss = _loss_of(output)
                del output  # the logits
                loss.backward()
        except torch.OutOfMemoryError as error:
            raise ColoError(
                "The plain process takes the whole batch at once, and one operator of it does not fit on the GPU. "
                f"Check with a smaller train.batch_size or data.seq_len. ({str(error)[:100]})"
            ) from None
        return loss.item()

    def step(self, name: str, gradient: Tensor | None, grad_norm: float) -> None:
        """Clip and apply one weight's gradient, with an optimizer that has only that weight."""
        if gradient is None:
            return
        weight = nn.Parameter(self.weight(name))
        weight.grad = gradient.to(weight.dtype)
        if self._job.setup.clip_norm is not None:
            nn.utils.clip_grads_with_norm_([weight], self._job.setup.clip_norm, torch.tensor(grad_norm))

        optimizer = self._make_optimizer([(name, weight)])
        for key in self._state_keys.get(name, ()):
            optimizer.state[weight][key] = self._shelf.get(("state", name, key))
        optimizer.step()
        if any(group.get("ns_steps") for group in optimizer.param_groups if group["params"]):
            self.orthogonalized.add(name)

        self._state_keys[name] = []
        for key, value in optimizer.state.pop(weight, {}).items():
            if value is not None:
                self._state_keys[name].append(key)
                self._shelf.put(("state", name, key), value)
        self.set_weight(name, weight)

    def close(self) -> None:
        self._shelf.close()

    def _place(self, starting_value: Callable[[str, Tensor], Tensor]) -> None:
        """Move the weights to the shelf, one at a time, and the rest of the model to the device."""
        stand_ins = placeholders(self.parameters, self._device) if self._streams else {}
        for name, parameter in self.parameters.items():
            self.set_weight(name, starting_value(name, parameter))
            data = stand_ins[name] if self._streams else self._load(name)
            if parameter.is_meta:
                # In place, so that every module which shares the parameter goes on sharing it.
                torch.utils.swap_tensors(parameter, nn.Parameter(data, parameter.requires_grad))
            else:
                parameter.data = data
        for name, buffer in _by_saved_name(self._model, self._model.named_buffers()).items():
            if buffer.is_meta:
                torch.utils.swap_tensors(buffer, starting_value(name, buffer).clone())
        self._model.to(self._device)

    def _load(self, name: str) -> Tensor:
        """The weight as the passes see it."""
        weight = self.weight(name).to(self._device)
        if isinstance(self._job.setup.precision, FP32) or weight.ndim < 2:
            return weight
        # The engine computes with rounded matrices. Small updates are not in those yet, which is no layout's fault.
        return weight.copy_(weight.to(self._job.setup.precision.dtype))

    def _weights_on_device(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the model computes with the shelf's current weights."""
        if self._streams:
            return streamed(self.parameters, self._load, self._job.run_dir)
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(self._load(name))
        return contextlib.nullcontext()

    def _shelve_gradient(self, name: str, parameter: Tensor) -> None:
        """Take a gradient off the device as soon as backward has made it."""
        assert parameter.grad is not None
        gradient = parameter.grad.to_dense().cpu()
        parameter.grad = None
        if name in self._has_gradient:  # a model that recomputes may run backward in several parts
            gradient += self.gradient(name)
        self._shelf.put(("gradient", name), gradient)
        self._has_gradient.add(name)


def _loss_of(output: Any) -> Tensor:
    if torch.is_tensor(output):
        return output
    if isinstance(output, Mapping):
        return output["loss"]
    return output.loss


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Make fp32 products exact within the block, and restore the switches afterwards.

    cuDNN rounds fp32 operands to 10 bits by default, and a model's code may have asked that of all products. torch has
    an older and a newer set of switches, and raises an error where they disagree. The older ones set both.
    """
    backends: Any = torch.backends
    newer = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    before = [switch.fp32_precision for switch in newer]
    cudnn_used_tf32 = backends.cudnn.conv.fp32_precision == backends.cudnn.rnn.fp32_precision == "tf32"
    matmul_precision = "highest"
    with contextlib.suppress(RuntimeError):  # only the newer switches were set
        matmul_precision = torch.get_float32_matmul_precision()

    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        backends.cudnn.allow_tf32 = cudnn_used_tf32
        for switch, precision in zip(newer, before, strict=True):
            switch.fp32_precision = precision


def _starting_values(
    model: nn.Module, weights: Callable[[str], Tensor] | None, seed: int
) -> Callable[[str, Tensor], Tensor]:
    """A function from one of the model's tensors, and its saved name, to its value before training.

    A model that was built whole has its values. One on the meta device gets them from `weights`, by name.
    """
    derived = derived_weights(model)

    # A reparameterized weight's parts are made together, and asked for one after another.
    @functools.lru_cache(maxsize=1)
    def parts_of(name: str) -> dict[str, Tensor]:
        assert weights is not None
        return derived[name].make(weights(name), seed)

    def starting_value(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        assert weights is not None
        owner, _, part = name.rpartition(".")
        if owner in derived:
            return parts_of(owner)[part]
        return weights(name)

    return starting_value


def _by_saved_name(model: nn.Module, tensors: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    """The tensors under the engine's names, in which a reparameterization's tensors are `<weight>.<part>`."""
    renamed = {}
    for weight, derived in derived_weights(model).items():
        for part, path in derived.parts.items():
            renamed[path] = f"{weight}.{part}"
    return {renamed.get(path, path): tensor for path, tensor in tensors}
