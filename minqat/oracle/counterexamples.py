"""Rows that are easy to work by hand, and the simplest of them on which two dialects differ."""

from __future__ import annotations

import functools
import itertools
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.ops.blocks import BLOCK
from minqat.oracle.dialects import Dialect
from minqat.oracle.layout import LAYOUTS, Columns, checked_inputs, count_rows, take
from minqat.oracle.rules import predict

Ends: TypeAlias = tuple[int, int]  # qmin and qmax
INT8 = (-128, 127)
_MOST_RANKED = 2**16  # values of a column
_SHORT = [round(digit * 10.0**power, 2) for power in (-2, -1, 0) for digit in range(1, 10)]


def table(op: str, *columns: ArrayLike) -> Columns:
    """An op's inputs, in order, from arrays that are broadcast and flattened into rows."""
    shape = (-1, np.shape(columns[0])[-1]) if LAYOUTS[op].wide else (-1,)
    return checked_inputs(op, {n: c.reshape(shape) for n, c in zip(LAYOUTS[op].inputs, np.broadcast_arrays(*columns))})


def significant_digits(values: Array) -> Array:
    """How many decimal digits each float32 needs to be read back: none for 0, and 9 at most."""
    size = np.abs(np.nan_to_num(values.astype(np.float32)))
    unit = 10.0 ** np.floor(np.log10(np.where(size > 0, size, 1).astype(np.float64)))
    with np.errstate(over="ignore"):
        misread = [(np.rint(size / (unit / 10**n)) * (unit / 10**n)).astype(np.float32) != size for n in range(8)]
    return np.sum(misread, 0) + (size > 0)


def simplest(rows: Columns, among: Array) -> int:
    """Of the rows with these indices, the one with the fewest digits; then the most ordinary in size and sign."""
    among = among[: max(1, _MOST_RANKED // max(column[0].size for column in rows.values()))]
    cost = np.zeros(len(among))
    for name, column in take(rows, among).items():
        values = np.nan_to_num(column).reshape(len(among), -1).astype(np.float64)
        if name in ("qmin", "qmax", "bits"):
            cost += ~np.isin(values[:, 0], (*INT8, 0, 255, 8))
        else:
            oddness = np.abs(np.log10(np.where(values == 0, 1, np.abs(values)))) / 10 + (values < 0) / 20
            cost += (significant_digits(values) + oddness).sum(1)
    return int(among[cost.argmin()])


def differing(ours: Columns, theirs: Columns) -> Array:
    """The rows in which two sets of outputs differ."""
    flags = np.zeros(count_rows(ours), bool)
    for name, column in theirs.items():
        if column.shape != ours[name].shape:
            return ~flags
        flags |= ((column != ours[name]) & ~(np.isnan(column) & np.isnan(ours[name]))).reshape(len(flags), -1).any(1)
    return flags


def symmetries(grid: Ends) -> list[int]:
    """Only signed grids are made symmetric: on unsigned ones, sound libraries put zero in three different places."""
    return [0, 1] if grid[0] < 0 else [0]


def _crossed(*axes: ArrayLike) -> tuple[Array, ...]:
    return tuple(np.meshgrid(*axes, indexing="ij", sparse=True))


@functools.cache
def _candidates(op: str, grid: Ends) -> Columns:
    """Short decimals, on and near the ties of a grid."""
    qmin, qmax = grid
    zero = int(np.clip(0, qmin, qmax))
    if op == "quantize":
        k, scale, offset = _crossed(np.arange(-40, 100), _SHORT, [0, 1, 2, 3, 7, 20, 100])
        return table(op, np.round((k + 0.5) * scale, 4), scale, np.minimum(zero + offset, qmax), qmin, qmax)
    if op == "ste":
        past, scale, zero_point = _crossed([0.25, 0.5, 1], _SHORT, np.linspace(qmin, qmax, 256).round())
        x = np.stack([qmin - past - zero_point, qmax + past - zero_point]) * scale
        return table(op, np.round(x, 4), scale, zero_point, qmin, qmax)
    if op == "qparams":
        sizes = [0, 1e-40, 1e-9, *range(1, 10)]
        low, high, symmetric = _crossed(sizes, sizes, symmetries(grid))
        return table(op, 0 - low, high, qmin, qmax, symmetric)
    if op == "requantize":
        acc, scale, output_scale = _crossed(np.arange(-30, 31), [1, *_SHORT[9:18]], [*_SHORT, 10, 12, 16])
        return table(op, acc, scale, 1, output_scale, zero - (qmin >= 0) * (qmin - qmax) // 2, qmin, qmax)
    if op == "nudged":
        k, low, high = _crossed(np.arange(-20, 20), [*range(10), 100, 127.5], [*range(1, 10), 155, 127.5])
        return table(op, np.round((k + 0.5) * (high + low) / 255, 4), 0 - low, high, 8)
    firsts = np.array([*itertools.product([0, 1, -1, 127, 255], repeat=2)])
    padded = np.pad(firsts, ((0, 0), (0, BLOCK - 2)))
    return table(op, padded) if op == "block" else table(op, np.abs(padded)[:, None], np.minimum(padded, 127))


def separating_rows(first: Dialect, second: Dialect, grid: Ends = INT8) -> Columns:
    """The simplest row on which two dialects differ, or no rows."""
    rows = _candidates(first.op, grid)
    apart = np.flatnonzero(differing(_predicted(first, grid), _predicted(second, grid)))
    return take(rows, np.array([simplest(rows, apart)]) if apart.size else apart)


@functools.lru_cache(maxsize=64)
def _predicted(dialect: Dialect, grid: Ends) -> Columns:
    return predict(dialect.op, _candidates(dialect.op, grid), dialect.choices)


def separating_input(first: Dialect, second: Dialect) -> Columns | None:
    """The inputs with the fewest digits on which two dialects differ, among short decimals near the ties of int8."""
    if first.op != second.op:
        raise MinqatError(f"A dialect of {first.op} cannot be compared with one of {second.op}.")
    rows = separating_rows(first, second)
    return {name: column[0] for name, column in rows.items()} if count_rows(rows) else None


def written(row: Columns) -> str:
    """One row as text: `x = 1.55, scale = 0.1`."""
    return ", ".join(f"{name} = {_written(np.asarray(value))}" for name, value in row.items())


def _written(value: Array) -> str:
    if not value.ndim:
        return str(value[()]).removesuffix(".0")
    used = np.trim_zeros(value, "b") if value.any() else value[:0]
    cells = [_written(np.asarray(each)) for each in (used if len(value) - len(used) > 3 else value)[:64]]
    return f"[{', '.join(cells + (['0, ...' if len(used) <= 64 else '...'] if len(cells) < len(value) else []))}]"
