"""The hour, the weekday and the month of int64 seconds since 1970, as `encoding.calendar_values` counts them."""

from __future__ import annotations

import numpy as np

from minqat.export.onnx.builder import Builder
from minqat.integer.encoding import CALENDAR_COUNTS

_HOUR, _DAY = 3600, 86400
_DAYS_IN_400_YEARS = 146097
_DAYS_FROM_MARCH_OF_YEAR_0 = 719468  # to 1970


def calendar_values(g: Builder, name: str, times: str) -> str:
    def by(op: str, x: str, number: int) -> str:
        return g(op, x, g.constant(number, np.int64))

    def whole(seconds: int) -> str:
        """Rounded down before 1970 too, where Div alone would round up."""
        return by("Div", g("Sub", times, by("Mod", times, seconds)), seconds)

    def month() -> str:
        """In years that begin with March, so that a leap day is the last."""
        day = by("Mod", by("Add", whole(_DAY), _DAYS_FROM_MARCH_OF_YEAR_0), _DAYS_IN_400_YEARS)
        leap_days = g("Add", g("Sub", by("Div", day, 1460), by("Div", day, 36524)), by("Div", day, 146096))
        year = by("Div", g("Sub", day, leap_days), 365)
        first_day = g("Sub", g("Add", by("Mul", year, 365), by("Div", year, 4)), by("Div", year, 100))
        return by("Add", by("Div", by("Add", by("Mul", g("Sub", day, first_day), 5), 2), 153), 2)

    if name == "calendar.month":
        count = month()
    else:
        count = whole(_HOUR) if name == "calendar.hour" else by("Add", whole(_DAY), 3)  # 1970 began on a Thursday
    return by("Mod", count, CALENDAR_COUNTS[name])
