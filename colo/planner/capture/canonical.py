"""Build operators in one spelling each, so that handlers and rewrites have few cases to know."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from colo.planner.graph import CaptureError, Operator, Size, Value, signature


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COPIES = _names("clone contiguous alias lift_fresh_copy lift_fresh resolve_conj resolve_neg positive")
_CASTS = _names("to _to_copy type_as")
_RESHAPES = _names("view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as ravel")
_PERMUTES = _names("permute transpose swapaxes swapdims t numpy_T mT movedim moveaxis")
_SPLITS = _names("split split_with_sizes chunk tensor_split")
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None}
_ELEMENTWISE_LOSSES = _names(
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
_NONE, _MEAN, _SUM = 0, 1, 2


def made_by(value: Any, *targets: str) -> Operator | None:
    """The operator that made a value, if it has one of these targets or families."""
    operator = value.producer if isinstance(value, Value) else None
    return operator if operator and (operator.target in targets or operator.family in targets) else None


class Builder:
    def __init__(self, keeps_widening: bool = False) -> None:
        """A trace is all fp32, so its casts to fp32 are dropped. Under autocast they matter: ``keeps_widening``."""
        self._keeps_widening = keeps_widening
        self.operators: list[Operator] = []
        self.module, self.block, self.autocasts = "", "", True
        self._widened: set[Value] = set()  # weights that the model casts to fp32, as routers do

    def emit_many(self, target: str, arguments: dict[str, Any], outputs: list[Value]) -> list[Value]:
        self.operators.append(Operator(target, arguments, outputs, self.module, self.block, autocasts=self.autocasts))
        trained = target != "aten.detach.default" and any(value.requires_grad for value in self.operators[-1].inputs)
        for output in outputs:
            output.requires_grad = trained and (output.dtype.is_floating_point or output.dtype.is_complex)
        return outputs

    def emit(self, target: str, shape: Sequence[Size], dtype: torch.dtype, /, **arguments: Any) -> Value:
        return self.emit_many(target, arguments, [Value(tuple(shape), dtype)])[0]

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if earlier := made_by(x, "aten.reshape"):
            x = earlier["self"]
        return (
            x
            if x.shape == tuple(shape)
            else self.emit("aten.reshape.default", shape, x.dtype, self=x, shape=list(shape))
        )

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        return (
            x if x.shape == tuple(shape) else self.emit("aten.expand.default", shape, x.dtype, self=x, size=list(shape))
        )

    def permute(self, x: Value, dims: Sequence[int]) -> Value:
        if earlier := made_by(x, "aten.permute"):
            x, dims = earlier["self"], [earlier["dims"][dim] for dim in dims]
        if list(dims) == sorted(dims):
            return x
        return self.emit("aten.permute.default", [x.shape[dim] for dim in dims], x.dtype, self=x, dims=list(dims))

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype == dtype else self.emit("aten._to_copy.default", x.shape, dtype, self=x, dtype=dtype)

    def detach(self, x: Value) -> Value:
        return self.emit("aten.detach.default", x.shape, x.dtype, self=x) if x.requires_grad else x

    def linear(self, x: Value, weight: Value, bias: Value | None, transposed: bool) -> Value:
        """Rows that were flattened for the product keep their own dims, so that any of them can be split."""
        flattened, features = made_by(x, "aten.reshape"), weight.shape[1 if transposed else 0]
        wide = flattened["self"] if flattened and flattened["self"].shape[-1:] == x.shape[-1:] else x
        wide = wide if wide.ndim > x.ndim else x
        arguments = {"x": wide, "weight": weight, "bias": bias, "transposed": transposed}
        product = self.emit("colo.linear", (*wide.shape[:-1], features), x.dtype, **arguments)
        self.operators[-1].autocasts &= weight not in self._widened
        return self.reshape(product, (*x.shape[:-1], features))

    def call(self, target: str, arguments: dict[str, Any], outputs: list[Value]) -> list[Value]:
        """The results of an aten call whose outputs look like ``outputs``."""
        space, name, _ = target.split(".")
        given = signature(target) | arguments
        if space != "aten":
            return self.emit_many(target, arguments, outputs)
        if name in _SPLITS and not any(isinstance(value, Value) for value in list(given.values())[1:]):
            dim = given["dim"] % given["self"].ndim
            return self.split(given["self"], dim, [output.shape[dim] for output in outputs])
        if name == "broadcast_tensors":
            return [self.expand(x, like.shape) for x, like in zip(given["tensors"], outputs, strict=True)]
        result = self._view(name, given, outputs[0]) or self._compute(target, name, given, arguments, outputs[0])
        return [result] if result else self.emit_many(target, arguments, outputs)

    def split(self, x: Value, dim: int, sizes: Sequence[Size]) -> list[Value]:
        parts = [Value((*x.shape[:dim], size, *x.shape[dim + 1 :]), x.dtype) for size in sizes]
        return self.emit_many(
            "aten.split_with_sizes.default", {"self": x, "split_sizes": list(sizes), "dim": dim}, parts
        )

    def write_back(self, target: str, arguments: dict[str, Any], base: Value, new: Value) -> Value:
        """The value of ``base`` once ``new`` is written into the view of it that this call took."""
        name, given = target.split(".")[1], signature(target) | arguments
        if name in _PERMUTES:
            order = _permutation(name, given)
            return self.permute(new, [order.index(dim) for dim in range(base.ndim)])
        if name in ("slice", "select") and new.shape != base.shape:
            rest = {key: value for key, value in arguments.items() if key != "self"}
            return self.emit(f"aten.{name}_scatter.default", base.shape, base.dtype, self=base, src=new, **rest)
        if name in _COPIES | _CASTS | _RESHAPES | {"slice", "dropout"} or (name == "detach" and not base.requires_grad):
            return self.reshape(new, base.shape)
        raise CaptureError(f"it writes in place to the result of {target}")

    def running_statistics(self, target: str, arguments: dict[str, Any]) -> list[Value] | None:
        """For a normalisation that updates its buffers unseen: its result, and their new values."""
        if arguments["running_mean"] is None or not arguments.get("training", arguments.get("use_input_stats")):
            return None
        if target != "aten.batch_norm.default":
            raise CaptureError(f"it updates running statistics in {target}")
        names = ("weight", "bias", "running_mean", "running_var", "momentum", "eps")
        outputs = [Value(arguments[key].shape, arguments[key].dtype) for key in ("input", *names[2:4])]
        self.emit_many("colo.batch_norm", {"x": arguments["input"], **{key: arguments[key] for key in names}}, outputs)
        outputs[1].requires_grad = outputs[2].requires_grad = False
        return outputs

    def _view(self, name: str, given: dict[str, Any], like: Value) -> Value | None:
        x: Any = next(iter(given.values()), None)
        is_whole_slice = name == "slice" and like.shape == x.shape
        if (
            name in _COPIES
            or is_whole_slice
            or ("dropout" in name and not (given.get("train", 1) and given.get("p", 1)))
        ):
            return x
        if name in _CASTS:
            if x.kind == "weight" and like.dtype is torch.float32:
                self._widened.add(x)
            elif self._keeps_widening and x.producer and x.dtype is like.dtype is torch.float32:
                return self.emit("colo.widen", x.shape, x.dtype, x=x)
            return self.cast(x, like.dtype)
        if name in _RESHAPES and like.dtype == x.dtype:
            return self.reshape(x, like.shape)
        if name in ("expand", "expand_as", "broadcast_to"):
            return self.expand(x, like.shape)
        if name in _PERMUTES:
            return self.permute(x, _permutation(name, given))
        if name == "copy":
            return self.expand(self.cast(given["src"], like.dtype), like.shape)
        return self.detach(x) if name == "detach" else None

    def _compute(self, target: str, name: str, given: dict[str, Any], arguments: dict[str, Any], like: Value) -> Any:
        shape, dtype = like.shape, like.dtype
        if (fill := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
            value = given["fill_value"] if fill == "full" else _FILLS[fill]
            return self.emit(
                "aten.full.default",
                shape,
                dtype,
                size=list(shape),
                fill_value=value,
                dtype=dtype,
                device=torch.device("cpu"),
            )
        if name in ("rand_like", "randn_like"):
            return self.emit(
                f"aten.{name[:-5]}.default", shape, dtype, size=list(shape), dtype=dtype, device=torch.device("cpu")
            )
        if name == "linear" and given["weight"].ndim == 2 and (given["bias"] is None or given["bias"].ndim == 1):
            return self.linear(given["input"], given["weight"], given["bias"], transposed=False)
        if name == "addmm" and given["self"].shape == shape[1:] and given["beta"] == given["alpha"] == 1:
            return self.linear(given["mat1"], given["mat2"], given["self"], transposed=True)
        if name == "embedding" and not given["scale_grad_by_freq"]:
            padding = given["padding_idx"] if given["padding_idx"] >= 0 else None
            return self.emit(
                "colo.embedding", shape, dtype, weight=given["weight"], ids=given["indices"], padding=padding
            )
        if name == "scaled_dot_product_attention":
            operands = {key: given[key] for key in ("query", "key", "value")}
            options = {"mask": given["attn_mask"], "dropout": given["dropout_p"], "causal": given["is_causal"]}
            return self.emit("colo.attention", shape, dtype, **operands, **options, scale=given["scale"])
        if name in _ELEMENTWISE_LOSSES and given["reduction"] != _NONE and given["self"].shape == given["target"].shape:
            each = self.emit(target, given["self"].shape, dtype, **{**arguments, "reduction": _NONE})
            self.operators[-1].autocasts = False  # CUDA's autocast refuses some of these
            return self.emit(f"aten.{'mean' if given['reduction'] == _MEAN else 'sum'}.default", (), dtype, self=each)
        if name == "cross_entropy_loss":
            return self._cross_entropy(given, dtype)
        return None

    def _cross_entropy(self, given: dict[str, Any], dtype: torch.dtype) -> Value | None:
        """A mean of per-rank means would be wrong, so take the sum, which splits, and divide by the count."""
        logits, labels, ignored = given["self"], given["target"], given["ignore_index"]
        if (
            given["weight"] is not None
            or given["reduction"] == _NONE
            or labels.dtype.is_floating_point
            or logits.ndim < 2
        ):
            return None
        logits = self.permute(logits, [0, *range(2, logits.ndim), 1])
        if (flattened := made_by(logits, "aten.reshape")) and flattened["self"].shape[-1:] == logits.shape[-1:]:
            logits = flattened["self"] if flattened["self"].ndim > 1 else logits
        labels = self.reshape(labels, logits.shape[:-1])
        options = {"ignored": ignored, "smoothing": given["label_smoothing"]}
        total = self.emit("colo.cross_entropy", (), dtype, logits=logits, labels=labels, **options)
        if given["reduction"] == _SUM:
            return total
        counted = self.emit("aten.ne.Scalar", labels.shape, torch.bool, self=labels, other=ignored)
        return self.emit(
            "aten.div.Tensor", (), dtype, self=total, other=self.emit("aten.sum.default", (), torch.long, self=counted)
        )


def _permutation(name: str, given: dict[str, Any]) -> list[int]:
    x, *rest = given.values()
    # Strides tell where each dim went, whichever way the call was spelt.
    probe = torch.empty([2] * x.ndim, device="meta")
    moved = getattr(torch.ops.aten, name)(probe, *rest)
    return [x.ndim - 1 - int(math.log2(stride)) for stride in moved.stride()]
