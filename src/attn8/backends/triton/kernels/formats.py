"""Reading, rounding and writing numbers."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import INFINITY, INTERPRETED

_LARGEST_FLOAT16 = tl.constexpr(65504.0)
# Of a float16's remainder, in the second plane of wide codes.
REMAINDER_SCALE = tl.constexpr(2.0**10)
# An integer below 2^22 that is added to these bits is added to the float that they stand for.
BIAS_BITS, BIAS = tl.constexpr(0x4B400000), tl.constexpr(12582912.0)


@triton.jit
def _decode_fp8(
    bits: tl.tensor, MANTISSA: tl.constexpr, ZERO: tl.constexpr, is_nan: tl.tensor
) -> tl.tensor:
    magnitude = bits & 127
    normal = ((magnitude << (23 - MANTISSA)) + ((127 - ZERO) << 23)).to(tl.float32, bitcast=True)
    subnormal = magnitude.to(tl.float32) * (1.0 / (1 << (ZERO - 1 + MANTISSA)))
    size = tl.where(magnitude < (1 << MANTISSA), subnormal, normal)
    return tl.where(is_nan, float("nan"), tl.where(bits > 127, -size, size))


@triton.jit
def load_floats(at: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr = None) -> tl.tensor:
    """Zeros outside. FP8 arrives as bytes: not every chip, nor the interpreter, converts it."""
    stored = tl.load(at, inside, other=0.0)
    if INTERPRETED and stored.dtype == tl.bfloat16:  # It has no arithmetic for that.
        x = (stored.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float8_e4m3fn":
        x = _decode_fp8(stored.to(tl.int32), 3, 7, (stored & 127) == 127)
    elif DTYPE == "float8_e4m3fnuz":
        x = _decode_fp8(stored.to(tl.int32), 3, 8, stored == 128)
    elif DTYPE == "float8_e5m2":
        x = _decode_fp8(stored.to(tl.int32), 2, 15, (stored & 127) >= 124)
    else:
        x = stored.to(tl.float32)
    return x


@triton.jit
def bfloat16_bits(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@triton.jit
def store_floats(at: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    if INTERPRETED and at.dtype.element_ty == tl.bfloat16:  # It would truncate.
        tl.store(at, bfloat16_bits(x).to(tl.int16).to(tl.bfloat16, bitcast=True), inside)
    elif at.dtype.element_ty == tl.float16:
        # Rounding errors must not turn the largest values into infinities.
        overflows = (tl.abs(x) > _LARGEST_FLOAT16) & (tl.abs(x) != INFINITY)
        top = tl.where(x < 0, -_LARGEST_FLOAT16, _LARGEST_FLOAT16)
        tl.store(at, tl.where(overflows, top, x).to(tl.float16), inside)
    else:
        tl.store(at, x.to(at.dtype.element_ty), inside)


@triton.jit
def binade(x: tl.tensor) -> tl.tensor:
    """The largest power of two that is at most |x|."""
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def inverse_binade(x: tl.tensor) -> tl.tensor:
    """1 / binade(x), without a division."""
    return (0x7F000000 - (x.to(tl.int32, bitcast=True) & 0x7F800000)).to(tl.float32, bitcast=True)


@triton.jit
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def row_sizes(x: tl.tensor) -> tl.tuple:
    """Each row's largest magnitude, or zero if it is not finite; and whether it is finite."""
    if INTERPRETED:  # It takes a Python call for each step of any other reduction than its own.
        sizes = tl.max(tl.where(x == x, tl.abs(x), INFINITY), 1)
    else:
        sizes = tl.reduce(tl.abs(x), 1, _larger_or_nan)
    return tl.where(sizes < INFINITY, sizes, 0.0), sizes < INFINITY


@triton.jit
def round_to_e4m3(x: tl.tensor) -> tl.tensor:
    shifter = tl.maximum(binade(x), 1.0 / 64) * (1.5 * (1 << 20))
    return (x + shifter) - shifter


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    return (x + BIAS).to(tl.int32, bitcast=True) - BIAS_BITS


@triton.jit
def encode(x: tl.tensor, FORMAT: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    if FORMAT == "int8":
        codes = (x + BIAS).to(tl.int32, bitcast=True).to(tl.int8)
    elif FORMAT == "fp16":
        codes = x.to(tl.float16)
    elif R.round_by_hand:
        codes = round_to_e4m3(x).to(R.fp8)
    else:
        codes = x.to(R.fp8)
    return codes


@triton.jit
def holding(at: tl.tensor, FORMAT: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    """The address as one of such codes."""
    CODE: tl.constexpr = tl.int8 if FORMAT == "int8" else R.fp8 if FORMAT == "fp8" else tl.float16
    return at.to(tl.pointer_type(CODE))


@triton.jit
def in_operand_order(weights: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """A thread gets two neighbouring scores of every 8, but must supply four weights in a row."""
    if R.operand_order:
        ROWS: tl.constexpr = weights.shape[0]
        KEYS: tl.constexpr = weights.shape[1]
        grouped = tl.reshape(weights, [ROWS, KEYS // 16, 2, 4, 2])
        weights = tl.reshape(tl.permute(grouped, 0, 1, 3, 2, 4), [ROWS, KEYS])
    return weights


@triton.jit
def key_at(position: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """The key that `in_operand_order` puts there."""
    if R.operand_order:
        position = (position & -15) | (position & 2) << 2 | (position & 12) >> 1
    return position
