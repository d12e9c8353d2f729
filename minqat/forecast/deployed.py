"""Use a saved model on a table: forecast what comes next, or score it on what has happened."""

from __future__ import annotations

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from minqat.core.device import Device
from minqat.core.errors import MinqatError, require_positive, require_type, suggest
from minqat.core.op import Array
from minqat.forecast.backtest import Moment, backtest_origins, forecast_columns, write_backtest
from minqat.forecast.breakdown import Breakdown
from minqat.forecast.naive import describe_naive, saved_season
from minqat.forecast.outputs import require_csv_output
from minqat.forecast.saved import MODEL_FILE
from minqat.forecast.scores import loses_to_naive, score
from minqat.forecast.split import TimeSplit
from minqat.forecast.tables.clock import Clock
from minqat.forecast.tables.columns import SPELLING, Columns
from minqat.forecast.tables.panel import read_panel
from minqat.forecast.tables.source import Data
from minqat.forecast.windows import Windows, evenly, time_labels
from minqat.integer.encoding import CALENDAR_COUNTS, Encoding
from minqat.integer.model import IntegerModel, load
from minqat.io.files import PathLike

log = logging.getLogger("minqat")


def model_path(path: PathLike) -> Path:
    """A run's folder stands for the model in it."""
    return Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)


def read_windows(
    data: Data, columns: Columns, clock: Clock, encoding: Encoding, split: TimeSplit, ahead: int = 0
) -> Windows:
    """A table as a trained model reads it."""
    categorical = [variable.name for variable in encoding.variables if variable.categories is not None]
    return Windows(read_panel(data, columns, clock, categorical, ahead), encoding, split)


def windows_for(model: IntegerModel, data: Data, spelling: dict[str, Any], ahead: bool = False) -> Windows:
    for name in spelling.keys() - set(SPELLING):
        raise MinqatError(f"There is no option {name!r}. {suggest(name, SPELLING)}")
    if model.encoding is None:
        raise MinqatError("This model was not trained on a table. Call it on arrays: mq.load(path)(*arrays).")
    try:
        columns, clock = Columns(**model.about["columns"]), Clock(**model.about["clock"])
        split = TimeSplit(**model.about.get("split", {}))
    except (LookupError, TypeError) as error:
        raise MinqatError(f"The model does not say how to read its table: {error!r}") from None
    names = [variable.name for variable in model.encoding.variables]
    listed = [columns.target, *columns.inputs]
    if names[: len(listed)] != listed or not set(names[len(listed) :]) <= set(CALENDAR_COUNTS if columns.time else ()):
        raise MinqatError(f"The model's input scaling is for the columns {names}, but it reads {listed}.")
    columns = dataclasses.replace(columns, **{name: value for name, value in spelling.items() if value is not None})
    return read_windows(data, columns, clock, model.encoding, split, model.encoding.horizon if ahead else 0)


def _opened(model: IntegerModel | PathLike, device: str | Device | None, threads: int | None) -> IntegerModel:
    if isinstance(model, IntegerModel):
        return IntegerModel(model.network, model.about, device or model.device, threads)
    require_type(model, str | os.PathLike, "The model comes first, as a file, a run's folder or an IntegerModel")
    if Path(model).suffix.lower() in (".csv", ".tsv", ".parquet", ".pq") and Path(model).is_file():
        raise MinqatError(f"{model} is a table. The model comes first, and then the table.")
    return load(model_path(model), device or "cpu", threads=threads)


