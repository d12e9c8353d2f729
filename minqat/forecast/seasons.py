"""Choose how far back a model looks, and which seasons it takes lags of, from the time step and the training rows."""

from __future__ import annotations

import numpy as np

from minqat.core.op import Array
from minqat.forecast.split import TimeSplit
from minqat.forecast.tables.panel import Panel
from minqat.forecast.windows import evenly

_USUAL_LOOKBACK, _LONGEST_SEASON = 168, 336  # steps. Training takes time in proportion to the lookback
_LONGEST_SEARCHED = 1000  # steps
_SEARCHED_SERIES, _SEARCHED_ROWS = 200, 50_000
_CLEARLY_LESS = 0.9


def default_lookback(panel: Panel, horizon: int) -> int:
    """Several seasons and two horizons, but short enough to leave a typical series as many windows as it has steps."""
    seasons = [season for season in panel.clock.seasons() if season <= _LONGEST_SEASON]
    shortest, wanted = 1, _USUAL_LOOKBACK
    if seasons:
        shortest = seasons[0]
        cycles = 8 if shortest < 12 else 3 if shortest < 24 else 2 if 2 * shortest <= _LONGEST_SEASON else 1
        wanted = max([cycles * shortest, *(season for season in seasons if season <= 7 * shortest)])
    lengths = np.sort(np.ptp(TimeSplit(True, horizon).training(panel), axis=1))
    typical = lengths[np.searchsorted(np.cumsum(lengths), lengths.sum() / 2)]  # that of the middle row
    room = max(1, int(typical - horizon) // 2)
    if room < shortest <= typical - horizon:
        return shortest
    return min(-(-max(wanted, 2 * horizon) // shortest) * shortest, room // shortest * shortest or room)


def find_seasons(panel: Panel, lookback: int, split: TimeSplit) -> tuple[int, ...]:
    """The calendar's cycles that the lookback holds, or else those that the rows show, or else the last value."""
    if natural := [season for season in panel.clock.seasons() if season <= lookback]:
        return tuple(natural)
    spans = evenly(split.training(panel), _SEARCHED_SERIES)
    most = max(_SEARCHED_ROWS // len(spans), 2 * min(lookback, _LONGEST_SEARCHED))
    return measured_seasons([panel.target[start:stop][-most:] for start, stop in spans], lookback)


def measured_seasons(series: list[Array], lookback: int) -> tuple[int, ...]:
    """A season is a lag at which values are much closer than at shorter lags. A multiple may be closer still."""
    series = [each for each in series if np.isfinite(each).any() and np.nanmax(each) > np.nanmin(each)]
    longest = min(lookback, _LONGEST_SEARCHED, max(map(len, series), default=0) // 2)
    if longest < 2:
        return (1,)
    distances, pairs = _distances_by_lag(series, longest)
    dips = np.maximum.accumulate(distances) - distances
    depth = dips.max()
    if depth <= distances.max() * (0.1 + 4 / np.sqrt(pairs)):  # noise alone gives dips of this depth
        return (1,)
    deep = dips > depth / 2
    start = int(deep.argmax())
    stop = start + int(np.append(deep[start:], False).argmin())
    first = 1 + start + int(distances[start:stop].argmin())
    multiples = distances[first - 1 :: first]
    if multiples.min() >= _CLEARLY_LESS * multiples[0]:
        return (first,)
    return first, first * (1 + int(np.argmax(multiples <= multiples.min() / np.sqrt(_CLEARLY_LESS))))


def _distances_by_lag(series: list[Array], longest: int) -> tuple[Array, int]:
    """The mean distance between values 1, 2, ... steps apart, and the fewest pairs that one of them is taken over."""
    gap, parts = np.full(longest, np.nan), []
    for values in series:
        measured = np.flatnonzero(~np.isnan(values))
        trend = np.polynomial.Polynomial.fit(measured, values[measured] - values[measured[0]], 1)
        rest = values - values[measured[0]] - trend(np.arange(len(values)))
        # What a straight line leaves is only rounding, in which no season should be found.
        parts += [rest / np.nanmean(np.abs(rest)) if np.nanstd(rest) > 1e-9 * np.nanstd(values) else 0 * rest, gap]
    joined, distances, counts = np.concatenate(parts), [], []
    for lag in range(1, longest + 1):
        apart = np.abs(joined[lag:] - joined[:-lag])
        counts.append(max(1, int(np.count_nonzero(~np.isnan(apart)))))
        distances.append(np.nansum(apart) / counts[-1])
    return np.array(distances), min(counts)
