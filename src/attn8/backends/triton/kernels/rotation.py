"""The rotation that spreads a loud channel over its neighbours before they are rounded."""

import triton
import triton.language as tl

from attn8.backends.triton.kernels.arguments import INTERPRETED
from attn8.backends.triton.kernels.formats import bfloat16_bits

BLOCK = tl.constexpr(64)  # The most channels that are mixed.


@triton.jit
def _places(SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SIZE)[:, None] * BLOCK + tl.arange(0, SIZE)[None, :]


@triton.jit
def store_hadamard(to: tl.tensor) -> None:
    """Ones and minus ones in bfloat16, which are quicker to read than to work out."""
    index = tl.arange(0, BLOCK)
    parity = index[:, None] & index[None, :]
    parity ^= parity >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    # Irregular signs, so that the rotation does not gather a regular pattern in one channel.
    parity ^= (((index * index * 7 + index * 3) >> 3) % 5 < 2).to(tl.int32)[:, None]
    bits = 0x3F80 | parity << 15
    tl.store(to.to(tl.pointer_type(tl.int16)) + _places(BLOCK), bits.to(tl.int16))


@triton.jit
def as_operand(x: tl.tensor) -> tl.tensor:
    """bfloat16 has the range of any input, and rounds far less than the codes will."""
    if INTERPRETED:  # It cannot multiply that.
        return (bfloat16_bits(x) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.bfloat16)


@triton.jit
def load_hadamard(at: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """For rows of this width."""
    bits = tl.load(at.to(tl.pointer_type(tl.int16)) + _places(BLOCK if WIDTH > BLOCK else WIDTH))
    if INTERPRETED:
        return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return bits.to(tl.bfloat16, bitcast=True)


@triton.jit
def rotate(x: tl.tensor, hadamard: tl.tensor) -> tl.tuple:
    """The rows after an orthonormal transform, and the unit that they are in."""
    SIZE: tl.constexpr = hadamard.shape[0]
    blocks = tl.reshape(as_operand(x), [x.numel // SIZE, SIZE])
    return tl.reshape(tl.dot(blocks, hadamard), x.shape), SIZE**-0.5
