"""Kernels that apply a formula to each value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from minqat.core.op import Array
from minqat.kernels import activations, formulas, strides
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, as_float, load, splat, store
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.cpu.rounding import grid_or_off
from minqat.kernels.primitives import LANES


def _define_unary(name: str, formula: Callable[..., Any]) -> None:
    @Kernel
    def unary(x: Floats, y: Floats, size: int) -> None:
        for i in range(0, size, LANES):
            store(y, i, formula(load(x, i, size - i)), size - i)

    launches(name)(lambda program, x, y: program.add(unary, x, y, x.size))


def _define_binary(name: str, formula: Callable[..., Any]) -> None:
    @Kernel
    def binary(
        a: Floats, b: Floats, y: Floats, n0: int, n1: int, n2: int, size: int,
        a0: int, a1: int, a2: int, a_step: int, b0: int, b1: int, b2: int, b_step: int,
    ) -> None:  # fmt: skip
        for i0 in range(n0):
            for i1 in range(n1):
                for i2 in range(n2):
                    a_at, b_at = i0 * a0 + i1 * a1 + i2 * a2, i0 * b0 + i1 * b1 + i2 * b2
                    y_at = ((i0 * n1 + i1) * n2 + i2) * size
                    for i in range(0, size, LANES):
                        left = load(a, a_at + i, size - i) if a_step else splat(a[a_at])
                        right = load(b, b_at + i, size - i) if b_step else splat(b[b_at])
                        store(y, y_at + i, formula(left, right), size - i)

    @launches(name)
    def launch(program: Program, a: Array, b: Array, y: Array) -> None:
        for walk in strides.walks(y.shape, *[strides.broadcast(array.shape, y.ndim) for array in (a, b, y)]):
            starts = [array.reshape(-1)[start:] for array, start in zip((a, b, y), walk.starts)]
            program.add(binary, *starts, *walk.sizes, *walk.strides[0], *walk.strides[1])


def _define_parametric(name: str, formula: Callable[..., Any], slope: Callable[..., Any]) -> None:
    @Kernel
    def forward(x: Floats, y: Floats, size: int, a: int, b: int) -> None:
        for i in range(0, size, LANES):
            store(y, i, formula(load(x, i, size - i), as_float(a), as_float(b)), size - i)

    @Kernel
    def backward(g: Floats, x: Floats, dx: Floats, size: int, a: int, b: int) -> None:
        for i in range(0, size, LANES):
            store(dx, i, load(g, i, size - i) * slope(load(x, i, size - i), as_float(a), as_float(b)), size - i)

    def launch(kernel: Kernel, program: Program, *buffers: Array, arguments: Sequence[float]) -> None:
        program.add(kernel, *buffers, buffers[0].size, *map(float, arguments))

    launches(name)(functools.partial(launch, forward))
    launches(f"{name}_backward")(functools.partial(launch, backward))


for _name, _formulas in activations.PARAMETRIC.items():
    _define_parametric(_name, *_formulas)
for _name, _formula in activations.UNARY.items():
    _define_unary(_name, _formula)
for _name, _formula in activations.BINARY.items():
    _define_binary(_name, _formula)


@Kernel
def _glu(value: Floats, gate: Floats, site: Floats, y: Floats, size: int) -> None:
    grid = formulas.read_grid(site, 0, 1)
    for i in range(0, size, LANES):
        store(y, i, formulas.glu(load(value, i, size - i), load(gate, i, size - i), grid), size - i)


@Kernel
def _glu_backward(
    g: Floats, value: Floats, gate: Floats, site: Floats, d_value: Floats, d_gate: Floats, size: int
) -> None:
    grid = formulas.read_grid(site, 0, 1)
    for i in range(0, size, LANES):
        n = size - i
        by_value, by_gate = formulas.glu_backward(load(g, i, n), load(value, i, n), load(gate, i, n), grid)
        store(d_value, i, by_value, n)
        store(d_gate, i, by_gate, n)


@launches("glu")
def glu(program: Program, value: Array, gate: Array, grid: Array | None, y: Array) -> None:
    program.add(_glu, value, gate, grid_or_off(grid), y, y.size)


@launches("glu_backward")
def glu_backward(program: Program, g: Array, value: Array, gate: Array, grid: Array | None, *outputs: Array) -> None:
    program.add(_glu_backward, g, value, gate, grid_or_off(grid), *outputs, g.size)
