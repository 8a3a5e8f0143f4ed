# mypy: ignore-errors
"""The Triton source of the gated activation, the rotary embedding, RMS norm and the softmax of the loss.

Each kernel sees its operands as matrices, of which a program takes tiles of ROWS by COLUMNS. It computes in fp32, and
rounds once as it stores. The module of the same subject is each one's host side. Triton reads annotations as its own
types, so there are none.
"""

import triton
import triton.language as tl

_kernel = triton.jit(do_not_specialize=["rows"])  # or a batch of another size could cost a compilation


@triton.jit
def _row_numbers(tile, ROWS: tl.constexpr):
    """[ROWS, 1], in 64 bits, since an offset may be beyond 2 ** 31."""
    return tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def _load(addresses, inside):
    return tl.load(addresses, inside, other=0.0).to(tl.float32)


@_kernel
def gated_silu(
    gate, up, scales, result, rows, width, gate_stride, up_stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """silu(gate) * up, times each row's scale if there are any."""
    row = _row_numbers(tl.program_id(0), ROWS)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        gates = _load(gate + row * gate_stride + column, inside)
        values = gates * tl.sigmoid(gates) * _load(up + row * up_stride + column, inside)
        if scales is not None:
            values *= _load(scales + row, row < rows)
        tl.store(result + row * width + column, values, inside)


@_kernel
def gated_silu_backward(
    grad,
    gate,
    up,
    scales,
    gate_grad,
    up_grad,
    scales_grad,
    rows,
    width,
    gate_stride,
    up_stride,
    written_stride,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = _row_numbers(tl.program_id(0), ROWS)
    scales_terms = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        grads = _load(grad + row * width + column, inside)
        gates = _load(gate + row * gate_stride + column, inside)
        ups = _load(up + row * up_stride + column, inside)
        sigmoid = tl.sigmoid(gates)
        silu = gates * sigmoid
        if scales is not None:
            scales_terms += grads * silu * ups
            grads *= _load(scales + row, row < rows)
        slope = sigmoid + silu * (1 - sigmoid)
        tl.store(gate_grad + row * written_stride + column, grads * ups * slope, inside)
        tl.store(up_grad + row * written_stride + column, grads * silu, inside)
    if scales is not None:
        tl.store(scales_grad + row, tl.sum(scales_terms, 1)[:, None], row < rows)


@triton.jit(do_not_specialize=["rows", "middle_size", "inner_size"])
def rotate(
    x,
    cos,
    sin,
    result,
    rows,
    middle_size,
    inner_size,
    half,
    x_outer,
    x_middle,
    x_inner,
    table_outer,
    table_middle,
    table_inner,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """x is [outer, middle, inner, 2 * half], with these strides. A table's stride is 0 where it broadcasts."""
    row = _row_numbers(tl.program_id(0), ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < half)
    outer, middle, inner = row // inner_size // middle_size, row // inner_size % middle_size, row % inner_size
    in_x = outer * x_outer + middle * x_middle + inner * x_inner + column
    in_table = outer * table_outer + middle * table_middle + inner * table_inner + column

    first, second = _load(x + in_x, inside), _load(x + in_x + half, inside)
    first_sin, second_sin = _load(sin + in_table, inside), _load(sin + in_table + half, inside)
    if BACKWARD:
        first_sin, second_sin = -second_sin, -first_sin
    written = result + row * 2 * half + column
    tl.store(written, first * _load(cos + in_table, inside) - second * first_sin, inside)
    tl.store(written + half, second * _load(cos + in_table + half, inside) + first * second_sin, inside)


@_kernel
def rms_norm(
    x, branch, weight, total, result, inverse_rms, rows, width, eps, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """With a branch, the norm is that of total = x + branch. A tile holds whole rows."""
    row = _row_numbers(tl.program_id(0), ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    at = row * width + column
    values = _load(x + at, inside)
    if branch is not None:
        values += _load(branch + at, inside)
        tl.store(total + at, values, inside)
    inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
    tl.store(inverse_rms + row, inverse, row < rows)
    tl.store(result + at, values * inverse * _load(weight + column, column < width), inside)


@_kernel
def rms_norm_backward(
    grad,
    residual_grad,
    x,
    weight,
    inverse_rms,
    x_grad,
    branch_grad,
    weight_terms,
    rows,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The programs take the tiles in turn. Each leaves its term of the weight's gradient in a row of its own."""
    column = tl.arange(0, COLUMNS)[None, :]
    weights = _load(weight + column, column < width)
    weight_term = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    row = _row_numbers(tl.program_id(0), ROWS)
    for _ in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        inside = (row < rows) & (column < width)
        at = row * width + column
        inverse = _load(inverse_rms + row, row < rows)
        normed = _load(x + at, inside) * inverse
        grads = _load(grad + at, inside)
        if weight_terms is not None:
            weight_term += grads * normed
        grads *= weights
        grads = (grads - normed * (tl.sum(grads * normed, 1)[:, None] / width)) * inverse
        if residual_grad is not None:
            grads += _load(residual_grad + at, inside)
        tl.store(x_grad + at, grads, inside)
        if branch_grad is not None:
            tl.store(branch_grad + at, grads, inside)
        row += tl.num_programs(0) * ROWS
    if weight_terms is not None:
        tl.store(weight_terms + tl.program_id(0) * width + column, tl.sum(weight_term, 0)[None, :], column < width)


@_kernel
def log_sum_exp(logits, result, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Each place in the tile keeps the top logit that it has seen, and its sum of exponentials relative to that."""
    row = _row_numbers(tl.program_id(0), ROWS)
    tops = tl.full((ROWS, COLUMNS), -3e38, tl.float32)  # finite, or a logit of minus infinity would give NaN
    sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(logits + row * width + column, (row < rows) & (column < width), other=float("-inf"))
        higher = tl.maximum(tops, values)
        sums = sums * tl.exp(tops - higher) + tl.exp(values - higher)
        tops = higher
    top = tl.max(tops, 1)[:, None]
    tl.store(result + row, top + tl.log(tl.sum(sums * tl.exp(tops - top), 1)[:, None]), row < rows)


@_kernel
def softmax_gradient(
    logits, log_sum_exps, targets, factors, result, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """The softmax, less one at each row's target, times the row's factor."""
    row = _row_numbers(tl.program_id(0), ROWS)
    offset, factor = _load(log_sum_exps + row, row < rows), _load(factors + row, row < rows)
    target = tl.load(targets + row, row < rows, other=-1)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        softmax = tl.exp(_load(logits + row * width + column, inside) - offset)
        tl.store(result + row * width + column, tl.where(column == target, softmax - 1, softmax) * factor, inside)
