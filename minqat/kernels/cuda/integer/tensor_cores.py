"""Products of 8-bit codes and weights on the tensor cores: convolutions, and linear layers as the case of one tap.

A row of the product is one window. A block reads 64 of them straight from the images, 64 terms at a time, and narrows
them to bytes in shared memory. Each of its 2 x 2 warps then makes 32 x 32 sums with `warp_product`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.kernels.cuda.integer.products import Product, empty_square, in_words, padded, write_square
from minqat.kernels.cuda.integer.requantize import requantizer_at
from minqat.kernels.cuda.intrinsics import (
    QUAD,
    WARP,
    barrier,
    each,
    load_quad,
    low_bytes,
    offset,
    retyped,
    scatter,
    shared_memory,
    split,
    thread,
    warp_product,
)
from minqat.kernels.cuda.kernel import Ints, Kernel, Longs, Shorts, ShortsOut
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, ceil_divide
from minqat.kernels.cuda.threads import gather_quad
from minqat.kernels.primitives import inline

_HEIGHT, _WIDTH, _WORDS = 64, 64, 16  # of a block's tile, and its depth in words of four terms
_SIDE = 32  # of a warp's part of the tile
_THREADS = 4 * WARP  # they need so many registers that a multiprocessor would hold only one block of twice as many
_MMA = 8  # the rows and the columns of one instruction
_PANEL = _HEIGHT * _WORDS
_STAGED_ROWS = tuple(range(0, _HEIGHT, _THREADS // _WORDS))  # a thread stages one word of each, counted from its first
_EACH_SHORT, _EACH_BYTE = 0x0001_0001_0001_0001, 0x0101_0101  # times these, a number fills an int64 or an int32


def _centre(grid: QParams) -> int | None:
    """What makes a grid's codes int8. Taking 128 from a uint8 only flips its top bit."""
    return next((centre for centre in (0, 128) if centre - 128 <= grid.qmin and grid.qmax < centre + 128), None)


def takes(product: Product) -> bool:
    return product.is_narrow and _centre(product.source) is not None


