"""Kernels that apply a formula to each value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from minqat.kernels import activations, formulas
from minqat.kernels.cuda.intrinsics import QUAD, each
from minqat.kernels.cuda.kernel import Floats, FloatsOut, Kernel
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.movement import broadcast
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.rounding import site_grid
from minqat.kernels.cuda.threads import position, read, write


def _define_unary(name: str, formula: Callable[..., Any]) -> None:
    def unary(block: int, x: Floats, y: FloatsOut, size: int) -> None:
        at = QUAD * position(block)
        write(y, at, each(formula, read(x, at, size - at)), size - at)

    kernel = Kernel(unary, name=f"map_{name}")
    launches(name)(lambda program, x, y: program.spread(kernel, y.size, x, y, y.size, each=QUAD))


def repeated(program: Program, x: DeviceArray, like: DeviceArray) -> DeviceArray:
    if x.size == like.size:
        return x
    whole = program.scratch(like.size, like.dtype)
    broadcast(program, x, whole, shape=like.shape)
    return whole


def _define_binary(name: str, formula: Callable[..., Any]) -> None:
    def binary(block: int, a: Floats, b: Floats, y: FloatsOut, size: int) -> None:
        at = QUAD * position(block)
        write(y, at, each(formula, read(a, at, size - at), read(b, at, size - at)), size - at)

    kernel = Kernel(binary, name=f"map_{name}")

    @launches(name)
    def launch(program: Program, a: DeviceArray, b: DeviceArray, y: DeviceArray) -> None:
        program.spread(kernel, y.size, repeated(program, a, y), repeated(program, b, y), y, y.size, each=QUAD)


def _define_parametric(name: str, formula: Callable[..., Any], slope: Callable[..., Any]) -> None:
    def mapped(block: int, x: Floats, y: FloatsOut, size: int, a: float, b: float) -> None:
        at = QUAD * position(block)
        write(y, at, each(formula, read(x, at, size - at), a, b), size - at)

    def sloped(block: int, g: Floats, x: Floats, dx: FloatsOut, size: int, a: float, b: float) -> None:
        at = QUAD * position(block)
        slopes = each(slope, read(x, at, size - at), a, b)
        write(dx, at, each(formulas.multiply, read(g, at, size - at), slopes), size - at)

    def launch(kernel: Kernel, program: Program, *buffers: DeviceArray, arguments: Sequence[float]) -> None:
        program.spread(kernel, buffers[0].size, *buffers, buffers[0].size, *map(float, arguments), each=QUAD)

    forward, backward = Kernel(mapped, name=f"map_{name}"), Kernel(sloped, name=f"map_{name}_backward")
    launches(name)(functools.partial(launch, forward))
    launches(f"{name}_backward")(functools.partial(launch, backward))


for _name, _formulas in activations.PARAMETRIC.items():
    _define_parametric(_name, *_formulas)
for _name, _formula in activations.UNARY.items():
    _define_unary(_name, _formula)
for _name, _formula in activations.BINARY.items():
    _define_binary(_name, _formula)


@Kernel
def _glu(block: int, value: Floats, gate: Floats, site: Floats, y: FloatsOut, size: int) -> None:
    at = QUAD * position(block)
    left = size - at
    write(y, at, each(formulas.glu, read(value, at, left), read(gate, at, left), site_grid(site)), left)


@Kernel
def _glu_backward(
    block: int, g: Floats, value: Floats, gate: Floats, site: Floats, d_value: FloatsOut, d_gate: FloatsOut, size: int
) -> None:
    at = QUAD * position(block)
    left = size - at
    quads = read(g, at, left), read(value, at, left), read(gate, at, left)
    by_value, by_gate = each(formulas.glu_backward, quads[0], quads[1], quads[2], site_grid(site))
    write(d_value, at, by_value, left)
    write(d_gate, at, by_gate, left)


launches("glu")(lambda program, x, *rest: program.spread(_glu, x.size, x, *rest, x.size, each=QUAD))
launches("glu_backward")(lambda program, g, *rest: program.spread(_glu_backward, g.size, g, *rest, g.size, each=QUAD))
