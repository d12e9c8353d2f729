"""The best linear forecast from a window, for a series that is a sum of noise, a level, a slope and a season.

It is what a Kalman filter, or exponential smoothing, would make of the window. It has nine numbers to fit, so a few
dozen rows are enough, where a network needs thousands to learn the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from minqat.core.op import Array

LONGEST_SPAN = 400  # steps of a window that it reads. Fitting takes time as the cube of this
_FITTED_PIECES, _LEAST_PIECE = 512, 72
_DOUBT = 4.0  # the standard deviation of the logarithm of each number, about its default
_SEARCH_STEPS = 2, 2, 2, 1, 1, 0.5
_BAND = 0.8  # the share of errors within `Smoother.spread`


class Process(NamedTuple):
    """Sizes are variances, as multiples of the noise's. Memories are in steps, or for the season in its rounds."""

    swing: float = 1.0  # a departure from the level, which dies away
    swing_memory: float = 3.0
    walk: float = 0.1  # of the level, in each step
    slope: float = 0.002
    slope_memory: float = 30.0
    rough_season: float = 2.0  # each step of the season on its own
    smooth_season: float = 2.0  # neighbouring steps alike
    smoothness: float = 0.5
    season_memory: float = 20.0

    def change_covariance(self, season: int, steps: int) -> Array:
        """(steps, steps), of the changes from one value to the next. Unlike the values, they are stationary."""
        lag, memory = np.abs(np.arange(-1, steps + 1)), self.slope_memory
        values = (lag == 0) + self.swing * np.exp(-lag / self.swing_memory) - self.walk * lag / 2
        values -= self.slope * memory * (lag + memory * np.expm1(-lag / memory))
        if season > 1:
            smooth = np.exp(-2 * np.sin(np.pi * lag / season) ** 2 / self.smoothness)
            shape = self.rough_season * ((lag % season == 0) - 1 / season) + self.smooth_season * smooth
            values += shape * np.exp(-lag / (season * self.season_memory))
        return -np.diff(values, 2)[np.abs(np.arange(steps)[:, None] - np.arange(steps))]


class Smoother(NamedTuple):
    weights: Array  # (horizon, span - 1): from a window's changes, to each forecast's distance from its last value
    spread: Array  # (horizon,): half the width of an 80% band, in units of the window's mean absolute change


def seasonal_naive(season: int, span: int, horizon: int) -> Smoother:
    """The last season again, which needs no fitting."""
    repeated = span - season + np.arange(horizon) % season
    return Smoother(-1.0 * (np.arange(span - 1) >= repeated[:, None]), np.ones(horizon))


def fit_smoother(series: Sequence[Array], season: int, span: int, horizon: int) -> Smoother:
    """`series` are training rows, with no missing value."""
    length = max(span + horizon, min(4 * season, 160), _LEAST_PIECE)
    pieces, windows = _pieces(series, min(length, LONGEST_SPAN), per_length=2), _pieces(series, span + horizon, 16)
    windows = windows[np.abs(windows[:, : span - 1]).sum(1) > 0]
    if not len(windows) or windows.shape[1] < span + horizon - 1:
        return seasonal_naive(season, span, horizon)
    changes = min(sum(map(len, series)), pieces.size)
    process = _likeliest(lambda each: changes * _surprise(each, season, pieces))

    covariance, known = process.change_covariance(season, span - 1 + horizon), span - 1
    weights = np.linalg.solve(covariance[:known, :known], covariance[:known, known:]).T
    unexplained = covariance[known:, known:] - weights @ covariance[:known, known:]
    weights, deviation = weights.cumsum(0), np.sqrt(unexplained.cumsum(0).cumsum(1).diagonal())
    # The process says how errors grow with the step, and the training windows how large they are.
    errors = windows[:, known:].cumsum(1) - windows[:, :known] @ weights.T
    unit = np.abs(windows[:, :known]).mean(1, keepdims=True)
    return Smoother(weights, deviation * np.quantile(np.abs(errors) / (unit * deviation), _BAND))


def _pieces(series: Sequence[Array], length: int, per_length: int) -> Array:
    """(pieces, length - 1): the changes in overlapping stretches that are not flat. Shorter if no series is so long."""
    length = min(length, max(map(len, series)))
    starts = [
        (each, start)
        for each in series
        if len(each) >= length > 1
        for start in np.unique(np.linspace(0, len(each) - length, per_length * len(each) // length + 1).astype(int))
    ]
    chosen = starts[:: len(starts) // _FITTED_PIECES + 1]
    changes = np.reshape(
        [np.diff(each[start : start + length]) for each, start in chosen], (len(chosen), max(length - 1, 0))
    )
    sizes = np.abs(changes).max(1, initial=0)
    return changes[sizes > 0] / sizes[sizes > 0, None]


def _surprise(process: Process, season: int, pieces: Array) -> float:
    """The negative log-likelihood of one change, when each piece has the scale that suits it best."""
    try:
        root = np.linalg.cholesky(process.change_covariance(season, pieces.shape[1]))
    except np.linalg.LinAlgError:  # sizes so unequal that rounding hides the least
        return np.inf
    innovations = np.linalg.solve(root, pieces.T)
    return float(np.log(root.diagonal()).mean() + np.log(np.mean(innovations**2, 0)).mean() / 2)


def _likeliest(cost: Callable[[Process], float]) -> Process:
    """Tries each number larger and smaller in turn, in ever finer steps."""
    defaults = np.array(Process())

    def total(logarithms: Array) -> float:
        return cost(Process(*defaults * np.exp(logarithms))) + float(logarithms @ logarithms) / (2 * _DOUBT**2)

    best = np.zeros(len(defaults))
    least = total(best)
    for step in _SEARCH_STEPS:
        for direction in np.eye(len(best)):
            for tried in (best + step * direction, best - step * direction):
                if (value := total(tried)) < least:
                    best, least = tried, value
                    break
    return Process(*defaults * np.exp(best))
