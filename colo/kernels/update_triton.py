"""The Triton source of `colo.kernels.update`. With TRITON_INTERPRET=1 it runs on CPU tensors."""

import triton
import triton.language as tl

# A kernel can read only those globals that are constexpr. These three are numbers of `update.Storage`.
FP32 = tl.constexpr(0)
SPLIT = tl.constexpr(1)
FP16_MASTER = tl.constexpr(3)
COLUMNS = tl.constexpr(7)  # of the table: the first program, the number of elements, and five addresses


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
    program = tl.program_id(0)
    index = 0
    for bit in tl.static_range(ROW_BITS):
        later = index + (1 << (ROW_BITS - 1 - bit))
        first = tl.load(table + COLUMNS * tl.minimum(later, rows - 1))
        index = tl.where((later < rows) & (first <= program), later, index)
    row = table + COLUMNS * index
    start = (program - tl.load(row)) * (BLOCK * BLOCKS)  # this program's first element
    count = tl.load(row + 1)

    # bf16 is handled as its bits.
    if STORAGE == FP32:
        value = tl.load(row + 2).to(tl.pointer_type(tl.float32))
    elif STORAGE == FP16_MASTER:
        value = tl.load(row + 2).to(tl.pointer_type(tl.float16))
    else:
        value = tl.load(row + 2).to(tl.pointer_type(tl.int16))
    rest = tl.load(row + 3).to(tl.pointer_type(tl.int16 if STORAGE == SPLIT else tl.float32))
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
    clip = tl.load(divisor)
    applies = tl.load(skip) == 0

    for block in range(BLOCKS):
        if applies & (start + block * BLOCK < count):
            at = start + block * BLOCK + tl.arange(0, BLOCK)
            inside = at < count

            # Read the weight in fp32.
            if STORAGE == FP32:
                weight = tl.load(value + at, inside)
            elif STORAGE == SPLIT:
                high = tl.load(value + at, inside).to(tl.int32)
                low = tl.load(rest + at, inside).to(tl.int32)
                weight = ((high << 16) + low).to(tl.float32, bitcast=True)
            else:
                weight = tl.load(rest + at, inside)

            # AdamW's step.
            clipped = tl.div_rn(tl.load(grad + at, inside), clip)
            mean = tl.load(exp_avg + at, inside)
            mean += one_minus_beta1 * (clipped - mean)
            square = beta2 * tl.load(exp_avg_sq + at, inside) + one_minus_beta2 * clipped * clipped
            weight = weight * decay - tl.div_rn(step_size * mean, tl.div_rn(tl.sqrt_rn(square), root_correction) + eps)
            tl.store(exp_avg + at, mean, inside)
            tl.store(exp_avg_sq + at, square, inside)

            # Write the weight back as it is stored.
            if STORAGE == FP32:
                tl.store(value + at, weight, inside)
            elif STORAGE == FP16_MASTER:
                tl.store(rest + at, weight, inside)
                tl.store(value + at, weight.to(tl.float16), inside)
            else:
                # As `split_bits`: ties round away from zero, and a NaN becomes the standard one, which rounding keeps.
                bits = tl.where(weight == weight, weight.to(tl.int32, bitcast=True), 0x7FC00000)
                tl.store(value + at, ((bits + 0x8000) >> 16).to(tl.int16), inside)
                if STORAGE == SPLIT:
                    tl.store(rest + at, bits.to(tl.int16), inside)
                else:
                    tl.store(rest + at, weight, inside)
