"""The day of the month on which a monthly series falls."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import numpy as np

from minqat.core.op import Array

_A_DAY, _A_MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")
_LAST = 31


def day_of_month(times: Array) -> Array:
    """From 1, where every month's last day counts as the 31st."""
    days, months = times.astype("datetime64[D]"), times.astype("datetime64[M]")
    return np.where(days + _A_DAY == months + _A_MONTH, _LAST, (days - months).astype(np.int64) + 1)


def usual_day(days: Array) -> int:
    return int(np.bincount(day_of_month(days)).argmax())


def on_day(months: Array, day: Array | int) -> Array:
    return np.minimum(months + (day - 1) * _A_DAY, months + _A_MONTH - _A_DAY)


def _rolled(months: Array, day: int, roll: Literal["forward", "backward"], weekmask: str = "1111100") -> Array:
    return np.busday_offset(on_day(months, day), 0, roll, weekmask)


def _rules(days: Array) -> Iterator[Callable[[Array], Array]]:
    """Ways to get a date from a month, the plainest first."""
    usual = usual_day(days)
    yield partial(on_day, day=usual)
    for day in (1, usual):  # the first business day, or pay day
        yield partial(_rolled, day=day, roll="forward")
    for day in (_LAST, usual):
        yield partial(_rolled, day=day, roll="backward")
    weekday = np.bincount((days.astype(np.int64) + 3) % 7).argmax()
    weekmask = "".join("01"[int(day == weekday)] for day in range(7))
    for day in (1, 8, 15, 22):  # the first Friday, and so on
        yield partial(_rolled, day=day, roll="forward", weekmask=weekmask)
    yield partial(_rolled, day=_LAST, roll="backward", weekmask=weekmask)


def monthly_dates(days: Array, months: Array) -> Array:
    """A date in each of `months`, by the rule that gives the most of a series' own `days`."""
    own_months, best, most = days.astype("datetime64[M]"), None, -1
    for rule in _rules(days):
        if (matches := int((rule(own_months) == days).sum())) > most:
            best, most = rule, matches
        if most == len(days):
            break
    assert best is not None
    return best(months)
