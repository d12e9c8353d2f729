"""Kernels of `take`, which picks slices along an axis."""

from __future__ import annotations

import numpy as np

from minqat.core.op import Array
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, Ints, Items, load, offset, store
from minqat.kernels.cpu.movement import clear
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.primitives import LANES
from minqat.ops.grid import channel_layout


@Kernel
def _take(x: Items, y: Items, indices: Ints, count: int, fill: int, outer: int, size: int, inner: int) -> None:
    """Items are codes, or floats' bits. A negative index gives the fill."""
    for o in range(outer):
        for at in range(count):
            source, target = offset(x, (o * size + indices[at]) * inner), offset(y, (o * count + at) * inner)
            whole = 0 if indices[at] < 0 else inner & -LANES
            for i in range(0, whole, LANES):
                store(target, i, load(source, i, LANES), LANES)
            for i in range(whole, inner):
                target[i] = fill if indices[at] < 0 else source[i]


@Kernel
def _take_backward(g: Floats, dx: Floats, indices: Ints, count: int, outer: int, size: int, inner: int) -> None:
    for o in range(outer):
        for at in range(count):
            source, target = offset(g, (o * count + at) * inner), offset(dx, (o * size + indices[at]) * inner)
            for i in range(0, inner if indices[at] >= 0 else 0, LANES):
                store(target, i, load(target, i, inner - i) + load(source, i, inner - i), inner - i)


@launches("take")
def take(program: Program, x: Array, y: Array, *, axis: int, indices: Array, fill: int = 0) -> None:
    items = [each.view(f"i{each.itemsize}") for each in (x, y)]
    program.add(_take, *items, indices.astype(np.int32), len(indices), fill, *channel_layout(x.shape, (axis, axis + 1)))


@launches("take_backward")
def take_backward(program: Program, g: Array, dx: Array, *, axis: int, indices: Array, size: int) -> None:
    clear(program, dx)
    sizes = len(indices), *channel_layout(dx.shape, (axis, axis + 1))
    program.add(_take_backward, g, dx, indices.astype(np.int32), *sizes)
