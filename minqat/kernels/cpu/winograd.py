"""3 × 3 convolutions and their gradients in a quarter of the multiplications (Lavin and Gray, arXiv:1509.09308).

A *tile* of 4 × 4 results reads 6 × 6 pixels. Seen as polynomials, tiles and weights are evaluated at 6 × 6 points.
There a convolution is 36 matrix products, one for each *plane*. Its error is a few times that of a direct float32 sum.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from minqat.core.op import Array, Shape
from minqat.kernels.cpu.instructions import add_floats
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import (
    Floats,
    Ints,
    Longs,
    Routine,
    absent,
    address_of,
    emit_load,
    emit_store,
    offset,
)
from minqat.kernels.cpu.matmul import matmul, product_of
from minqat.kernels.cpu.movement import copy
from minqat.kernels.cpu.program import Program
from minqat.kernels.primitives import LANES, call_llvm, constant, mangled
from minqat.ops.windows import Margins, Window

_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])  # and infinity. These are exact in binary, and amplify errors little
_TILE, _SPAN = 4, 6
_PLANES = _SPAN**2
_NOISE = 2.0**-18  # of a tile's largest plane: more than rounding leaves of a result that is truly 0
_BLOCK = 48  # tiles at a time
_WEIGHTS_A_TILE = 4096  # channels times outputs. More cost more to transform than an image's tiles save


def _evaluation(terms: int) -> Array:
    """(points, terms): from a polynomial's coefficients to its values."""
    return np.vstack([_POINTS[:, None] ** np.arange(terms), np.eye(terms)[-1]])


# Row i of this is the polynomial that is zero at every finite point but point i. Its divisor goes to the weights.
_INTERPOLATION = np.array(
    [np.resize(np.append(np.poly(_POINTS[np.arange(5) != i])[::-1], 0), _SPAN) for i in range(_SPAN)]
)
_OF_WEIGHTS = _evaluation(3) / np.einsum("ij,ij->i", _INTERPOLATION, _evaluation(_SPAN))[:, None]
# Each is applied down and across. Those "to" the planes have a row for each point, and those "from" them a column.
_MATRICES = {
    "pixels to": _INTERPOLATION,
    "weights to": _OF_WEIGHTS,
    "weights from": _OF_WEIGHTS.T,
    "results to": _evaluation(_TILE),
    "results from": _evaluation(_TILE).T,
}


def _magnitude(builder: Any, x: Any) -> Any:
    return call_llvm(builder, f"llvm.fabs.{mangled(x.type)}", x.type, x)


def _larger_magnitude(builder: Any, x: Any, so_far: Any) -> Any:
    size = _magnitude(builder, x)
    return size if so_far is None else builder.select(builder.fcmp_ordered(">", size, so_far), size, so_far)


def _without_noise(builder: Any, result: Any, largest: Any) -> Any:
    """A sum over blank pixels must be exactly 0, or a ReLU would let its gradient through."""
    noise = builder.fmul(largest, constant(largest.type, _NOISE))
    return builder.select(builder.fcmp_ordered("<", _magnitude(builder, result), noise), result.type(None), result)


@intrinsic(prefer_literal=True)
def _transform_vector(_: Any, name: Any, pixels: Any, planes: Any, plane: Any, channel: Any, bias: Any) -> Any:
    """matrix @ square @ matrix.T for one vector of channels. `pixels` has the address of each pixel of the square."""
    matrix, to_planes = _MATRICES[name.literal_value], name.literal_value.endswith("to")

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        _, pixels, planes, plane, channel, bias = values

        def in_image(index: int) -> Any:
            return builder.inttoptr(builder.load(builder.gep(pixels, [channel.type(index)])), planes.type)

        def in_planes(index: int) -> Any:
            return builder.gep(planes, [builder.mul(plane, channel.type(index))])

        def applied(vectors: Sequence[Any], start: Any = None) -> Iterator[Any]:
            for row in matrix:
                total = start
                for factor, vector in [(constant(x.type, float(f)), x) for f, x in zip(row, vectors) if f]:
                    total = (
                        builder.fmul(factor, vector) if total is None else add_floats(builder, factor, vector, total)
                    )
                yield total

        (source, target), (size, given) = (in_image, in_planes)[:: 1 if to_planes else -1], matrix.shape
        start = emit_load(builder, bias, channel) if name.literal_value == "results from" else None
        columns, largest = [], None
        for column in range(given):
            vectors = [emit_load(builder, source(row * given + column), channel) for row in range(given)]
            columns.append(list(applied(vectors)))
            for vector in vectors if start is not None else ():
                largest = _larger_magnitude(builder, vector, largest)
        for row, across in enumerate(zip(*columns)):
            for column, vector in enumerate(applied(across, start)):
                result = vector if largest is None else _without_noise(builder, vector, largest)
                emit_store(builder, target(row * size + column), channel, result)
        return context.get_dummy_value()

    return types.void(name, pixels, planes, types.int64, types.int64, bias), generate


@functools.cache
def _define_transform(name: str) -> Kernel:
    @Kernel
    def transform(
        images: Floats, sources: Ints, spare: Floats, planes: Floats, bias: Floats, addresses: Longs, first: int,
        count: int, tiles: int, square: int, pixels: int, channels: int, plane: int,
    ) -> None:  # fmt: skip
        """For `count` of the batch's tiles. `spare` stands for the pixels that lie outside an image."""
        for number in range(count):
            sample, tile = divmod(first + number, tiles)
            for place in range(square):
                source = sources[tile * square + place]
                addresses[place] = address_of(
                    spare if source < 0 else offset(images, (sample * pixels + source) * channels)
                )
            for channel in range(0, channels, LANES):
                _transform_vector(name, addresses, offset(planes, number * channels), plane, channel, bias)

    return transform


