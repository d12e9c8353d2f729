"""Seasonal lags of the target, made inside the graph, and the head that forecasts by mixing them."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from minqat import nn
from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.core.tape import setting
from minqat.core.tensor import State, Tensor, call
from minqat.forecast.smoothing import LONGEST_SPAN, Smoother, seasonal_naive
from minqat.nn.layers import uniform_parameter

_CARRIED_ON = 0.15, 0.25, 0.2, 0.2  # of the last change, and of its mean over a few steps, the lookback and a season
_GAIN = 0.1  # of the head's weights, so that the mix which suits all windows is learned before those which suit a few


def repeated(x: Tensor, steps: int) -> Tensor:
    """(batch, cycle, ...) round and round for so many steps. It only moves values, so integers lose nothing."""
    while x.shape[1] < steps:
        x = nn.concat([x, x], 1)
    return x if x.shape[1] == steps else x[:, :steps]


class Lagged(NamedTuple):
    changes: Tensor | None  # (batch, lookback, variables): an input of the past
    lags: Tensor  # (batch, horizon, variables): an input of the future. The first is the forecast to start from
    terms: Tensor  # (batch, horizon, terms): what the head adds to that


def is_smoothed(lookback: int, horizon: int, seasons: Sequence[int]) -> bool:
    """A smoother knows one season. Steps that have two are shorter than a day, and come in plenty to learn from."""
    return len(set(seasons)) == 1 and lookback > 1 and max(*seasons, horizon) <= LONGEST_SPAN


class Smoothing(nn.Module):
    """A `Smoother` in the graph. It is fitted before training, which leaves it as it is."""

    def __init__(self, season: int, span: int, horizon: int) -> None:
        self.season, self.span = season, span
        weights, spread = seasonal_naive(season, span, horizon)
        self.weight, self.spread = Tensor(weights), Tensor(spread[:, None])

    def assign(self, smoother: Smoother) -> None:
        self.weight.assign(smoother.weights)
        self.spread.assign(smoother.spread[:, None])

    def forward(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """The forecast and its spread, both (batch, horizon, 1)."""
        changes = target[:, 1 - self.span :] - target[:, -self.span : -1]
        forecast = target[:, -1:] + call("linear", changes[..., 0], self.weight, None)[..., None]
        rise = nn.relu(changes).mean(1, keepdims=True)
        return forecast, (rise + rise - changes.mean(1, keepdims=True)) * self.spread


class Lags(nn.Module):
    """What a forecaster would work out by hand from a window of the target. It has nothing to train."""

    def __init__(self, lookback: int, horizon: int, seasons: Sequence[int]) -> None:
        if not all(1 <= season <= lookback for season in seasons):
            raise MinqatError(f"Seasons must be from 1 to the lookback of {lookback} steps, not {list(seasons)}.")
        self.horizon, self.seasons = horizon, tuple(sorted(set(seasons)))
        shortest = self.seasons[0]
        self.cycles = lookback // shortest
        self.recent = shortest if shortest > 1 else -(-lookback // 8)  # the steps that count as "lately"
        self.change_names = tuple(f"change over {season}" for season in self.seasons if season < lookback)
        self.lag_names = (*(f"lag {season}" for season in self.seasons), *["mean season"] * (self.cycles > 1))
        self.smoothing = None
        if is_smoothed(lookback, horizon, seasons):
            self.smoothing = Smoothing(shortest, min(lookback, LONGEST_SPAN), horizon)
            self.lag_names = ("smoothed", *self.lag_names)
        self.terms = len(self.lag_names) + (7 if self.change_names else 2) + (self.smoothing is not None)

    def forward(self, target: Tensor) -> Lagged:
        """`target` is (batch, lookback, 1)."""
        (_, lookback, _), shortest = target.shape, self.seasons[0]
        cycles = [target[:, -season:] for season in self.seasons]
        if self.cycles > 1:
            cycles.append(target[:, -self.cycles * shortest :].reshape(-1, self.cycles, shortest, 1).mean(1))
        lags, spread = [repeated(cycle, self.horizon) for cycle in cycles], []
        if self.smoothing is not None:
            smoothed, *spread = self.smoothing(target)
            lags.insert(0, smoothed)
        first, *others = lags
        # A window's first season has nothing before it, and counts as no change.
        earlier = [nn.concat([target[:, :s], target[:, :-s]], 1) for s in self.seasons if s < lookback]
        summaries, changes = [target[:, -self.recent :].mean(1, keepdims=True)], None
        if earlier:
            changes = target - nn.concat(earlier)
            known = changes[:, shortest:, :1]
            latest, last_few = known[:, -self.recent :], known[:, -max(2, self.recent // 4) :]
            # With the mean rise, the head can form the mean size of a change. `abs` would cost a table of 128 kB.
            spans = last_few, known, latest, nn.relu(latest)
            summaries += [known[:, -1:], *(each.mean(1, keepdims=True) for each in spans)]
        rivals = nn.concat([*others, repeated(target[:, -1:], self.horizon)])
        terms = nn.concat([rivals - first, first, repeated(nn.concat(summaries), self.horizon), *spread])
        return Lagged(changes, nn.concat(lags), terms)

    def usual_mix(self, quantiles: Sequence[float]) -> Array:
        """(1 + terms, quantiles): a constant and a mix that forecast much as exponential smoothing does."""
        mix, normal = np.zeros((1 + self.terms, len(quantiles))), NormalDist().inv_cdf
        sides = np.array([normal(level) / normal(0.9) for level in quantiles])
        if self.smoothing is not None:
            mix[-1] = sides
            return mix
        count, is_seasonal = len(self.lag_names), self.seasons[0] > 1
        mix[1:count] = is_seasonal / count  # the mean of the lags
        mix[count + 2] = (is_seasonal and self.cycles > 1) / count  # with the mean season moved to the recent level
        if self.change_names:
            mix[-5:-1] = is_seasonal * np.array(_CARRIED_ON)[:, None]
            mix[-2:] += -sides, 2 * sides  # in a band as wide as the recent changes
        else:
            mix[0] = sides / 2
        return mix


class MixingHead(nn.Module):
    """Each quantile is the first of the lags, plus a constant, plus a mix of the terms that `Lags` gives.

    The network says only how these differ from the usual ones, so weight decay leads back to a sound forecast. The
    target's own values never pass through its layers, so a forecast is not bounded by what their coarse grids hold.
    """

    def __init__(self, hidden: int, usual_mix: Array) -> None:
        self.shape, self.usual = usual_mix.shape, State(usual_mix.ravel())
        self.weight = uniform_parameter(hidden, usual_mix.size, hidden)
        self.weight.assign(0.1 * self.weight.numpy())
        self.bias = nn.Parameter(np.zeros(usual_mix.size))

    def forward(self, x: Tensor, lagged: Lagged) -> Tensor:
        mix = call("linear", x, self.weight * _GAIN, self.bias + self.usual).reshape(*x.shape[:2], *self.shape)
        first, change = lagged.lags[..., :1], mix[:, :, 0] + nn.weighted_sum(lagged.terms, mix[:, :, 1:])
        with setting(scope="output"):
            return first + change

    def stretch(self, centre: Array, factors: Array, shift: float) -> None:
        """Move each quantile to `factors` times its distance from a mean with the weights `centre`, and by `shift`."""
        for tensor, offset in ((self.weight, 0), (self.bias, self.usual.numpy())):
            values = (tensor.numpy().astype(np.float64) + offset).reshape(*self.shape, -1)
            middle = np.cumsum(centre[:, None] * values, 1)[:, -1:]  # in order, for the same bits on any machine
            stretched = middle + factors[:, None] * (values - middle)
            stretched[0] += shift if tensor is self.bias else 0
            tensor.assign((stretched.reshape(tensor.shape) - offset).astype(np.float32))
