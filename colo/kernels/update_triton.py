"""The Triton source of `colo.kernels.update`. With TRITON_INTERPRET=1 it runs on CPU tensors."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def adamw(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    table,
    rows,
    corrections,
    divisor,
    skip,
    lr,
    decay,
    one_minus_beta1,
    beta2,
    one_minus_beta2,
    eps,
    STORAGE: tl.constexpr,  # a number of `Storage`
    ALIGNED: tl.constexpr,
    ROW_BITS: tl.constexpr,  # of the highest row's number
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    # A binary search for this program's weight: the last whose first program is not after it.
    program, index = tl.program_id(0), 0
    for bit in tl.static_range(ROW_BITS):
        later = index + (1 << (ROW_BITS - 1 - bit))
        first = tl.load(table + 7 * tl.minimum(later, rows - 1))
        index = tl.where((later < rows) & (first <= program), later, index)
    row = table + 7 * index
    start, count = (program - tl.load(row)) * (BLOCK * BLOCKS), tl.load(row + 1)

    # bf16 is handled as its bits.
    if STORAGE == 0:
        value = tl.load(row + 2).to(tl.pointer_type(tl.float32))
    elif STORAGE == 3:
        value = tl.load(row + 2).to(tl.pointer_type(tl.float16))
    else:
        value = tl.load(row + 2).to(tl.pointer_type(tl.int16))
    rest = tl.load(row + 3).to(tl.pointer_type(tl.int16 if STORAGE == 1 else tl.float32))
    grad = tl.load(row + 4).to(tl.pointer_type(tl.float32))
    exp_avg = tl.load(row + 5).to(tl.pointer_type(tl.float32))
    exp_avg_sq = tl.load(row + 6).to(tl.pointer_type(tl.float32))
    if ALIGNED:
        # Triton finds this out for a kernel's arguments, but not for what is read from a table.
        count = tl.multiple_of(count, 8)
        value, rest, grad = tl.multiple_of(value, 16), tl.multiple_of(rest, 16), tl.multiple_of(grad, 16)
        exp_avg, exp_avg_sq = tl.multiple_of(exp_avg, 16), tl.multiple_of(exp_avg_sq, 16)

    # Triton's `/` and `sqrt` are approximate. These round as torch's do.
    step_size = tl.div_rn(lr, tl.load(corrections + 2 * index))
    root_correction = tl.sqrt_rn(tl.load(corrections + 2 * index + 1))
    clip, applies = tl.load(divisor), tl.load(skip) == 0

    for block in range(BLOCKS):
        if applies & (start + block * BLOCK < count):
            at = start + block * BLOCK + tl.arange(0, BLOCK)
            inside = at < count
            if STORAGE == 0:
                weight = tl.load(value + at, inside)
            elif STORAGE == 1:
                high, low = tl.load(value + at, inside).to(tl.int32), tl.load(rest + at, inside).to(tl.int32)
                weight = ((high << 16) + low).to(tl.float32, bitcast=True)
            else:
                weight = tl.load(rest + at, inside)

            slope = tl.div_rn(tl.load(grad + at, inside), clip)
            mean = tl.load(exp_avg + at, inside)
            mean += one_minus_beta1 * (slope - mean)
            square = beta2 * tl.load(exp_avg_sq + at, inside) + one_minus_beta2 * slope * slope
            weight = weight * decay - tl.div_rn(step_size * mean, tl.div_rn(tl.sqrt_rn(square), root_correction) + eps)
            tl.store(exp_avg + at, mean, inside)
            tl.store(exp_avg_sq + at, square, inside)

            if STORAGE == 0:
                tl.store(value + at, weight, inside)
            elif STORAGE == 3:
                tl.store(rest + at, weight, inside)
                tl.store(value + at, weight.to(tl.float16), inside)
            else:
                # As `split_bits`: ties round away from zero, and a NaN becomes the standard one, which rounding keeps.
                bits = tl.where(weight == weight, weight.to(tl.int32, bitcast=True), 0x7FC00000)
                tl.store(value + at, ((bits + 0x8000) >> 16).to(tl.int16), inside)
                if STORAGE == 1:
                    tl.store(rest + at, bits.to(tl.int16), inside)
                else:
                    tl.store(rest + at, weight, inside)