def _fragments(product: Product, taps: int) -> Array:
    """The weight in the order in which lanes load it: (groups, strips of 32 outputs, steps, 4 loads, lanes, 4 words).

    Each tap is filled up to whole words, so no word has terms of two pixels. An instruction leaves columns 2t and
    2t + 1 with the lanes of number t modulo 4. So that a lane gets four adjacent outputs from two instructions, column
    2t + i of instruction j is output 4t + 2j + i, in each 16.
    """
    by_tap = product.centred.reshape(product.groups, product.outputs, taps, -1)
    words = in_words(by_tap).reshape(product.groups, product.outputs, -1)
    words = padded(padded(words, 1, _WIDTH), 2, _WORDS)
    # (groups, strips, halves, t, j, i, steps, words) becomes (groups, strips, steps, halves, j, t, i, words).
    split_up = words.reshape(product.groups, -1, 2, 4, 2, 2, words.shape[2] // _WORDS, _WORDS)
    return np.ascontiguousarray(split_up.transpose(0, 1, 6, 2, 4, 3, 5, 7))


@inline
def _window_of(row: int, top: int, rows: int, windows: int, taps: int, sample_size: int) -> tuple[int, np.int32]:
    """Where a row's image starts in x, and its taps in `sources`. A row past the last repeats that one."""
    sample, window = split(min(top + row, rows - 1), windows)
    return sample * sample_size, np.int32(window * taps)


@inline
def _pixel_of(start: int, sources: Ints) -> int:
    return sources[start]


@inline
def _aligned_codes(image: int, pixel: int, x: Shorts, pixel_size: int, padding: int, count: int) -> int:
    """Four int16 codes of one pixel, in an int64. `count` of its channels are left, and the others weigh zero."""
    return padding if pixel < 0 else retyped(offset(x, image + pixel * pixel_size), np.int64)[0]


@inline
def _ragged_codes(image: int, pixel: int, x: Shorts, pixel_size: int, padding: int, count: int) -> int:
    a, b, c, d = gather_quad(x, image + pixel * pixel_size, 1, 0 if pixel < 0 else min(count, QUAD))
    return padding if pixel < 0 else a & 0xFFFF | (b & 0xFFFF) << 16 | (c & 0xFFFF) << 32 | d << 48


@inline
def _narrowed(codes: int, centre: int) -> np.int32:
    return np.int32(low_bytes(codes) ^ centre * _EACH_BYTE)


@inline
def _four_quads(words: Ints, at: int, step: int) -> Any:
    first, second = load_quad(words, at), load_quad(words, at + step)
    return first, second, load_quad(words, at + 2 * step), load_quad(words, at + 3 * step)


def _kernel(name: str, read_codes: Any) -> Kernel:
    @inline
    def fetch(
        word: int, x: Shorts, images: Any, starts: Any, sources: Ints, taps: int, groups: int, channels: int,
        padding: int,
    ) -> Any:  # fmt: skip
        """This word of each of a thread's rows. One past the last tap repeats that tap, and weighs zero."""
        tap, word = split(word, (channels + QUAD - 1) // QUAD)
        pixels, first = each(_pixel_of, starts, offset(sources, min(tap, taps - 1))), QUAD * word
        return each(read_codes, images, pixels, offset(x, first), groups * channels, padding, channels - first)

    def multiply(
        block: int, x: Shorts, weight: Ints, requantizers: Longs, y: ShortsOut, rows: int, outputs: int, steps: int,
        centre: int, zero: int, sources: Ints, windows: int, taps: int, pixels: int, groups: int, channels: int,
    ) -> None:  # fmt: skip
        """`outputs` and `channels` are those of one group. Weight and requantizers are padded to whole tiles."""
        tiles_across = (outputs + _WIDTH - 1) // _WIDTH
        rest, across = split(block, tiles_across)
        down, group = split(rest, groups)
        top, x, padding = down * _HEIGHT, offset(x, group * channels), (zero & 0xFFFF) * _EACH_SHORT

        # What this thread stages.
        (first_row, word), sample_size = split(thread(), _WORDS), pixels * groups * channels
        images, starts = each(_window_of, _STAGED_ROWS, top + first_row, rows, windows, taps, sample_size)

        # What its warp multiplies.
        warp, lane = split(thread(), WARP)
        band, strip = split(warp, _WIDTH // _SIDE)
        strip += across * (_WIDTH // _SIDE)
        first_column = group * tiles_across * _WIDTH + strip * _SIDE  # among those of all groups
        weight = offset(weight, first_column * steps * _WORDS)
        left_sums, right_sums = empty_square(), empty_square()

        codes = fetch(word, x, images, starts, sources, taps, groups, channels, padding)
        for step in range(steps):
            # Two panels take turns, so one barrier a step keeps their writers and readers apart.
            panel = offset(shared_memory(np.int32), (step & 1) * _PANEL)
            scatter(panel, thread(), _THREADS, len(_STAGED_ROWS), each(_narrowed, codes, centre))
            barrier()
            if step + 1 < steps:  # these loads are under way while the warp multiplies
                codes = fetch((step + 1) * _WORDS + word, x, images, starts, sources, taps, groups, channels, padding)
            # Eight rows are 32 quads, one for each lane, so these loads meet no bank conflict.
            inputs = _four_quads(panel, band * _SIDE * _WORDS + QUAD * lane, _MMA * _WORDS)
            weights = _four_quads(weight, step * _SIDE * _WORDS + QUAD * lane, _MMA * _WORDS)
            left_sums = warp_product(left_sums, inputs, (weights[0], weights[1]))
            right_sums = warp_product(right_sums, inputs, (weights[2], weights[3]))

        row, quad = split(lane, QUAD)
        row, column, half = top + band * _SIDE + row, strip * _SIDE + QUAD * quad, _SIDE // 2
        y, mine = offset(y, (row * groups + group) * outputs + column), first_column + QUAD * quad
        apart, rows_left = _MMA * groups * outputs, (rows - row + _MMA - 1) // _MMA
        write_square(y, apart, left_sums, requantizer_at(requantizers, mine), rows_left, outputs - column)
        y, column, mine = offset(y, half), column + half, mine + half
        write_square(y, apart, right_sums, requantizer_at(requantizers, mine), rows_left, outputs - column)

    return Kernel(multiply, _THREADS, name)


_ALIGNED, _RAGGED = _kernel("int_tensor_cores", _aligned_codes), _kernel("int_tensor_cores_ragged", _ragged_codes)


def add_convolution(program: Program, product: Product, x: DeviceArray, y: DeviceArray, *layout: Any) -> None:
    """`layout` is what `gathering` gives."""
    centre, (_, _, taps, _, _, channels) = _centre(product.source), layout
    assert centre is not None
    weight, requantizers = _fragments(product, taps), padded(product.requantizers(centre), -2, _WIDTH)
    rows, steps = y.size // (product.groups * product.outputs), weight.shape[2]
    blocks = ceil_divide(rows, _HEIGHT) * product.groups * ceil_divide(product.outputs, _WIDTH)
    arrays = x, program.constant(weight), program.constant(requantizers), y
    numbers = rows, product.outputs, steps, centre, product.source.zero_point[0]
    kernel = _ALIGNED if channels % QUAD == 0 and x.offset % (QUAD * x.dtype.itemsize) == 0 else _RAGGED
    program.add(kernel, blocks, *arrays, *numbers, *layout, shared_bytes=2 * 4 * _PANEL)


def add_linear(program: Program, product: Product, x: DeviceArray, y: DeviceArray) -> None:
    """Each row is an image of one pixel."""
    sources = program.constant(np.zeros((1, 1), np.int32))
    add_convolution(program, product, x, y, sources, 1, 1, 1, product.groups, product.inputs)
