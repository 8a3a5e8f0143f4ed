"""The plain PyTorch model that the engine is compared with: unsplit, in fp32, and under the engine's names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from colo.errors import ColoError
from colo.job.check.shelf import Shelf
from colo.job.check.streaming import placeholders, streamed
from colo.job.job import Ready
from colo.precision import FP32
from colo.reparam import derived_weights

_RESIDENT_BYTES = 2**30  # a model with more weights than this has them on its device only while an operator runs


class PlainModel:
    """Its exact weights, gradients and optimizer state are on a shelf. Only its passes use the device."""

    def __init__(self, ready: Ready, device: torch.device) -> None:
        self._job, self._device = ready.job, device
        built = ready.build_model()
        self._model, self.notices = built.module.eval(), built.notices()
        if self._job.setup.reparam is not None:
            self._job.setup.reparam.apply(self._model, seed=self._job.setup.seed)
        self._shelf = Shelf(self._job.run_dir)
        self.parameters: dict[str, nn.Parameter] = _by_saved_name(self._model, self._model.named_parameters())
        self.trained = [name for name, parameter in self.parameters.items() if parameter.requires_grad]
        self._streams = sum(parameter.nbytes for parameter in self.parameters.values()) > _RESIDENT_BYTES
        self._place(_starting_values(self._model, built.weights, self._job.setup.seed))
        self.buffers: dict[str, Tensor] = _by_saved_name(self._model, self._model.named_buffers())
        self._has_gradient: set[str] = set()
        self._state_keys: dict[str, list[str]] = {}
        for name in self.trained:
            self.parameters[name].register_post_accumulate_grad_hook(functools.partial(self._shelve_gradient, name))

    def weight(self, name: str) -> Tensor:
        return self._shelf.get(("weight", name))

    def set_weight(self, name: str, value: Tensor) -> None:
        self._shelf.put(("weight", name), value.to(self.parameters[name].dtype))

    def gradient(self, name: str) -> Tensor:
        """From the latest `backward`. Zeros for a weight that it did not reach."""
        if name not in self._has_gradient:
            return torch.zeros(self.parameters[name].shape)
        return self._shelf.get(("gradient", name))

    def backward(self, batch: Mapping[str, Tensor]) -> float:
        """Forward and backward on the whole batch at once. Returns the loss."""
        self._has_gradient.clear()
        try:
            with _without_tf32(), self._weights_on_device():
                output = self._model(**{key: value.to(self._device) for key, value in batch.items()})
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
        """Clips and applies one weight's gradient, with an optimizer that has only that weight."""
        if gradient is None:
            return
        weight = nn.Parameter(self.weight(name))
        weight.grad = gradient.to(weight.dtype)
        if self._job.setup.clip_norm is not None:
            nn.utils.clip_grads_with_norm_([weight], self._job.setup.clip_norm, torch.tensor(grad_norm))
        optimizer = self._job.optim([(name, weight)])
        for key in self._state_keys.get(name, ()):
            optimizer.state[weight][key] = self._shelf.get(("state", name, key))
        optimizer.step()
        state = {key: value for key, value in optimizer.state.pop(weight, {}).items() if value is not None}
        self._state_keys[name] = list(state)
        for key, value in state.items():
            self._shelf.put(("state", name, key), value)
        self.set_weight(name, weight)

    def close(self) -> None:
        self._shelf.close()

    def _place(self, starting_value: Callable[[str, Tensor], Tensor]) -> None:
        """Moves the weights to the shelf, one at a time, and the rest of the model to the device."""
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
        if self._streams:
            return streamed(self.parameters, self._load, self._job.run_dir)
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(self._load(name))
        return contextlib.nullcontext()

    def _shelve_gradient(self, name: str, parameter: Tensor) -> None:
        assert parameter.grad is not None
        gradient, parameter.grad = parameter.grad.to_dense().cpu(), None
        if name in self._has_gradient:  # a model that recomputes may run backward in several parts
            gradient += self.gradient(name)
        self._shelf.put(("gradient", name), gradient)
        self._has_gradient.add(name)


def _loss_of(output: Any) -> Tensor:
    if torch.is_tensor(output):
        return output
    return output["loss"] if isinstance(output, Mapping) else output.loss


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN rounds fp32 operands to 10 bits by default, and a model's code may have asked that of all products.

    torch has an older and a newer set of switches, and raises an error where they disagree. The older set both.
    """
    backends: Any = torch.backends
    newer = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    before = [switch.fp32_precision for switch in newer]
    for_products = "highest"
    with contextlib.suppress(RuntimeError):  # only the newer switches were set
        for_products = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(for_products)
        backends.cudnn.allow_tf32 = before[2:] == ["tf32", "tf32"]
        for switch, precision in zip(newer, before, strict=True):
            switch.fp32_precision = precision


def _starting_values(
    model: nn.Module, weights: Callable[[str], Tensor] | None, seed: int
) -> Callable[[str, Tensor], Tensor]:
    """A function from one of the model's tensors, and its saved name, to its value before training."""
    derived = derived_weights(model)

    @functools.lru_cache(maxsize=1)
    def parts_of(name: str) -> dict[str, Tensor]:
        assert weights is not None
        return derived[name].make(weights(name), seed)

    def starting_value(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        assert weights is not None
        owner, _, part = name.rpartition(".")
        return parts_of(owner)[part] if owner in derived else weights(name)

    return starting_value


def _by_saved_name(model: nn.Module, tensors: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    """Under the engine's names, in which a reparameterization's tensors are `<weight>.<part>`."""
    renamed = {}
    for weight, derived in derived_weights(model).items():
        for part, path in derived.parts.items():
            renamed[path] = f"{weight}.{part}"
    return {renamed.get(path, path): tensor for path, tensor in tensors}
