"""A table as regular series: sorted, one row for each time step, with what is absent marked as missing."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from minqat.core.errors import MinqatError, counted
from minqat.core.op import Array
from minqat.forecast.tables.clock import Clock
from minqat.forecast.tables.columns import Columns, folded
from minqat.forecast.tables.dates import parse_times
from minqat.forecast.tables.source import Data
from minqat.forecast.tables.table import Labels, Table, open_table

log = logging.getLogger("minqat")

_MAX_REPEATED = 0.2  # a larger share of repeated times means that the file holds several series
_MAX_ABSENT = 9  # absent steps for each row of a table


@dataclasses.dataclass
class Panel:
    """All series end to end. Series `i` has rows `edges[i]` to `edges[i + 1]`."""

    columns: Columns
    clock: Clock
    keys: list[tuple[str, ...]]
    edges: Array
    times: Array
    present: Array  # false for the rows that fill a gap, or were added ahead
    numbers: dict[str, Array]  # NaN where missing
    labels: dict[str, Labels]

    @property
    def target(self) -> Array:
        return self.numbers[self.columns.target]

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """For each series: its first row with a target, the row after its last, and the end of all its rows."""
        for start, stop in zip(self.edges[:-1].tolist(), self.edges[1:].tolist()):
            measured = np.flatnonzero(~np.isnan(self.target[start:stop]))
            yield (start + measured[0], start + measured[-1] + 1, stop) if measured.size else (start, start, stop)

    def names(self, series: Sequence[int]) -> str:
        listed = ", ".join(repr(" / ".join(self.keys[index])) for index in series[:8])
        return listed + (f" and {len(series) - 8} more" if len(series) > 8 else "")


def read_panel(
    data: Data, columns: Columns, clock: Clock | None = None, categorical: Collection[str] | None = None, ahead: int = 0
) -> Panel:
    """A saved model gives its `clock` and which inputs are `categorical`. Each series gets `ahead` empty rows."""
    with open_table(data, columns) as table:
        found = table.columns
        if categorical is None:
            categorical = [name for name in found.inputs if name in found.categorical or table.is_text(name)]
        else:
            categorical = [name for name in found.inputs if folded(name) in map(folded, categorical)]
        numbers = table.numbers([found.target, *(name for name in found.inputs if name not in categorical)])
        labels = {name: table.categories(name) for name in categorical}
        keys, series = _read_series(table)
        times = _read_times(table)
    if np.isnan(numbers[found.target]).all():
        raise MinqatError(f"The target {found.target!r} has no values.")

    order = np.argsort(series, kind="stable") if times is None else np.lexsort((times, series))
    series = series[order]
    firsts = np.searchsorted(series, np.arange(len(keys)))
    times = np.arange(len(order)) - firsts[series] if times is None else times[order]
    clock = clock or (Clock.infer(times, series[1:] == series[:-1]) if found.time else Clock())
    edges, rows = _place_rows(clock, times, series, firsts, order, ahead)

    grids = map(clock.grid, np.split(times, firsts[1:]), np.diff(edges))
    all_times, present = np.concatenate(list(grids)), np.zeros(edges[-1], bool)
    all_times[rows], present[rows] = times, True
    numbers = {name: _mean_by_row(values[order], rows, edges[-1]) for name, values in numbers.items()}
    for name, (values, codes) in labels.items():
        labels[name] = Labels(values, placed := np.full(edges[-1], -1, np.int32))
        np.maximum.at(placed, rows, codes[order])
    return Panel(found, clock, keys, edges, all_times, present, numbers, labels)


def _complete(table: Table, names: Sequence[str], what: str) -> Labels:
    labels = table.labels(names)
    if (labels.codes < 0).any():
        raise MinqatError(
            f"Data row {labels.codes.argmin() + 1} has no {what} in column {' or '.join(map(repr, names))}. "
            "Fill it in, or remove the row."
        )
    return labels


def _read_series(table: Table) -> tuple[list[tuple[str, ...]], Array]:
    parts = [_complete(table, [name], "series") for name in table.columns.series]
    series, examples = np.zeros(table.rows, np.int64), np.zeros(1, np.int64)
    for values, codes in parts:
        _, examples, series = np.unique(series * len(values) + codes, return_index=True, return_inverse=True)
    return [tuple(values[codes[row]] for values, codes in parts) for row in examples], series


def _read_times(table: Table) -> Array | None:
    if not (names := table.columns.time):
        return None
    texts, codes = _complete(table, names, "time")
    true_dates = table.typed.issuperset(names) and "-" in texts[0]  # which DuckDB has written in ISO
    date_format = None if true_dates else table.columns.date_format
    return parse_times(texts.tolist(), date_format, f"column {' and '.join(map(repr, names))}")[codes]


def _place_rows(
    clock: Clock, times: Array, series: Array, firsts: Array, order: Array, ahead: int
) -> tuple[Array, Array]:
    """The edges of the series once their gaps are filled, and where each sorted row goes."""
    ticks = clock.ticks(times)
    steps, remainder = np.divmod(ticks - ticks[firsts][series], clock.step)
    if remainder.any():
        at = (remainder != 0).argmax()
        raise MinqatError(
            f"Times are {clock} apart, but {times[at]} in data row {order[at] + 1} falls between two steps from "
            f"{times[firsts[series[at]]]}. Resample the table to one regular step."
        )
    lengths = np.maximum.reduceat(steps, firsts) + 1
    same_series = series[1:] == series[:-1]
    repeats = np.flatnonzero((steps[1:] == steps[:-1]) & same_series)
    if len(repeats) > _MAX_REPEATED * len(steps):
        raise MinqatError(
            f"{len(repeats)} of {len(steps)} rows repeat a time, such as {times[repeats[0]]}. Name the columns that "
            "tell series apart with --series, or all the columns of the time with --time."
        )
    if len(repeats):
        found = counted(len(repeats), "row repeats", "rows repeat")
        log.warning("%s a time, first at %s. Numbers at one time are averaged.", found, times[repeats[0]])
    if absent := lengths.sum(dtype=float) - len(steps) + len(repeats):
        at = (np.diff(steps) * same_series).argmax()
        longest = f"The longest gap is from {times[at]} to {times[at + 1]}."
        if absent > _MAX_ABSENT * len(steps):
            raise MinqatError(f"At a step of {clock}, most times are absent. {longest}")
        found = counted(int(absent), f"time step of {clock} is", f"time steps of {clock} are")
        log.warning("%s absent. Gaps are filled from the past, and never trained on or scored. %s", found, longest)
    edges = np.concatenate([[0], np.cumsum(lengths + ahead)])
    return edges, edges[series] + steps


def _mean_by_row(values: Array, rows: Array, length: int) -> Array:
    measured = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.bincount(rows[measured], values[measured], length) / np.bincount(rows[measured], minlength=length)
