"""How far into each series a model has learned, in a form that finds those rows again in another table."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minqat.core.op import Array
from minqat.forecast.tables.panel import Panel

SEEN = "seen"  # among a run's states
_MARK = 12  # targets by which a place in a series is known, when the table has no times

Record = Mapping[str, Array]  # each with a row for each series


def record_seen(panel: Panel, stops: Array) -> dict[str, Array]:
    """The model has seen each series' rows before its stop."""
    spans = [
        (index, start, stop) for index, ((start, _, _), stop) in enumerate(zip(panel.spans(), stops)) if stop > start
    ]
    series, starts, stops = np.array(spans, np.int64).reshape(-1, 3).T
    record = {"series": _hashed_keys(panel)[series]}
    if panel.columns.time:
        return record | {"last_time": panel.times[stops - 1].astype(np.int64)}
    rows = {"first": starts[:, None] + np.arange(_MARK), "last": stops[:, None] - np.arange(_MARK, 0, -1)}
    marks = {end: panel.target[np.clip(each, starts[:, None], stops[:, None] - 1)] for end, each in rows.items()}
    return record | marks | {"count": stops - starts}


def joined(earlier: Record, later: Record) -> dict[str, Array]:
    return {name: np.concatenate([earlier[name], later[name]]) for name in later}


def first_unseen(record: Record, panel: Panel) -> Array:
    """For each of the panel's series, the row after the last one that the record covers."""
    spans = np.array(list(panel.spans()))
    unseen, index = spans[:, 0].copy(), {key: series for series, key in enumerate(_hashed_keys(panel).tolist())}
    for entry, key in enumerate(record["series"].tolist()):
        if (series := index.get(key)) is None:
            continue
        start, stop, _ = spans[series]
        if panel.columns.time:
            count = np.searchsorted(panel.times[start:stop].astype(np.int64), record["last_time"][entry], "right")
        else:
            count = _count_by_marks(
                panel.target[start:stop], *(record[name][entry] for name in ("first", "last", "count"))
            )
        unseen[series] = max(unseen[series], start + count)
    return unseen


def _count_by_marks(target: Array, first: Array, last: Array, count: int) -> int:
    """Rows may have been added, or dropped from either end."""
    if len(target) < _MARK:
        return 0
    windows = sliding_window_view(target, _MARK)
    at_first, at_last = (
        np.flatnonzero(((windows == mark) | (np.isnan(windows) & np.isnan(mark))).all(1)) for mark in (first, last)
    )
    if at_first.size and (at_first[0] == 0 or np.ptp(first) != 0):  # a flat stretch could be any other
        return min(len(target), int(at_first[0]) + count)
    within = at_last[at_last + _MARK <= count]
    return int(within[-1]) + _MARK if within.size else 0


def _hashed_keys(panel: Panel) -> Array:
    digests = b"".join(hashlib.blake2b(json.dumps(key).encode(), digest_size=8).digest() for key in panel.keys)
    return np.frombuffer(digests, "<i8")
