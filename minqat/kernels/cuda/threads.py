"""How kernels share their work among threads: four adjacent values each, or a team of lanes for each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minqat.kernels import formulas
from minqat.kernels.cuda.intrinsics import (
    QUAD,
    WARP,
    exchange,
    gatherer,
    load_quad,
    scatter,
    split,
    starts_quad,
    store_quad,
    thread,
)
from minqat.kernels.cuda.kernel import THREADS, Kernel
from minqat.kernels.cuda.program import Argument, Program
from minqat.kernels.primitives import inline

gather_quad = gatherer(QUAD)


@inline
def position(block: int) -> int:
    """This thread's number in its job."""
    return block * THREADS + thread()


@inline
def read(values: Any, at: int, left: int) -> Any:
    """Four values, of which those after the first `left` are zero."""
    if left >= QUAD and starts_quad(values, at):
        return load_quad(values, at)
    return gather_quad(values, at, 1, max(0, min(left, QUAD)))


@inline
def write(values: Any, at: int, quad: Any, left: int) -> None:
    if left >= QUAD and starts_quad(values, at):
        store_quad(values, at, quad)
    else:
        scatter(values, at, 1, max(0, min(left, QUAD)), quad)


def power_of_two(size: int, limit: int) -> int:
    """The smallest that holds `size`, or else `limit`."""
    return min(limit, 1 << max(0, size - 1).bit_length())


def add_rows(program: Program, kernel: Kernel, rows: int, width: int, *arguments: Argument) -> None:
    """Add a job of a kernel whose last parameters are `rows`, `width` and `team`."""
    team = max(power_of_two(width, 8), power_of_two(width // QUAD, WARP))
    program.spread(kernel, rows * team, *arguments, rows, width, team)


@inline
def my_row(block: int, rows: int, width: int, team: int) -> tuple[int, Any, bool]:
    """This thread's row, its share of the columns, and whether it is the one that writes the row's totals.

    A thread past the last row gets no columns. It must not return, because its warp needs it in `team_sum`.
    """
    row, lane = split(position(block), team)
    return min(row, rows - 1), range(lane, width if row < rows else 0, team), row < rows and lane == 0


def _across_team(combine: Callable[..., Any]) -> Any:
    @inline
    def across(value: Any, team: int) -> Any:
        while team > 1:
            team >>= 1
            value = combine(value, exchange(value, team))
        return value

    return across


team_sum, team_maximum = _across_team(formulas.add), _across_team(formulas.larger)