@Kernel
def _multiply_planes(
    product: Routine, a: Floats, a_plane: int, a_row: int, a_step: int, b: Floats, b_plane: int, c: Floats,
    c_plane: int, adds: int, rows: int, columns: int, depth: int,
) -> None:  # fmt: skip
    for k in range(_PLANES):
        left, right, result = (
            (offset(a, k * a_plane), a_row, a_step),
            (offset(b, k * b_plane), columns),
            offset(c, k * c_plane),
        )
        matmul(product, left, right, (result if adds else absent(c), columns), (result, columns), rows, columns, depth)


def suits(images: Shape, weight: Shape, window: Window) -> bool:
    """It does not depend on the batch, so that a sample's bits do not."""
    if window[:2] != ((3, 3), (1, 1)) or window.dilation != (1, 1) or max(window.padding) > 2 or len(weight) > 2:
        return False
    (down, across), channels = window.counts(images), (images[3], weight[0])
    fills_tiles = min(down, across) >= 7 and math.prod(channels) <= _WEIGHTS_A_TILE * (down * across // _TILE**2)
    return fills_tiles and not any(count % LANES for count in channels) and math.prod(channels) <= 1 << 16


class _Planes:
    """The planes of a block of squares of some images, as (_PLANES, squares, channels)."""

    def __init__(self, program: Program, name: str, sources: Array, channels: int, bias: Array | None = None) -> None:
        self.tiles, self.channels, self._program = len(sources), channels, program
        # The gap keeps the planes from fighting over the same sets of the cache.
        self.plane = (1 if name.startswith("weights") else _BLOCK) * channels + LANES
        self.values, self._kernel = program.scratch(_PLANES * self.plane), _define_transform(name)
        spare = np.zeros(channels if sources.min() < 0 else 0, np.float32)
        bias = np.zeros(channels, np.float32) if bias is None and name == "results from" else bias
        self._arguments = sources, spare, self.values, bias, program.scratch(_PLANES, np.int64)

    def transform(self, images: Array, first: int = 0, count: int = 1) -> None:
        sizes = *self._arguments[0].shape, images[0].size // self.channels, self.channels, self.plane
        self._program.add(self._kernel, images, *self._arguments, first, count, *sizes)


def _squares(images: Shape, results: Shape, span: int, padding: Margins = (0, 0, 0, 0)) -> Array:
    """(tiles, span * span): the pixel at each place of the square that goes with each tile of the results, or -1."""
    ends = [
        (size - 1) // _TILE * _TILE + span - have - before
        for size, have, before in zip(results[1:3], images[1:3], padding)
    ]
    return Window((span, span), (_TILE, _TILE), (*padding[:2], ends[0], ends[1]), (1, 1)).sources(images)


def _blocks(tiles: int) -> Iterator[tuple[int, int]]:
    """The first tile and the count of each, which are about even."""
    size = -(-tiles // -(-tiles // _BLOCK))
    size += -size % 6
    return ((first, min(size, tiles - first)) for first in range(0, tiles, size))


_WHOLE_WEIGHT = np.arange(9, dtype=np.int32)[None]


def convolution(
    program: Program, images: Shape, weight: Array, bias: Array | None, results: Shape, padding: Margins
) -> Callable[[Array, Array], None]:
    """What adds the calls for (x, y) of any batch. `weight` is a view of shape (channels, 3, 3, outputs)."""
    channels, outputs = weight.shape[0], weight.shape[3]
    by_tap = program.scratch((1, 3, 3, channels, outputs))
    copy(program, weight, by_tap[0].transpose(2, 0, 1, 3))
    (weights := _Planes(program, "weights to", _WHOLE_WEIGHT, channels * outputs)).transform(by_tap)
    pixels = _Planes(program, "pixels to", _squares(images, results, _SPAN, padding), channels)
    sums = _Planes(program, "results from", _squares(results, results, _TILE), outputs, bias)

    def run(x: Array, y: Array) -> None:
        for first, count in _blocks(len(x) * pixels.tiles):
            pixels.transform(x, first, count)
            operands = pixels.values, pixels.plane, channels, 1, weights.values, weights.plane, sums.values, sums.plane
            program.add(_multiply_planes, product_of(), *operands, False, count, outputs, channels)
            sums.transform(y, first, count)

    return run


def weight_gradient(program: Program, g: Array, x: Array, dw: Array, padding: Margins) -> None:
    """`dw` is a view of shape (channels, 3, 3, outputs)."""
    channels, outputs = x.shape[3], g.shape[3]
    pixels = _Planes(program, "pixels to", _squares(x.shape, g.shape, _SPAN, padding), channels)
    arriving = _Planes(program, "results to", _squares(g.shape, g.shape, _TILE), outputs)
    sums = _Planes(program, "weights from", _WHOLE_WEIGHT, channels * outputs)
    for first, count in _blocks(len(x) * pixels.tiles):
        pixels.transform(x, first, count)
        arriving.transform(g, first, count)
        operands = pixels.values, pixels.plane, 1, channels, arriving.values, arriving.plane, sums.values, sums.plane
        program.add(_multiply_planes, product_of(), *operands, first > 0, channels, outputs, count)
    sums.transform(by_tap := program.scratch((1, 3, 3, channels, outputs)))
    copy(program, by_tap[0].transpose(2, 3, 0, 1), dw.transpose(0, 3, 1, 2))
