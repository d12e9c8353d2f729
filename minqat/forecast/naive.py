"""The baseline: which season the naive forecast repeats."""

from __future__ import annotations

from typing import Any

import numpy as np

from minqat.core.errors import require_positive
from minqat.core.op import Array
from minqat.forecast.windows import Windows
from minqat.integer.model import IntegerModel

SEASON_KEY = "naive_season"  # in a model's `about`
_LONGEST_SEARCHED = 1000  # steps


def _candidates(windows: Windows) -> list[int]:
    """The last value and each natural cycle. Where the step suggests no cycle, any length within the lookback."""
    searched = range(1, min(windows.encoding.lookback, _LONGEST_SEARCHED) + 1)
    return sorted({1, windows.default_season, *(windows.panel.clock.seasons() or searched)})


def best_season(windows: Windows, validation: Array) -> int:
    """The one with the least absolute error on these windows, and the shortest among equals."""
    actual, history = windows.actual(validation), windows.steps_before(validation)
    # A season that most windows cannot reach would be scored as the default one, under another name.
    seasons = [season for season in _candidates(windows) if np.mean(history >= season) >= 0.5]
    return min(seasons, key=lambda season: np.nansum(np.abs(windows.repeat_season(validation, season) - actual)))


def saved_season(model: IntegerModel) -> int | None:
    """A model of release 0.1 has none."""
    season = model.about.get(SEASON_KEY)
    require_positive(**{f"The model's {SEASON_KEY}": season})
    return season


def describe_naive(windows: Windows, origins: Array, season: int | None) -> dict[str, Any]:
    """For JSON: the naive forecast that these windows get."""
    used = season or windows.default_season
    return {
        "season": used,
        "chosen_on_validation": season is not None,
        "short_windows": int(np.count_nonzero(windows.steps_before(origins) < used)),
        "short_season": windows.default_season,
    }
