"""Fit a panel's scaling to its training rows, and cut windows from it on demand."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from minqat.core.errors import MinqatError, counted
from minqat.core.op import Array
from minqat.forecast.split import TimeSplit
from minqat.forecast.tables.panel import Panel
from minqat.integer.encoding import (
    CALENDAR_COUNTS,
    RELATIVE_FLOOR,
    Encoding,
    Variable,
    calendar_values,
    rescale,
    restore,
    scale_windows,
)

log = logging.getLogger("minqat")

Network = Callable[..., Array]
_FORECAST_BATCH = 64


def fit_encoding(panel: Panel, lookback: int, horizon: int, quantiles: Sequence[float], split: TimeSplit) -> Encoding:
    """Means, deviations, categories and calendar inputs, from the training rows alone."""
    training = np.concatenate([np.arange(start, stop) for start, stop in split.edges(panel)[:, :2]])
    if not training.size:
        raise MinqatError("Too few rows: none is left for training.")
    variables = [Variable(panel.columns.target, "observed")]
    for name, kind in panel.columns.inputs.items():
        if name in panel.labels:
            values, codes = panel.labels[name]
            counts = np.bincount(codes[training] + 1)[1:]
            seen = values[np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]].tolist()
            variable = Variable(name, kind, tuple(seen)) if seen else None
        else:
            values = panel.numbers[name][training]
            values = values[~np.isnan(values)]
            spread = float(values.std()) if values.size and np.ptp(values) else 1.0
            variable = Variable(name, kind, None, float(values.mean()), spread) if values.size else None
        if variable is None:
            raise MinqatError(f"Column {name!r} has no values in the training rows.")
        if len(variable.categories) == 1 if variable.categories else not np.ptp(values):
            log.warning("Input %r is constant in the training rows, so the model cannot learn what it does.", name)
        variables.append(variable)
    for name in panel.clock.calendar(panel.times[training]):
        variables.append(Variable(name, "known", tuple(map(str, range(CALENDAR_COUNTS[name])))))
    _warn_of_leak(panel, training[:: len(training) // 20_000 + 1])
    return Encoding(tuple(variables), lookback, horizon, tuple(quantiles))


def _warn_of_leak(panel: Panel, rows: Array) -> None:
    names = [name for name in panel.columns.known if name in panel.numbers]
    table = np.stack([panel.numbers[name][rows] for name in (panel.columns.target, *names)], 1)
    table = table[~np.isnan(table).any(1)]
    if not names or len(table) < 10 * len(names) or not np.ptp(table[:, 0]):
        return
    table = (table - table.mean(0)) / np.where(table.std(0) > 0, table.std(0), 1)
    weights = np.linalg.lstsq(table[:, 1:], table[:, 0])[0]
    if np.mean((table[:, 1:] @ weights - table[:, 0]) ** 2) < 1e-3:
        culprits = ", ".join(repr(name) for name, weight in zip(names, weights) if abs(weight) > 0.01)
        log.warning(
            "Known inputs reproduce the target: %s. Unless they are known ahead, list them as observed.", culprits
        )


def evenly(origins: Array, count: int) -> Array:
    return origins if len(origins) <= count else origins[np.linspace(0, len(origins) - 1, count).astype(int)]


def time_labels(times: Array) -> list[str]:
    """For people to read: dates to the coarsest unit that loses nothing, and counts as they are."""
    if times.dtype.kind == "M":
        rounded = (times.astype(f"datetime64[{unit}]") for unit in ("D", "m", "s", "ms", "us"))
        times = next((each for each in rounded if (each == times).all()), times)
    return [str(time).replace("T", " ") for time in times]


class Batch(NamedTuple):
    inputs: list[Array]
    level: Array
    spread: Array


class Windows:
    """A window is named by its *origin*: the row of the first step that it forecasts."""

    def __init__(self, panel: Panel, encoding: Encoding, split: TimeSplit) -> None:
        self.panel, self.encoding, self.split = panel, encoding, split
        self.edges = split.edges(panel)
        self._past, self._ahead = np.arange(-encoding.lookback, 0), np.arange(encoding.horizon)
        self._target = self._filled(panel.columns.target, panel.target, np.isnan(panel.target))
        # A saved model keeps the names that it was trained on, which this table may spell differently.
        names = dict(zip([variable.name for variable in encoding.variables[1:]], panel.columns.inputs))
        self._inputs = {}
        for input_name, members in encoding.inputs.items():
            columns = [self._encoded(variable, names.get(variable.name)) for variable in members]
            self._inputs[input_name] = np.stack(columns, 1)

    def _encoded(self, variable: Variable, name: str | None) -> Array:
        if variable is self.encoding.variables[0]:
            return np.zeros(len(self._target), np.float32)  # scaled window by window
        if name is None:
            return calendar_values(variable.name, self.panel.times).astype(np.int32)
        if variable.categories is None:
            raw = self.panel.numbers[name]
            values, missing = variable.standardise(raw), np.isnan(raw)
        else:
            labels, raw = self.panel.labels[name]
            values, missing = np.zeros(len(raw), np.int32), raw < 0
            values[~missing] = variable.indices(labels, raw[~missing])
        if variable.kind == "static":
            return self._constant(name, values, raw, missing)
        return self._filled(name, values, missing)

    def _constant(self, name: str, values: Array, raw: Array, missing: Array) -> Array:
        """A static value may stand in any of its series' rows."""
        panel, constants, empty = self.panel, np.zeros(len(self.panel.keys), values.dtype), []
        for series, (start, stop) in enumerate(itertools.pairwise(panel.edges)):
            given = start + np.flatnonzero(~missing[start:stop])
            if not given.size:
                empty.append(series)
            elif np.allclose(raw[given], raw[given[0]], rtol=1e-12, atol=0):  # the mean of repeated rows is rounded
                constants[series] = values[given[0]]
            else:
                where = f"series {panel.names([series])}" if panel.columns.series else "the series"
                raise MinqatError(f"Static column {name!r} changes within {where}. List it as known or observed.")
        if empty:
            message = "Static column %r is empty in %d series, which get training's mean or commonest value: %s."
            log.warning(message, name, len(empty), panel.names(empty))
        return np.repeat(constants, np.diff(panel.edges))

    def _filled(self, name: str, values: Array, missing: Array) -> Array:
        """A missing value is the series' latest earlier one. Before the first it is 0: the mean, or the commonest."""
        if not missing.any():
            return values
        panel, blank = self.panel, missing & self.panel.present
        if count := sum(blank[start:stop].sum() for start, stop, _ in panel.spans()):
            tail = ", and never trained on or scored" if name == panel.columns.target else ""
            found = counted(count, "missing value. It is", "missing values. They are")
            log.warning("Column %r has %s filled from the past%s.", name, found, tail)
        latest = np.where(missing, 0, np.arange(len(values)))
        latest[panel.edges[:-1]] = panel.edges[:-1]  # no series borrows from the one before it
        return np.where(missing, 0, values)[np.maximum.accumulate(latest)]

    def origins(self, part: int | None, stride: int) -> Array:
        """Windows whose horizon lies within one part of the split, or anywhere, and holds a measured target."""
        return self.origins_within(self.edges[:, [0, -1] if part is None else [part, part + 1]], stride)

    def origins_within(self, spans: Iterable[Sequence[int]], stride: int) -> Array:
        """The same, between a first row and an end for each series."""
        lookback, horizon = self.encoding.lookback, self.encoding.horizon
        measured = np.concatenate([[0], np.cumsum(~np.isnan(self.panel.target))])
        found, stride = [], min(stride, len(measured))  # NumPy's integers cannot hold every stride
        for first, (start, stop) in zip(self._first_measured, spans):
            origins = np.arange(max(start, first + lookback), stop - horizon + 1, stride)
            found.append(origins[measured[origins + horizon] > measured[origins]])
        return np.concatenate(found)

    @functools.cached_property
    def _first_measured(self) -> Array:
        return np.array([start for start, _, _ in self.panel.spans()])

    def steps_before(self, origins: Array) -> Array:
        """How far back each window's own series goes."""
        return origins - self._first_measured[self.series_of(origins)]

    def series_of(self, origins: Array) -> Array:
        return np.searchsorted(self.panel.edges, origins - 1, "right") - 1

    def warn_of_unused(self, origins: Array, consequence: str) -> None:
        """Name the series that have none of these windows."""
        has_window = np.bincount(self.series_of(origins), minlength=len(self.panel.keys))
        if unused := np.flatnonzero(has_window == 0).tolist():
            log.warning(
                "%s %s: %s.", counted(len(unused), "series has", "series have"), consequence, self.panel.names(unused)
            )

    def cut(self, origins: Array) -> Batch:
        past, ahead = origins[:, None] + self._past, origins[:, None] + self._ahead
        rows = {"static": origins - 1, "known": np.concatenate([past, ahead], 1), "observed": past}
        inputs = {name: values[rows[name.partition("_")[0]]] for name, values in self._inputs.items()}
        inputs["observed_real"][..., 0], level, spread = scale_windows(self._target[past])
        return Batch(list(inputs.values()), level, spread)

    def actual(self, origins: Array) -> Array:
        """What happened over each horizon, with NaN where it was not measured."""
        return self.panel.target[origins[:, None] + self._ahead]

    def training_batch(self, origins: Array) -> tuple[Array, ...]:
        """The inputs, the scaled targets, and weights that make a mean over all a mean over the valid ones."""
        inputs, level, spread = self.cut(origins)
        actual = self.actual(origins)
        valid = ~np.isnan(actual) & (spread > RELATIVE_FLOOR * np.abs(level))  # a flat lookback gives no scale
        weights = valid.astype(np.float32) * np.float32(valid.size / max(1, valid.sum()))
        return *inputs, rescale(np.where(valid, actual, level), level, spread), weights

    def forecast(self, network: Network, origins: Array) -> Array:
        batches = (self.cut(origins[at : at + _FORECAST_BATCH]) for at in range(0, len(origins), _FORECAST_BATCH))
        return np.concatenate([restore(network(*inputs), level, spread) for inputs, level, spread in batches])

    @property
    def default_season(self) -> int:
        """One that the lookback holds, and so every window can repeat."""
        return self.panel.clock.season(self.encoding.lookback, self.encoding.horizon)

    def repeat_season(self, origins: Array, season: int) -> Array:
        """The last `season` steps again, or the default season where the series is not yet that long."""
        season = min(season, len(self._target))
        seasons = np.where(self.steps_before(origins) >= season, season, self.default_season)[:, None]
        return self._target[origins[:, None] - seasons + self._ahead % seasons]

    def naive_forecast(self, origins: Array, season: int | None = None) -> Array:
        """The last season again, for every quantile."""
        repeated = self.repeat_season(origins, season or self.default_season)
        return np.repeat(repeated[..., None], len(self.encoding.quantiles), -1)
