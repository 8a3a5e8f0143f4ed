"""Weight normalisation and spectral normalisation."""

from collections.abc import Iterable, Mapping
from typing import Self

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.reparam.base import Reparameterization
from colo.reparam.weights import TRANSPOSED_CONVOLUTIONS, OwnedWeight

# As many as torch.nn.utils.parametrizations.spectral_norm starts with.
_FIRST_ITERATIONS = 15


class WeightNorm(Reparameterization):
    """weight = magnitude * direction / ‖direction‖, with one norm for each index of `dim`.

    As in torch, `dim=None` and `dim=-1` both take a single norm of the whole tensor.
    """

    def __init__(self, targets: str | Iterable[str] | None = None, dim: int | None = 0) -> None:
        super().__init__(targets)
        self.dim = _checked_dim(dim)

    def make(self, weight: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        """`direction` has the weight's shape. `magnitude` has size 1 in every dim but `dim`."""
        squares = self._sum_of_squares(widen(weight))
        # A zero row gets some direction and magnitude 0. With both zero, neither would ever get a gradient.
        if weight.is_meta or squares.all():
            direction = weight
        else:
            spare = torch.randn(weight.shape, generator=generator, device="cpu").to(weight)
            to_unit_length = (squares.numel() / weight.numel()) ** 0.5
            direction = torch.where(squares == 0, spare * to_unit_length, weight)
        return {"direction": direction, "magnitude": squares.sqrt().to(weight.dtype)}

    def compute(self, parts: Mapping[str, Tensor]) -> Tensor:
        direction = widen(parts["direction"])
        norm = _nonzero(self._sum_of_squares(direction)).sqrt()
        return (direction * (widen(parts["magnitude"]) / norm)).to(parts["direction"].dtype)

    def _sum_of_squares(self, tensor: Tensor) -> Tensor:
        """Summed over every dim but `dim`: [rows, columns] gives [rows, 1] for `dim=0`."""
        summed_dims = list(range(tensor.ndim))
        if self.dim is not None and self.dim != -1:
            summed_dims.remove(self.dim % tensor.ndim)
        if not summed_dims:
            return tensor * tensor  # to `sum`, no dims would mean all dims
        # The result keeps its dims because FSDP2 refuses scalar parameters.
        return (tensor * tensor).sum(summed_dims, keepdim=True)

    def _fitted_to(self, weight: OwnedWeight) -> Self:
        if self.dim is not None and self.dim != -1:
            _check_has_dim(weight, self.dim)
        return self


class SpectralNorm(Reparameterization):
    """weight = original / (its largest singular value), estimated by `iterations` power iterations per optimizer step.

    The weight is seen as a matrix with one row for each index of `dim`: by default, each output channel.
    """

    buffers = ("u", "v")

    def __init__(self, targets: str | Iterable[str] | None = None, dim: int | None = None, iterations: int = 1) -> None:
        super().__init__(targets)
        if not isinstance(iterations, int) or iterations < 1:
            raise ColoError(f"reparam.iterations is {iterations!r}. Use a whole number, 1 or more.")
        self.dim = _checked_dim(dim)
        self.iterations = iterations

    def make(self, weight: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        """`u` and `v` start near the first singular vectors, so that the first step's estimate is already good."""
        matrix = self._matrix(weight)
        rows, columns = matrix.shape
        u = _random_unit_vector(rows, generator).to(matrix)
        v = _random_unit_vector(columns, generator).to(matrix)
        iterations = 0 if weight.is_meta else _FIRST_ITERATIONS
        return {"original": weight, **_power_iterate(matrix, u, v, iterations)}

    def compute(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Only reads `u` and `v`. Advancing them here would change the weight between forward and its recomputation."""
        original = widen(parts["original"])
        u = parts["u"].to(original.dtype)  # [rows]
        v = parts["v"].to(original.dtype)  # [columns]
        # u @ matrix @ v, but pointwise, because autocast would round a matrix product, and with it the whole weight.
        sigma = ((self._matrix(original) * v).sum(1) * u).sum()
        return (original / _nonzero(sigma)).to(parts["original"].dtype)

    def advance(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        matrix = self._matrix(parts["original"])
        return _power_iterate(matrix, parts["u"].to(matrix), parts["v"].to(matrix), self.iterations)

    def _matrix(self, weight: Tensor) -> Tensor:
        """The weight as [size of `dim`, all other elements], in fp32."""
        rows_first = weight.movedim(self.dim, 0) if self.dim else weight
        return widen(rows_first).reshape(rows_first.shape[0], -1)

    def _fitted_to(self, weight: OwnedWeight) -> Self:
        if self.dim is None:
            # A transposed convolution stores its kernel as [inputs, outputs, ...].
            is_transposed = isinstance(weight.owners[0].module, TRANSPOSED_CONVOLUTIONS) and weight.value.ndim != 1
            self.dim = 1 if is_transposed else 0
        _check_has_dim(weight, self.dim)
        return self


def widen(tensor: Tensor) -> Tensor:
    """Return a 16-bit tensor as fp32, so that a derived weight is rounded once and its norms do not saturate."""
    if tensor.dtype in (torch.bfloat16, torch.float16):
        return tensor.float()
    return tensor


def _nonzero(divisor: Tensor) -> Tensor:
    """Replace 0 with 1. Unlike an added epsilon, this leaves other values exact and the gradient at 0 moderate."""
    return divisor + (divisor == 0).to(divisor.dtype)


def _random_unit_vector(size: int, generator: torch.Generator) -> Tensor:
    vector = torch.randn(size, generator=generator, device="cpu")
    return vector / vector.norm()


def _power_iterate(matrix: Tensor, u: Tensor, v: Tensor, iterations: int) -> dict[str, Tensor]:
    """Move `u` [rows] and `v` [columns] towards the first singular vectors of `matrix` [rows, columns]."""
    for _ in range(iterations):
        u = _unit(matrix @ v, otherwise=u)
        v = _unit(u @ matrix, otherwise=v)
    return {"u": u, "v": v}


def _unit(vector: Tensor, otherwise: Tensor) -> Tensor:
    """`vector` scaled to length 1, or `otherwise` if it is zero: power iteration would never leave zero again."""
    norm = vector.norm()
    return torch.where(norm > 0, vector / norm, otherwise)


def _checked_dim(dim: int | None) -> int | None:
    if dim is not None and type(dim) is not int:
        raise ColoError(f"reparam.dim is {dim!r}. Use a whole number, or null.")
    return dim


def _check_has_dim(weight: OwnedWeight, dim: int) -> None:
    assert isinstance(weight.value, Tensor)
    if not -weight.value.ndim <= dim < weight.value.ndim:
        raise ColoError(
            f"reparam.dim is {dim}, but '{weight.name}' has shape {list(weight.value.shape)}. "
            "Use a dim that it has, or leave it out of reparam.targets."
        )
