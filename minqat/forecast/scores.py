"""How good a quantile forecast is, in the target's own units. Steps that were not measured do not count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array


def _total(actual: Array) -> float:
    return float(np.nansum(np.abs(actual))) or 1.0  # with nothing but zeros, the plain loss is all there is


def q_risks(forecast: Array, actual: Array, quantiles: Sequence[float]) -> Array:
    """2 * sum(pinball loss) / sum(|actual|), for each quantile."""
    measured, levels = ~np.isnan(actual), np.array(quantiles)
    error = actual[measured][:, None] - forecast[measured]
    return 2 * np.maximum(levels * error, (levels - 1) * error).sum(0) / _total(actual)


def drift(forecast: Array, reference: Array) -> float:
    """The mean distance between two forecasts, as a share of the reference's mean size."""
    return float(np.abs(forecast - reference).sum()) / _total(reference)


def central(quantiles: Sequence[float]) -> int:
    """The index of the quantile nearest the median."""
    return int(np.abs(np.array(quantiles) - 0.5).argmin())


def score(forecasts: dict[str, Array], actual: Array, quantiles: Sequence[float]) -> dict[str, Any]:
    """Each figure, by forecast name. Coverage is the share of values between the outermost quantiles."""
    measured = ~np.isnan(actual)
    values = actual[measured]
    figures: dict[str, Any] = {"q_risk": {}, "mae": {}, "coverage": {}}
    for name, forecast in forecasts.items():
        figures["q_risk"][name] = dict(zip(map(str, quantiles), q_risks(forecast, actual, quantiles).tolist()))
        predicted = forecast[measured]
        figures["mae"][name] = float(np.abs(predicted[:, central(quantiles)] - values).mean())
        if name != "naive" and len(quantiles) > 1:
            figures["coverage"][name] = float(np.mean((predicted[:, 0] <= values) & (values <= predicted[:, -1])))
    return figures


def middle_level(figures: dict[str, Any]) -> str:
    """The key of the quantile nearest the median."""
    levels = list(figures["q_risk"]["naive"])
    return levels[central([float(level) for level in levels])]


def loses_to_naive(figures: dict[str, Any], name: str) -> bool:
    """By the q-risk of the quantile nearest the median. A tie is no loss."""
    risks, middle = figures["q_risk"], middle_level(figures)
    return bool(risks[name][middle] > risks["naive"][middle])
