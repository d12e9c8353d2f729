"""Find the clock that a table's times keep, and read times as a known clock does."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.forecast.tables.clock import A_MONDAY, DAY, HOUR, WEEK, Clock
from minqat.forecast.tables.dates import Stamps, to_seconds
from minqat.forecast.tables.months import day_of_month

log = logging.getLogger("minqat")

MAX_OUTSIDE = 0.02  # the share of rows that may fall outside the opening hours
_RARE = 0.1  # a weekday or a time of day with under this share of the busiest one's rows is no opening time
_MIN_CLOSED, _MIN_FILLED = 0.1, 0.8  # the share of a week that is closed, and of the opening times that have a row


def find_clock(stamps: Stamps, codes: Array, series: Array) -> Clock:
    """`codes` gives each row's index into `stamps`. Times with a zone are read by the clock that they keep better."""
    found = []
    for local, moments in ((True, stamps.wall), (False, stamps.utc)):
        if moments is not None:
            order = np.lexsort((moments[codes], series))
            same_series = np.diff(series[order]) == 0
            clock, times = _clock_of(moments, codes[order], same_series)
            by_the_wall = bool(clock.opening) or clock.seconds >= DAY
            if stamps.utc is None:
                return dataclasses.replace(clock, local=by_the_wall)
            shifts = clock.seconds >= DAY and len(np.unique(_time_of_day(moments))) > 1
            faults = _faults(clock, times, same_series), shifts, local != by_the_wall
            found.append((faults, dataclasses.replace(clock, local=local)))
    return min(found, key=lambda each: each[0])[1]


def times_by(clock: Clock, stamps: Stamps) -> Array:
    if (stamps.wall.dtype.kind == "M") == (clock.unit == "number"):
        raise MinqatError("The time column must hold dates, or plain numbers, as it did in training.")
    if clock.unit == "number":
        return stamps.wall
    local = len(np.unique(_time_of_day(stamps.wall))) == 1 if clock.local is None else clock.local
    times = stamps.wall if local or stamps.utc is None else stamps.utc
    if clock.unit == "nanosecond":
        return times
    times = to_seconds(times)
    steady = _without_daylight_saving(times, clock.time_of_day, stamps.utc is not None)
    kept_by_0_1 = clock.local is None and clock.unit != "second"  # which took any hour for such a step
    if clock.seconds < DAY or kept_by_0_1 or (steady == times).all():
        return times
    at = (steady != times).argmax()
    message = "Times move by an hour, as with daylight saving, so %s is read as %s. For local days, give --time-zone."
    log.warning(message, times[at], steady[at])
    return steady


def _time_of_day(times: Array) -> Array:
    return times.astype("datetime64[s]").astype(np.int64) % DAY


def _without_daylight_saving(times: Array, usual: int | None, in_utc: bool) -> Array:
    """Local days that were saved in UTC fall an hour earlier in summer. Move them to the usual hour, or winter's."""
    seconds = _time_of_day(times)
    found = np.unique(seconds).tolist()
    if usual is None or not (in_utc or len(found) == 2):
        usual = found[0] if found[-1] - found[0] > DAY // 2 else found[-1]
    shifts = (usual - seconds + HOUR) % DAY - HOUR
    return (
        times + shifts.astype("timedelta64[s]") if len(found) <= 2 and np.isin(abs(shifts), (0, HOUR)).all() else times
    )


def _faults(clock: Clock, times: Array, same_series: Array) -> tuple[int, int]:
    """The rows that fall between steps, and then those that do not follow the row before."""
    steps, between = clock.steps_between(times)
    return int(between[same_series].sum()), int((steps[same_series] != 1).sum())


def _distances(ticks: Array, same_series: Array) -> Array:
    distances = np.diff(ticks)[same_series]
    if not distances.any():
        raise MinqatError("Too few rows: no series has two different times.")
    return distances[distances > 0]


def _commonest(distances: Array) -> int:
    values, counts = np.unique(distances, return_counts=True)
    return int(values[counts.argmax()])


