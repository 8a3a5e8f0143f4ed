"""The Triton source of `colo.kernels.update`. With TRITON_INTERPRET=1 it runs on CPU tensors."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["index"])
def adamw(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    value,
    rest,
    grad,
    exp_avg,
    exp_avg_sq,
    corrections,
    divisor,
    skip,
    index,
    count,
    lr,
    decay,
    one_minus_beta1,
    beta2,
    one_minus_beta2,
    eps,
    STORAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    if tl.load(skip) == 0:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = at < count

        # The numbers are those of `Storage`.
        if STORAGE == 0:
            weight = tl.load(value + at, inside)
        elif STORAGE == 1:
            high = tl.load(value + at, inside).to(tl.int32)
            low = tl.load(rest + at, inside).to(tl.int32)
            weight = ((high << 16) + low).to(tl.float32, bitcast=True)
        else:
            weight = tl.load(rest + at, inside)

        # Triton's `/` and `sqrt` are approximate. These round as torch's do.
        slope = tl.div_rn(tl.load(grad + at, inside), tl.load(divisor))
        mean = tl.load(exp_avg + at, inside)
        mean += one_minus_beta1 * (slope - mean)
        square = beta2 * tl.load(exp_avg_sq + at, inside) + one_minus_beta2 * slope * slope
        step_size = tl.div_rn(lr, tl.load(corrections + 2 * index))
        spread = tl.div_rn(tl.sqrt_rn(square), tl.sqrt_rn(tl.load(corrections + 2 * index + 1))) + eps
        weight = weight * decay - tl.div_rn(step_size * mean, spread)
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
