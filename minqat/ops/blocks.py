"""ggml's block formats, byte for byte. Each run of 32 values along the last axis has a float16 scale of its own.

A block is the scale; the minimum, in Q4_1 and Q5_1; the codes' fifth bits, in Q5_0 and Q5_1; then the codes. Byte
j of those holds the low four bits of values j and j + 16, except in Q8_0, whose codes are int8.

An op cannot raise. So a block that holds NaN or infinity, or whose scale or minimum overflows float16, is given
an infinite scale and zeros, and decodes as NaN.
"""

from typing import NamedTuple

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import like_first, require

BLOCK = 32


class BlockLayout(NamedTuple):
    bits: int
    has_minimum: bool

    @property
    def header(self) -> int:
        return 4 if self.has_minimum else 2

    @property
    def nbytes(self) -> int:
        return self.header + BLOCK * self.bits // 8

    @property
    def zero_point(self) -> int:
        return 0 if self.has_minimum or self.bits == 8 else 2 ** (self.bits - 1)


BLOCK_FORMATS = {
    "q4_0": BlockLayout(4, False),
    "q4_1": BlockLayout(4, True),
    "q5_0": BlockLayout(5, False),
    "q5_1": BlockLayout(5, True),
    "q8_0": BlockLayout(8, False),
}


@np.errstate(all="ignore")
def block_codes(x: Array, layout: BlockLayout) -> tuple[Array, Array, Array]:
    """For each block, a row of codes and its float16 scale and minimum. The codes come from the float32 scale."""
    blocks, top = x.astype(np.float32, copy=False).reshape(-1, BLOCK), 2**layout.bits - 1
    minimum = np.zeros((len(blocks), 1), np.float32)
    if layout.has_minimum:
        minimum = np.take_along_axis(blocks, blocks.argmin(1, keepdims=True), 1)  # the first, if 0 and -0 tie
        scale = np.abs(blocks.max(1, keepdims=True) - minimum) / top
    elif layout.bits == 8:
        scale = np.abs(blocks).max(1, keepdims=True) / 127
    else:  # the first value of largest magnitude takes the lowest code, whatever its sign
        scale = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1) / -layout.zero_point
    inverse = np.where(scale == 0, 0, 1 / scale)
    exact = (blocks - minimum) * inverse
    if layout.bits == 8:
        codes = np.trunc(exact) + np.trunc(2 * (exact - np.trunc(exact)))  # ties away from zero
    else:
        codes = np.minimum(np.trunc(exact + (layout.zero_point + 0.5)), top)
    scale, minimum = scale.astype(np.float16), minimum.astype(np.float16)
    fits = np.isfinite(scale) & np.isfinite(minimum)
    # Where the inverse overflows, the float16 scale is 0 and any code would do. ggml on x86 writes 0.
    codes = np.where(fits & np.isfinite(inverse), codes, 0).astype(np.int8)
    return codes, np.where(fits, scale, np.inf), np.where(fits, minimum, 0)


@np.errstate(invalid="ignore")
def block_values(codes: Array, scale: Array, minimum: Array, layout: BlockLayout) -> Array:
    values = (codes - layout.zero_point).astype(np.float32) * np.where(np.isfinite(scale), scale, np.nan)
    return values + minimum if layout.has_minimum else values


def encode_blocks(x: Array, *, format: str) -> Array:
    """float32 or bfloat16 values (..., 32 * n) as the bytes of n blocks a row."""
    layout = BLOCK_FORMATS[format]
    codes, scale, minimum = block_codes(x, layout)
    fields = [scale, minimum] if layout.has_minimum else [scale]
    if layout.bits == 5:
        fields.append(np.packbits(codes >> 4, axis=1, bitorder="little"))
    fields.append(codes if layout.bits == 8 else codes[:, :16] & 15 | codes[:, 16:] << 4)
    data = np.hstack([field.view(np.uint8) for field in fields])
    return data.reshape(*x.shape[:-1], x.shape[-1] // BLOCK * layout.nbytes)


def block_header(data: Array, layout: BlockLayout) -> tuple[Array, Array]:
    """The scales and minimums of encoded blocks, as columns."""
    halves = np.ascontiguousarray(data).reshape(-1, layout.nbytes).view(np.float16)
    return halves[:, :1], halves[:, 1:2] if layout.has_minimum else np.broadcast_to(np.float16(0), (len(halves), 1))


def stored_codes(data: Array, layout: BlockLayout) -> Array:
    body = data.reshape(-1, layout.nbytes)[:, layout.header :]
    if layout.bits == 8:
        return body.astype(np.int8)
    codes = np.hstack([body[:, -16:] & 15, body[:, -16:] >> 4])
    if layout.bits == 5:
        codes |= np.unpackbits(body[:, :4], axis=1, bitorder="little") << 4
    return codes.view(np.int8)


def decode_blocks(data: Array, *, format: str) -> Array:
    layout = BLOCK_FORMATS[format]
    values = block_values(stored_codes(data, layout), *block_header(data, layout), layout)
    return values.reshape(*data.shape[:-1], data.shape[-1] // layout.nbytes * BLOCK)


def fake_blocks(x: Array, on: Array, *, format: str) -> Array:
    """Encode and decode, unless `on` is 0."""
    layout = BLOCK_FORMATS[format]
    return block_values(*block_codes(x, layout), layout).reshape(x.shape) if on else x


def _resized(spec: Spec, before: int, after: int, dtype: type) -> Spec:
    require(spec.shape and spec.shape[-1] % before == 0, f"Rows of shape {spec.shape} are not blocks of {before}.")
    return Spec((*spec.shape[:-1], spec.shape[-1] // before * after), np.dtype(dtype))


define(
    "encode_blocks",
    encode_blocks,
    infer=lambda x, format: _resized(x, BLOCK, BLOCK_FORMATS[format].nbytes, np.uint8),
    exact=True,
    host_only=True,
)
define(
    "decode_blocks",
    decode_blocks,
    infer=lambda data, format: _resized(data, BLOCK_FORMATS[format].nbytes, BLOCK, np.float32),
    exact=True,
    host_only=True,
)
define(
    "fake_blocks",
    fake_blocks,
    infer=lambda x, on, format: like_first(x, _resized(x, BLOCK, BLOCK, np.float32)),
    gradient=lambda node, g: [g, None],
    batch_axis=by_sample(0, rank=2),  # a block's scale holds all its values,
    exact=True,
)
