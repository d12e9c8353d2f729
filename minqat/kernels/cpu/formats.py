"""Kernels of the storage formats: narrow floats, microscaling, ggml's blocks and integers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from minqat.core.op import Array
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Bytes,
    Floats,
    Ints,
    Shorts,
    as_float,
    convert,
    greatest,
    lane_numbers,
    load,
    offset,
    present,
    splat,
    store,
    total,
)
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.cpu.rounding import load_grids
from minqat.kernels.format_formulas import (
    block_code,
    block_grid,
    block_value,
    fake_quant_float,
    micro_grid,
    micro_value,
    peak_magnitude,
)
from minqat.kernels.formulas import INFINITY, ONE, ZERO, F, Real, read_grid
from minqat.kernels.primitives import LANES, Lanes, absolute, inline, maximum, minimum, rint, where
from minqat.ops.blocks import BLOCK, BLOCK_FORMATS
from minqat.ops.floats import FLOAT_FORMATS
from minqat.ops.microscaling import MICRO_FORMATS

assert BLOCK == 2 * LANES


def _cast(instruction: str, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(values[0], context.get_value_type(Lanes(dtype)))

    return intrinsic(lambda _, lanes: (Lanes(dtype)(lanes), generate))


to_whole, to_real = _cast("fptosi", types.int32), _cast("sitofp", types.float32)


@Kernel
def _fake_float(
    x: Floats, scales: Floats, on: Floats, y: Floats, inside: Bytes,
    channels: int, inner: int, epsilon: int, smallest_normal: int, largest: int,
) -> None:  # fmt: skip
    for channel in range(channels):
        scale = scales[channel] if present(scales) else ONE
        for i in range(0, inner, LANES):
            at, left = channel * inner + i, inner - i
            values = load(x, at, left)
            rounded, fits = fake_quant_float(
                values, scale, as_float(epsilon), as_float(smallest_normal), as_float(largest)
            )
            store(y, at, where(on[0] != 0, rounded, values), left)
            store(inside, at, where(on[0] != 0, convert(fits, np.uint8), 1), left)


@launches("fake_float")
def fake_float(program: Program, x: Array, grid: Array | None, *buffers: Array, format: str) -> None:
    channels, (mantissa_bits, *limits) = 1 if grid is None else grid.shape[1], FLOAT_FORMATS[format]
    program.add(_fake_float, x, grid, *buffers, channels, x.size // channels, 2.0**-mantissa_bits, *limits)


@Kernel
def _fake_microscaled(
    x: Floats, grid: Floats, on: Floats, y: Floats, rows: Floats,
    blocks: int, block: int, epsilon: int, smallest_normal: int, largest: int, zero: int,
) -> None:  # fmt: skip
    """A block is one or two vectors. Their scales take slow divisions, so those have a block in each lane.

    `rows` holds those blocks' peaks, factors and scales.
    """
    element = as_float(epsilon), as_float(smallest_normal), as_float(largest), as_float(zero)
    for start in range(0, blocks, LANES):
        count = min(LANES, blocks - start)
        for lane in range(count):
            at = (start + lane) * block
            front, back = load(x, at, LANES), load(x, at + block - LANES, LANES)
            rows[lane] = greatest(maximum(peak_magnitude(front), peak_magnitude(back)))
        tensor_scale = grid[0] if present(grid) else ONE
        factors, scales = micro_grid(load(rows, 0, count), tensor_scale, present(grid), element[2])
        store(rows, LANES, factors, LANES)
        store(rows, 2 * LANES, scales, LANES)
        for lane in range(count):
            for at in range((start + lane) * block, (start + lane + 1) * block, LANES):
                values = load(x, at, LANES)
                rounded = micro_value(values, rows[LANES + lane], rows[2 * LANES + lane], element)
                store(y, at, where(on[0] != 0, rounded, values), LANES)


@launches("fake_microscaled")
def fake_microscaled(program: Program, x: Array, grid: Array | None, on: Array, y: Array, *, format: str) -> None:
    layout, rows = MICRO_FORMATS[format], program.scratch(3 * LANES)
    program.add(_fake_microscaled, x, grid, on, y, rows, x.size // layout.block, layout.block, *layout.constants)


@inline
def _first_of_size(x: Floats, at: int, magnitude: Real) -> Real:
    for i in range(at, at + BLOCK):
        if absolute(x[i]) == magnitude:
            return x[i]
    return INFINITY


@inline
def _fit_blocks(x: Floats, count: int, grids: Floats, bits: int, has_minimum: int) -> None:
    """`block_grid` of up to LANES blocks, as four rows. Its divisions are slow, so they take a block in each lane."""
    for block in range(count):
        at = block * BLOCK
        front, back = load(x, at, LANES), load(x, at + LANES, LANES)
        high = greatest(where((front != front) | (back != back), INFINITY, maximum(front, back)))
        low = -greatest(maximum(-front, -back))
        if has_minimum and low == ZERO:  # the order decides between 0 and -0, as it does between two peaks
            low = _first_of_size(x, at, ZERO)
        elif not has_minimum and high == -low:
            low = high = _first_of_size(x, at, absolute(high))
        grids[block], grids[LANES + block] = low, high
    lows, highs = load(grids, 0, count), load(grids, LANES, count)
    fitted = block_grid(lows, highs, where(highs < -lows, lows, highs), bits, has_minimum)
    for row in range(4):
        store(grids, row * LANES, fitted[row], LANES)


@inline
def _block_codes(x: Floats, lane: int, grids: Floats, bits: int, has_minimum: int) -> tuple[Real, ...]:
    """For one of the blocks just fitted: the two halves of its codes, and its stored scale and minimum."""
    at, origin, inverse = lane * BLOCK, grids[lane], grids[LANES + lane]
    front = block_code(load(x, at, LANES), origin, inverse, bits, has_minimum)
    back = block_code(load(x, at + LANES, LANES), origin, inverse, bits, has_minimum)
    return front, back, grids[2 * LANES + lane], grids[3 * LANES + lane]


# By integer arithmetic, because LLVM's half type needs a run-time library on a CPU without F16C.
@inline
def _store_half(data: Bytes, at: int, value: Real) -> None:
    """`value` is one that float16 holds."""
    word: Any = F(value).view(np.int32)
    normal = min(0x7C00, ((word & 0x7FFFFFFF) >> 13) - (112 << 10))
    half = (normal if normal >= 0x400 else int(absolute(value) * F(2**24))) | (word >> 16) & 0x8000
    data[at], data[at + 1] = half & 0xFF, half >> 8


@inline
def _load_half(data: Bytes, at: int) -> Real:
    half = np.int64(data[at]) | (np.int64(data[at + 1]) & 0x7F) << 8
    exponent_offset = 224 << 10 if half >= 0x7C00 else 112 << 10
    magnitude = as_float((half + exponent_offset) << 13) if half >= 0x400 else F(half) * F(2.0**-24)
    return -magnitude if data[at + 1] >= 0x80 else magnitude


@inline
def _store_block(data: Bytes, at: int, size: int, block: tuple[Real, ...], bits: int, has_minimum: int) -> None:
    front_codes, back_codes, scale, least = block
    front, back, end = to_whole(front_codes), to_whole(back_codes), at + size
    _store_half(data, at, scale)
    if has_minimum:
        _store_half(data, at + 2, least)
    if bits == 5:
        fifth = total((front >> 4 | (back >> 4) << LANES) << lane_numbers())
        for byte in range(4):
            data[end - LANES - 4 + byte] = fifth >> 8 * byte & 0xFF
    if bits == 8:
        store(data, end - BLOCK, convert(front, np.uint8), LANES)
    store(data, end - LANES, convert(back if bits == 8 else front & 15 | back << 4, np.uint8), LANES)


@Kernel
def _encode_blocks(
    x: Floats, halves: Shorts, data: Bytes, words: Ints, widened: Floats, grids: Floats,
    blocks: int, size: int, bits: int, has_minimum: int,
) -> None:  # fmt: skip
    """The values are float32 in `x`, or bfloat16 in `halves`. `words` and `widened` are the same memory."""
    for start in range(0, blocks, LANES):
        count = min(LANES, blocks - start)
        for i in range(0, count * BLOCK if present(halves) else 0, LANES):
            store(words, i, convert(load(halves, start * BLOCK + i, LANES), np.int32) << 16, LANES)
        source = widened if present(halves) else offset(x, start * BLOCK)
        _fit_blocks(source, count, grids, bits, has_minimum)
        for lane in range(count):
            block = _block_codes(source, lane, grids, bits, has_minimum)
            _store_block(data, (start + lane) * size, size, block, bits, has_minimum)


@launches("encode_blocks")
def encode_blocks(program: Program, x: Array, data: Array, *, format: str) -> None:
    layout, widened, grids = BLOCK_FORMATS[format], program.scratch(LANES * BLOCK), program.scratch(4 * LANES)
    values = (x, None) if x.dtype == np.float32 else (None, x)
    program.add(_encode_blocks, *values, data, widened, widened, grids, x.size // BLOCK, layout.nbytes, *layout)


@Kernel
def _decode_blocks(data: Bytes, y: Floats, blocks: int, size: int, bits: int, has_minimum: int) -> None:
    for block in range(blocks):
        at, end = block * size, (block + 1) * size
        scale, least = _load_half(data, at), _load_half(data, at + 2) if has_minimum else ZERO
        for half in range(2):
            if bits == 8:
                codes = convert(load(data, end - BLOCK + half * LANES, LANES), np.int32) << 24 >> 24
            else:
                codes = convert(load(data, end - LANES, LANES), np.int32) >> 4 * half & 15
            if bits == 5:
                fifth = end - LANES - 4 + 2 * half
                flags = splat(np.int32(np.int64(data[fifth]) | np.int64(data[fifth + 1]) << 8))
                codes = codes | (flags >> lane_numbers() & 1) << 4
            values = block_value(to_real(codes), scale, least, bits, has_minimum)
            store(y, block * BLOCK + half * LANES, values, LANES)


@launches("decode_blocks")
def decode_blocks(program: Program, data: Array, y: Array, *, format: str) -> None:
    layout = BLOCK_FORMATS[format]
    program.add(_decode_blocks, data, y, y.size // BLOCK, layout.nbytes, *layout)


@Kernel
def _fake_blocks(x: Floats, on: Floats, y: Floats, grids: Floats, blocks: int, bits: int, has_minimum: int) -> None:
    for start in range(0, blocks, LANES):
        count, source = min(LANES, blocks - start), offset(x, start * BLOCK)
        _fit_blocks(source, count, grids, bits, has_minimum)
        for lane in range(count):
            front, back, scale, least = _block_codes(source, lane, grids, bits, has_minimum)
            for at, codes in (((start + lane) * BLOCK, front), ((start + lane) * BLOCK + LANES, back)):
                values = block_value(codes, scale, least, bits, has_minimum)
                store(y, at, where(on[0] != 0, values, load(x, at, LANES)), LANES)


@launches("fake_blocks")
def fake_blocks(program: Program, x: Array, on: Array, y: Array, *, format: str) -> None:
    program.add(_fake_blocks, x, on, y, program.scratch(4 * LANES), x.size // BLOCK, *BLOCK_FORMATS[format])


@inline
def _integer_code(x: Real, grid: Any) -> Real:
    scale, zero_point, qmin, qmax, _ = grid
    return to_whole(minimum(qmax, maximum(qmin, rint(x / scale) + zero_point)))


@Kernel
def _encode_integers(x: Floats, grids: Floats, codes: Ints, size: int, scales: int, start: int, run: int) -> None:
    at, owner, stop = 0, start // run % scales, min(size, run - start % run)
    while at < size and run == 1:  # a scale in each lane
        count = min(LANES, size - at, scales - owner)
        store(codes, at, _integer_code(load(x, at, count), load_grids(grids, owner, scales, count)), count)
        at, owner = at + count, owner + count if owner + count < scales else 0
    while at < size:
        grid = read_grid(grids, owner, scales)
        for i in range(at, stop, LANES):
            store(codes, i, _integer_code(load(x, i, stop - i), grid), stop - i)
        at, owner, stop = stop, owner + 1 if owner + 1 < scales else 0, min(size, stop + run)


@launches("encode_integers")
def encode_integers(program: Program, x: Array, grid: Array, codes: Array, *, start: int, run: int) -> None:
    program.add(_encode_integers, x, grid, codes, x.size, grid.shape[1], start, run)