def predict(
    model: IntegerModel | PathLike,
    data: Data,
    *,
    device: str | Device | None = None,
    threads: int | None = None,
    **spelling: Any,
) -> dict[str, Array]:
    """The forecast after each series' last target, as columns with one row for each series and step.

    `spelling` may replace training's `missing`, `date_format`, `decimal`, `separator`, `encoding` and `time_zone`.
    """
    model = _opened(model, device, threads)
    windows = windows_for(model, data, spelling, ahead=True)
    panel, encoding = windows.panel, windows.encoding
    starts, origins, _ = np.array(list(panel.spans())).T
    usable = origins - starts >= encoding.lookback
    if not usable.any():
        raise MinqatError(
            f"Too few rows: the model looks back {encoding.lookback} steps, and the longest series has "
            f"{(origins - starts).max()} up to its last target."
        )
    origins = origins[usable]
    windows.warn_of_unused(origins, f"fewer than the {encoding.lookback} steps of the lookback, and so no forecast")
    origins = _with_known_inputs(windows, origins)
    model.warn_of_saturation(windows.cut(evenly(origins, 256)).inputs)
    ahead = np.arange(encoding.horizon)
    times = {"time": panel.times[origins[:, None] + ahead]} if panel.columns.time else {}
    return forecast_columns(windows, origins, windows.forecast(model, origins), **times, step=ahead + 1)


def _with_known_inputs(windows: Windows, origins: Array) -> Array:
    """The windows whose horizon has every known input. A series that has ended does not hold up the others."""
    panel = windows.panel
    rows = origins[:, None] + np.arange(windows.encoding.horizon)
    for name in panel.columns.known:
        missing = np.isnan(panel.numbers[name][rows]) if name in panel.numbers else panel.labels[name].codes[rows] < 0
        # A step with no row, before one that has a row, is a holiday. It is filled like any gap.
        ends = panel.edges[windows.series_of(rows[:, 0]) + 1, None] - windows.encoding.horizon
        missing &= panel.present[rows] | (rows >= ends)
        lacking = missing.any(1)
        if lacking.all():
            raise MinqatError(
                f"Known input {name!r} has no value at step {missing[0].argmax() + 1} after the last target. End each "
                f"series with {rows.shape[1]} rows that have the known inputs and an empty {panel.columns.target!r}."
            )
        if series := windows.series_of(rows[lacking, 0]).tolist():
            message = "%d series lack known input %r after their last target, and get no forecast: %s."
            log.warning(message, len(series), name, panel.names(series))
        rows = rows[~lacking]
    if panel.columns.known and (gaps := rows[~panel.present[rows]]).size:
        message = "The rows ahead lack %s. Known inputs there are those of the step before."
        log.warning(message, ", ".join(time_labels(np.unique(panel.times[gaps])[:8])))
    return rows[:, 0]


def evaluate(
    model: IntegerModel | PathLike,
    data: Data,
    *,
    all_rows: bool = False,
    since: Moment | None = None,
    stride: int | None = None,
    out: PathLike | None = None,
    device: str | Device | None = None,
    threads: int | None = None,
    **spelling: Any,
) -> dict[str, Any]:
    """Score the model and its naive forecast on the last 20% of the table, as training does, on all, or `since` a time.

    A forecast starts every `stride` steps, or else every horizon. `out` is a CSV file to write them all to.
    """
    require_positive(stride=stride)
    if all_rows and since is not None:
        raise MinqatError("Give --all-rows or --since, not both.")
    opened = _opened(model, device, threads)
    if out is not None:
        require_csv_output(out, model, data)
    windows, season = windows_for(opened, data, spelling), saved_season(opened)
    origins = backtest_origins(windows, all_rows, since, stride or windows.encoding.horizon)
    windows.warn_of_unused(origins, "too few rows to be scored")
    opened.warn_of_saturation(windows.cut(evenly(origins, 256)).inputs)
    forecasts = {"naive": windows.naive_forecast(origins, season), "model": windows.forecast(opened, origins)}
    if out is not None:
        write_backtest(out, windows, origins, forecasts)
    scores, breakdown = (
        score(forecasts, windows.actual(origins), windows.encoding.quantiles),
        Breakdown(windows, origins),
    )
    return {
        "loses_to_naive": loses_to_naive(scores, "model"),
        **scores,
        **breakdown.overall(forecasts),
        "windows": len(origins),
        "naive": describe_naive(windows, origins, season),
        "by_step": breakdown.by_step(forecasts),
        "by_series": breakdown.by_series(forecasts),
    }
