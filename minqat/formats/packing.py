"""Codes of 2 to 16 bits, end to end in bytes.

Code i takes bits i * bits onward of a little-endian stream, in two's complement if it is signed, and the last
byte is filled with zeros. At 4 bits that is ONNX's layout: the first code of a pair is the low nibble.
"""

import math
from collections.abc import Iterator

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Shape
from minqat.formats.codes import Codes

_PIECE = 2**17  # codes at a time: a multiple of 8, so that every piece starts on a byte


def packed_size(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def _overlaps(bits: int) -> Iterator[tuple[slice, slice, int]]:
    """The layout repeats. For each code and byte of a period that meet: their strides, and the code's offset."""
    period = 8 // math.gcd(8, bits)
    for code in range(period):
        for byte in range(code * bits // 8, packed_size(code + 1, bits)):
            yield slice(code, None, period), slice(byte, None, period * bits // 8), code * bits - 8 * byte


def pack(codes: Array, bits: int) -> Array:
    """The low `bits` bits of each code, in C order, as a vector of uint8."""
    flat, unsigned = np.ravel(codes), Codes(bits, signed=False)
    packed = np.zeros(packed_size(flat.size, bits), np.uint8)
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE].astype(unsigned.dtype) & unsigned.qmax
        for which, where, offset in _overlaps(bits):
            part = piece[which] << offset if offset >= 0 else piece[which] >> -offset
            packed[start * bits // 8 :][where][: part.size] |= part.astype(np.uint8)
    return packed


def unpack(packed: Array, bits: int, shape: Shape, signed: bool = True) -> Array:
    """The inverse of `pack`, in the narrowest integer type that holds the codes."""
    count, unsigned = math.prod(shape), Codes(bits, signed=False)
    if packed.dtype != np.uint8 or packed.shape != (size := packed_size(count, bits),):
        raise MinqatError(f"{count} codes of {bits} bits cannot be {packed.dtype} of shape {packed.shape}.")
    codes = np.zeros(count, unsigned.dtype)
    for start in range(0, count, _PIECE):
        for which, where, offset in _overlaps(bits):
            target = codes[start : start + _PIECE][which]
            part = packed[start * bits // 8 : size][where][: target.size].astype(unsigned.dtype)
            target |= part >> offset if offset >= 0 else part << -offset
    # Up to the top and back, which drops the neighbours' bits and extends the sign.
    spare = 8 * codes.itemsize - bits
    codes <<= spare
    result = codes.view(Codes(bits, signed).dtype)
    result >>= spare
    return result.reshape(shape)
