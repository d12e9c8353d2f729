"""What a forecaster would use instead. Each peer gives its median forecast of a hold-out, as (series, steps)."""

from collections.abc import Iterator, Sequence

import lightgbm
import numpy as np
import pandas as pd
from statsforecast.models import MSTL, AutoETS

FITTED_CYCLES = 12  # of the longest season, for hourly ETS and MSTL, which are fitted again at each origin
MOST_ROWS = 400_000  # that LightGBM trains on


def origins(series: pd.DataFrame, held_out: int, horizon: int) -> range:
    return range(len(series) - held_out, len(series), horizon)


def seasonal_naive(panel: Sequence[pd.DataFrame], held_out: int, horizon: int, season: int) -> np.ndarray:
    ahead = np.arange(horizon) % season - season
    return np.array(
        [np.concatenate([s["y"].to_numpy()[o + ahead] for o in origins(s, held_out, horizon)]) for s in panel]
    )


def statistical(
    panel: Sequence[pd.DataFrame], held_out: int, horizon: int, seasons: Sequence[int], kind: str
) -> np.ndarray:
    model = MSTL(list(seasons)) if kind == "MSTL" else AutoETS(seasons[0])
    history = max(1000, FITTED_CYCLES * seasons[-1])
    return np.array(
        [
            np.concatenate(
                [
                    model.forecast(s["y"].to_numpy(float)[:o][-history:], horizon)["mean"]
                    for o in origins(s, held_out, horizon)
                ]
            )
            for s in panel
        ]
    )


def _rows(
    series: pd.DataFrame, starts: np.ndarray, horizon: int, seasons: Sequence[int], known: Sequence[str], scaled: bool
) -> tuple[np.ndarray, ...]:
    """A row for each origin and step: features, the target, and the base and the unit that both are measured by."""
    y, steps, shortest = series["y"].to_numpy(float), np.arange(horizon), seasons[0]
    cycles = _cycles(seasons)
    window = y[starts[:, None] - 1 - np.arange(cycles * shortest)]
    lags = [y[starts[:, None] + steps % shortest - cycle * shortest] for cycle in range(1, cycles + 1)]
    lags += [y[starts[:, None] + steps % season - season] for season in seasons[1:]]
    lags += [window[:, :1], window[:, shortest : shortest + 1], window[:, :shortest].mean(1, keepdims=True)]
    base, unit = np.zeros((len(starts), horizon)), np.ones((len(starts), horizon))
    if scaled:
        base, unit = lags[0], unit * np.maximum(window.std(1, keepdims=True), 1e-9)
        lags = [*lags[1:], window.mean(1, keepdims=True), lags[0] + window[:, :1] - window[:, shortest : shortest + 1]]
    rows, time = starts[:, None] + steps, series["time"].dt
    others = [np.asarray(each, float)[rows] for each in (time.hour, time.weekday, time.month, *map(series.get, known))]
    features = np.stack(np.broadcast_arrays(*[(each - base) / unit for each in lags], *others, steps), -1)
    return features.reshape(rows.size, -1), ((y[rows] - base) / unit).ravel(), base.ravel(), unit.ravel()


def _cycles(seasons: Sequence[int]) -> int:
    return 7 if len(seasons) > 1 else 2 if seasons[0] >= 12 else 4


def boosted(
    panel: Sequence[pd.DataFrame],
    held_out: int,
    horizon: int,
    seasons: Sequence[int],
    known: Sequence[str],
    scaled: bool,
) -> np.ndarray:
    """LightGBM with an L1 loss, fitted once to all series. If `scaled`, on changes from the last season, by window."""
    stride = max(1, sum(map(len, panel)) * horizon // MOST_ROWS)
    stride = min(each for each in range(stride, 2 * stride + horizon) if horizon % each == 0 or each % horizon == 0)

    def parts(held: bool) -> Iterator[tuple[np.ndarray, ...]]:
        for series in panel:
            earlier = range(len(series) - held_out - horizon, _cycles(seasons) * seasons[0], -stride)
            yield _rows(
                series,
                np.array(origins(series, held_out, horizon) if held else earlier),
                horizon,
                seasons,
                known,
                scaled,
            )

    features, target, _, _ = map(np.concatenate, zip(*parts(held=False)))
    settings = {"objective": "l1", "learning_rate": 0.05, "num_leaves": 63, "num_threads": 1, "verbose": -1}
    model = lightgbm.train(settings, lightgbm.Dataset(features, target), 600)
    features, _, base, unit = map(np.concatenate, zip(*parts(held=True)))
    return (model.predict(features) * unit + base).reshape(len(panel), held_out)
