"""How codes lie in memory: as they are in int16 or, on a grid of at most 8 bits, less its lowest code in uint8."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Codes, convert, load, store
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.primitives import LANES

BYTE = np.dtype(np.uint8)


def narrowest_storage(grid: QParams) -> np.dtype[Any]:
    return BYTE if grid.bits <= 8 else CODE


def origin(grid: QParams, codes: Array) -> int:
    """The code that a 0 in this array stands for."""
    return grid.qmin if codes.dtype == BYTE else 0


def as_stored(grid: QParams, codes: Array) -> QParams:
    """The grid whose codes are the array's own numbers."""
    start = origin(grid, codes)
    return QParams(grid.scale, grid.zero_point - start, grid.qmin - start, grid.qmax - start, grid.rectified)


def launches_stored(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a launcher that is given its grids as they are stored, and so need not care how that is."""

    def register(launcher: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(launcher)
        def launch(program: Program, *buffers: Array, grids: Sequence[Any], out: QParams, **constants: Any) -> None:
            stored = [grid and as_stored(grid, codes) for grid, codes in zip(grids, buffers)]
            launcher(program, *buffers, grids=stored, out=as_stored(out, buffers[-1]), **constants)

        return launches(name)(launch)

    return register


@Kernel
def _recode(x: Codes, y: Codes, size: int, add: int) -> None:
    for i in range(0, size, LANES):
        store(y, i, convert(convert(load(x, i, size - i), np.int16) + add, y), size - i)


def launches_in_shorts(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a launcher that takes int16 only. Its op is so much work that widening bytes for it costs little."""

    def register(launcher: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(launcher)
        def launch(program: Program, *buffers: Any, **constants: Any) -> None:
            inputs = len(constants["grids"])
            grids: list[Any] = [*constants["grids"], constants["out"], constants.get("cell_grid")]
            shorts = [x if x is None or x.dtype != BYTE else program.scratch(x.shape, CODE) for x in buffers]
            changed = [(at, x, wide) for at, (x, wide) in enumerate(zip(buffers, shorts)) if wide is not x]
            for at, x, wide in changed:
                if at < inputs:
                    program.add(_recode, x, wide, x.size, grids[at].qmin)
            launcher(program, *shorts, **constants)
            for at, y, wide in changed:
                if at >= inputs:
                    program.add(_recode, wide, y, y.size, -grids[at].qmin)

        return launches(name)(launch)

    return register