def _clock_of(moments: Array, codes: Array, same_series: Array) -> tuple[Clock, Array]:
    """The clock of the rows `moments[codes]`, which are sorted within series, and their times as it reads them."""
    if moments.dtype.kind != "M":
        return Clock("number", _commonest(_distances(moments[codes], same_series))), moments[codes]
    if (moments != to_seconds(moments)).any():
        microseconds = _distances(moments.astype(np.int64)[codes], same_series)
        usual = np.quantile(microseconds, 0.5, method="lower")
        if usual < 60e6 and abs(usual / 1e6 - max(1, round(usual / 1e6))) > 0.05:
            mean = microseconds[abs(microseconds - usual) <= usual / 2].mean()
            return Clock("nanosecond", round(mean * 1000)), moments[codes]
    moments = to_seconds(moments)
    if _commonest(_distances(moments.astype(np.int64)[codes], same_series)) >= DAY:
        moments = _without_daylight_saving(moments, None, False)
    clock, seconds = _calendar_of(np.unique(moments), moments[codes], same_series), np.unique(_time_of_day(moments))
    return dataclasses.replace(clock, time_of_day=int(seconds[0]) if len(seconds) == 1 else None), moments[codes]


def _calendar_of(moments: Array, times: Array, same_series: Array) -> Clock:
    distances = _distances(times.astype(np.int64), same_series)
    step, days = _commonest(distances), moments.astype("datetime64[D]")
    if (shortest := int(distances.min())) == 28 * DAY and not (distances % shortest).any():
        step = shortest  # four weeks, however many are absent
    uneven = (distances % step).any()
    if step > 27 * DAY and (uneven or not np.ptp(days - days.astype("datetime64[M]"))):
        return Clock("month", _commonest(_distances(Clock("month").ticks(times), same_series)))
    in_month = np.unique(day_of_month(days)).tolist()
    if uneven and step > WEEK and len(in_month) in (2, 3) and len(days) > 2 * len(in_month):
        return Clock("month", days=tuple(in_month))
    if step >= DAY and (uneven or step < WEEK) and np.is_busday(days).all() and np.ptp(days).astype(int) > 7:
        business_days = np.diff(Clock("business day").ticks(times))[same_series]
        every = _commonest(business_days[business_days > 0])
        # A weekday that never has a row is not a holiday each week.
        every_weekday = len(np.unique(days.astype(np.int64) % 7)) == 5 or np.ptp(days).astype(int) < 21
        if every_weekday and not (business_days % every).any():
            return Clock("business day", every)
    return Clock("second", step, _opening_hours(moments, step) if (distances != step).any() else ())


def _usual(values: Array) -> Array:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts >= max(2, _RARE * counts.max())]


def _opening_hours(moments: Array, step: int) -> tuple[tuple[int, int], ...]:
    """The times of the week that have rows, if they are the same each week and are not simply every step."""
    since_monday = (moments - A_MONDAY).astype(np.int64)
    days, seconds = np.divmod(since_monday, DAY)
    spanned, times_of_day = days[-1] - days[0] + 1, _usual(seconds)
    if step >= WEEK or spanned < (21 if step >= DAY else 4) or not times_of_day.size:
        return ()
    if spanned < 21:  # too few of each weekday to tell their hours apart
        passed_over = np.setdiff1d(np.arange(days[0], days[-1]) % 7, days % 7)
        weekends = np.intersect1d(passed_over, [5, 6])
        slots = np.add.outer(np.setdiff1d(np.arange(7), weekends) * DAY, times_of_day).ravel()
    else:
        weekdays, by_day = _usual(np.unique(days) % 7), [np.empty(0, np.int64)]
        for weekday in weekdays:
            if (own := np.intersect1d(_usual(seconds[days % 7 == weekday]), times_of_day)).size:
                by_day.append(weekday * DAY + times_of_day[(own[0] <= times_of_day) & (times_of_day <= own[-1])])
        slots = np.concatenate(by_day)
    inside = since_monday[np.isin(since_monday % WEEK, slots)]
    if len(inside) < (1 - MAX_OUTSIDE) * len(moments):
        return ()
    weeks, seconds = np.divmod(inside[[0, -1]], WEEK)
    possible = np.ptp(weeks * len(slots) + np.searchsorted(slots, seconds)) + 1
    closed = len(slots) * step <= (1 - _MIN_CLOSED) * WEEK or (np.diff(slots) % step).any()
    if not closed or len(inside) < _MIN_FILLED * possible:
        return ()
    runs = np.split(slots, np.flatnonzero(np.diff(slots) != step) + 1)
    return tuple((int(run[0]), len(run)) for run in runs)
