"""Give each aten call one spelling, so that handlers and rewrites have few cases to know.

`view`, `flatten` and `squeeze` all become a reshape, for example, and `addmm` with a bias becomes "colo.linear".
"""

from __future__ import annotations

import math
from typing import Any

import torch

from colo.planner.capture.builder import Builder, before_flattening
from colo.planner.graph import CaptureError, Value, signature


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COPIES = _names("clone contiguous alias lift_fresh_copy lift_fresh resolve_conj resolve_neg positive")
_CASTS = _names("to _to_copy type_as")
_RESHAPES = _names("view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as ravel")
_EXPANDS = _names("expand expand_as broadcast_to")
_PERMUTES = _names("permute transpose swapaxes swapdims t numpy_T mT movedim moveaxis")
_SPLITS = _names("split split_with_sizes chunk tensor_split")
_FILL_VALUES = {"zeros": 0, "ones": 1, "empty": 0}
_ELEMENTWISE_LOSSES = _names(
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
_REDUCTION_NONE, _REDUCTION_MEAN, _REDUCTION_SUM = 0, 1, 2  # aten's numbers for a loss's `reduction`
_CPU = torch.device("cpu")  # lowering puts the rank's device in its place


class Call:
    """An aten call as the model spelt it."""

    def __init__(self, target: str, arguments: dict[str, Any]) -> None:
        self.target = target
        self.namespace, self.name, _ = target.split(".")
        self.arguments = arguments
        self.with_defaults = signature(target) | arguments

    def __getitem__(self, name: str) -> Any:
        return self.with_defaults[name]

    @property
    def positional(self) -> list[Any]:
        return list(self.with_defaults.values())


class CanonicalBuilder(Builder):
    """A builder that takes calls in any spelling."""

    def __init__(self, keeps_widening: bool) -> None:
        """A trace is all fp32, so its casts to fp32 do nothing. Under autocast they will: ``keeps_widening``."""
        super().__init__()
        self._keeps_widening = keeps_widening

    def call(self, call: Call, outputs: list[Value]) -> list[Value]:
        """The results of a call. ``outputs`` are new values of their shapes and dtypes, which may go unused."""
        if call.target == "colo_trace.packed_attention.default":
            return [self._packed_attention(call, outputs[0])]
        if call.namespace == "colo_trace":
            return self.emit_many(f"colo.{call.name}", call.with_defaults, outputs)
        if call.namespace == "aten":
            if call.name in _SPLITS and not any(isinstance(argument, Value) for argument in call.positional[1:]):
                dim = call["dim"] % call["self"].ndim
                return self.split(call["self"], dim, [output.shape[dim] for output in outputs])
            if call.name == "broadcast_tensors":
                return [self.expand(x, like.shape) for x, like in zip(call["tensors"], outputs, strict=True)]
            # Each of these gives None for a call that is not of its kind.
            for respell in (self._rearrangement, self._factory, self._layer, self._loss):
                if result := respell(call, outputs[0]):
                    return [result]
        return self.emit_many(call.target, call.arguments, outputs)

    def write_back(self, view: Call, base: Value, new: Value) -> Value:
        """The value of ``base`` once ``new`` has been written into the view of it that this call took."""
        if view.name in _PERMUTES:
            order = _permutation(view)
            return self.permute(new, [order.index(dim) for dim in range(base.ndim)])
        if view.name in ("slice", "select") and new.shape != base.shape:
            position = dict(view.arguments)
            del position["self"]
            target = f"aten.{view.name}_scatter.default"
            return self.emit(target, base.shape, base.dtype, self=base, src=new, **position)
        # Casts and dropouts that have nothing to do return their input.
        covers_base = view.name in _COPIES | _CASTS | _RESHAPES | {"slice", "dropout"}
        if covers_base or (view.name == "detach" and not base.requires_grad):
            return self.reshape(new, base.shape)
        raise CaptureError(f"it writes in place to the result of {view.target}")

    def batch_norm(self, call: Call) -> list[Value]:
        """A batch norm in training as a pure operator: its result, its new running mean and its new variance."""
        arguments = {"x": call["input"]}
        for name in ("weight", "bias", "running_mean", "running_var", "momentum", "eps"):
            arguments[name] = call[name]
        outputs = [Value(call[name].shape, call[name].dtype) for name in ("input", "running_mean", "running_var")]
        self.emit_many("colo.batch_norm", arguments, outputs)
        for statistic in outputs[1:]:
            statistic.requires_grad = False
        return outputs

    def _rearrangement(self, call: Call, like: Value) -> Value | None:
        """Views, copies and casts. Values never change, so a copy is its original."""
        x: Any = next(iter(call.positional), None)
        is_whole_slice = call.name == "slice" and like.shape == x.shape
        if call.name in _COPIES or is_whole_slice or _is_idle_dropout(call):
            return x
        if call.name in _CASTS:
            return self._model_cast(x, like.dtype)
        if call.name in _RESHAPES and like.dtype == x.dtype:  # `view` can also reinterpret the bits
            return self.reshape(x, like.shape)
        if call.name in _EXPANDS:
            return self.expand(x, like.shape)
        if call.name in _PERMUTES:
            return self.permute(x, _permutation(call))
        if call.name == "copy":
            return self.expand(self.cast(call["src"], like.dtype), like.shape)
        if call.name == "detach":
            return self.detach(x)
        return None

    def _model_cast(self, x: Value, dtype: torch.dtype) -> Value:
        """A cast in the model's code. One to fp32 says that what follows should not be computed in 16 bits."""
        if dtype is torch.float32:
            if x.kind == "weight":
                self.widened_weights.add(x)
            elif self._keeps_widening and x.producer and x.dtype is torch.float32:
                return self.emit("colo.widen", x.shape, x.dtype, x=x)
        return self.cast(x, dtype)

    def _factory(self, call: Call, like: Value) -> Value | None:
        """`zeros_like`, `new_ones` and their kin take a size in place of a tensor, whose values they never read."""
        shape, dtype = like.shape, like.dtype
        stem = call.name.removeprefix("new_").removesuffix("_like")
        if stem == "full" or stem in _FILL_VALUES:
            fill = call["fill_value"] if stem == "full" else _FILL_VALUES[stem]
            return self.emit(
                "aten.full.default", shape, dtype, size=list(shape), fill_value=fill, dtype=dtype, device=_CPU
            )
        if call.name in ("rand_like", "randn_like"):
            return self.emit(f"aten.{stem}.default", shape, dtype, size=list(shape), dtype=dtype, device=_CPU)
        return None

    def _layer(self, call: Call, like: Value) -> Value | None:
        """The layers that colo has operators of its own for."""
        if call.name == "linear" and call["weight"].ndim == 2 and (call["bias"] is None or call["bias"].ndim == 1):
            return self.linear(call["input"], call["weight"], call["bias"], transposed=False)
        if call.name == "addmm" and call["self"].shape == like.shape[1:] and call["beta"] == call["alpha"] == 1:
            return self.linear(call["mat1"], call["mat2"], call["self"], transposed=True)
        if call.name == "embedding" and not call["scale_grad_by_freq"]:
            padding = call["padding_idx"] if call["padding_idx"] >= 0 else None
            return self.emit(
                "colo.embedding", like.shape, like.dtype, weight=call["weight"], ids=call["indices"], padding=padding
            )
        if call.name == "scaled_dot_product_attention":
            return self.emit(
                "colo.attention",
                like.shape,
                like.dtype,
                query=call["query"],
                key=call["key"],
                value=call["value"],
                mask=call["attn_mask"],
                dropout=call["dropout_p"],
                causal=call["is_causal"],
                scale=call["scale"],
            )
        return None

    def _packed_attention(self, call: Call, like: Value) -> Value:
        operands = {name: call[name] for name in ("query", "key", "value")}
        options = {name: call[name] for name in ("dropout", "scale", "lengths", "sliding_window")}
        return self.emit("colo.attention", like.shape, like.dtype, **operands, mask=None, causal=True, **options)

    def _loss(self, call: Call, like: Value) -> Value | None:
        """A mean of the ranks' means would be wrong, so a loss's reduction becomes operators that can be split."""
        if call.name in _ELEMENTWISE_LOSSES:
            return self._elementwise_loss(call, like.dtype)
        if call.name == "cross_entropy_loss":
            return self._cross_entropy(call, like.dtype)
        return None

    def _elementwise_loss(self, call: Call, dtype: torch.dtype) -> Value | None:
        """The loss of each element, and then their mean or sum."""
        if call["reduction"] == _REDUCTION_NONE or call["self"].shape != call["target"].shape:
            return None
        unreduced = {**call.arguments, "reduction": _REDUCTION_NONE}
        losses = self.emit(call.target, call["self"].shape, dtype, **unreduced)
        self.operators[-1].autocasts = False  # CUDA's autocast refuses some of these
        if call["reduction"] == _REDUCTION_MEAN:
            return self.emit("aten.mean.default", (), dtype, self=losses)
        return self.emit("aten.sum.default", (), dtype, self=losses)

    def _cross_entropy(self, call: Call, dtype: torch.dtype) -> Value | None:
        """The summed loss, and for a mean its division by the number of targets."""
        logits = call["self"]  # [rows, classes, ...]
        labels = call["target"]  # [rows, ...]
        has_plain_labels = call["weight"] is None and not labels.dtype.is_floating_point
        if not has_plain_labels or call["reduction"] == _REDUCTION_NONE or logits.ndim < 2:
            return None
        logits = self.permute(logits, [0, *range(2, logits.ndim), 1])  # [rows, ..., classes]
        unflattened = before_flattening(logits)
        if unflattened.ndim > 1:
            logits = unflattened
        labels = self.reshape(labels, logits.shape[:-1])
        ignored = call["ignore_index"]
        smoothing = call["label_smoothing"]
        total = self.emit(
            "colo.cross_entropy", (), dtype, logits=logits, labels=labels, ignored=ignored, smoothing=smoothing
        )
        if call["reduction"] == _REDUCTION_SUM:
            return total
        is_target = self.emit("aten.ne.Scalar", labels.shape, torch.bool, self=labels, other=ignored)
        targets = self.emit("aten.sum.default", (), torch.long, self=is_target)
        return self.emit("aten.div.Tensor", (), dtype, self=total, other=targets)


def _is_idle_dropout(call: Call) -> bool:
    if "dropout" not in call.name:
        return False
    return not call.with_defaults.get("train", True) or not call.with_defaults.get("p", 1)


def _permutation(call: Call) -> list[int]:
    """The ``dims`` of the permute that does what this call does, whichever way it was spelt."""
    x, *rest = call.positional
    # Dim d of the probe has a stride of 2 ** (ndim - 1 - d), so the strides tell where each dim went.
    probe = torch.empty([2] * x.ndim, device="meta")
    moved = getattr(torch.ops.aten, call.name)(probe, *rest)
    return [x.ndim - 1 - int(math.log2(stride)) for stride in moved.stride()]
