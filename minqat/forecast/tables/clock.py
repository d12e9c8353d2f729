"""A table's regular time step: seconds, business days, months, or a plain count."""

from __future__ import annotations

import dataclasses
from typing import Literal

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array

HOUR, DAY = 3600, 86400
_A_DAY, _A_MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")
_EPOCH = np.datetime64("1970-01-01")


def _commonest_step(ticks: Array, same_series: Array) -> int:
    steps = np.diff(ticks)[same_series]
    values, counts = np.unique(steps[steps > 0], return_counts=True)
    if not values.size:
        raise MinqatError("Too few rows: no series has two different times.")
    return int(values[counts.argmax()])


@dataclasses.dataclass(frozen=True)
class Clock:
    unit: Literal["number", "second", "business day", "month"] = "number"
    step: int = 1

    def __post_init__(self) -> None:
        if self.unit not in ("number", "second", "business day", "month") or not 0 < self.step < 2**53:
            raise MinqatError(f"{self.step} of {self.unit!r} is not a time step.")

    @staticmethod
    def infer(times: Array, same_series: Array) -> Clock:
        """From times sorted within series. `same_series` compares each row with the next."""
        ticks: Array = times.astype(np.int64)
        step = _commonest_step(ticks, same_series)
        if times.dtype.kind != "M":
            return Clock("number", step)
        days = times.astype("datetime64[D]")
        same_day_of_month = np.ptp(days - days.astype("datetime64[M]")).astype(int) == 0
        if step > 27 * DAY and (same_day_of_month or (np.diff(ticks)[same_series] % step).any()):
            return Clock("month", _commonest_step(Clock("month").ticks(times), same_series))
        if step == DAY and np.is_busday(days).all() and np.ptp(days).astype(int) > 7:
            return Clock("business day")
        return Clock("second", step)

    def ticks(self, times: Array) -> Array:
        """Times as a count of this clock's unit."""
        if (times.dtype.kind == "M") == (self.unit == "number"):
            raise MinqatError("The time column must hold dates, or plain numbers, as it did in training.")
        if self.unit == "business day":
            days = times.astype("datetime64[D]")
            if not np.is_busday(days).all():
                raise MinqatError(f"The model counts business days, but {days[~np.is_busday(days)][0]} is not one.")
            return np.busday_count(_EPOCH, days)
        return times.astype("datetime64[M]" if self.unit == "month" else times.dtype).astype(np.int64)

    def grid(self, times: Array, length: int) -> Array:
        """`length` steps from the first of one series' `times`."""
        steps = np.arange(length) * self.step
        if self.unit in ("number", "second"):
            return times[0] + (steps if self.unit == "number" else steps * np.timedelta64(1, "s"))
        days = times.astype("datetime64[D]")
        time_of_day = times[-1] - days[-1]
        if self.unit == "business day":
            return np.busday_offset(days[0], steps) + time_of_day
        # The series' commonest day of the month, where every month's last day counts as the 31st.
        months = days.astype("datetime64[M]")
        day = np.bincount(np.where(days + _A_DAY == months + _A_MONTH, 30, (days - months).astype(int))).argmax()
        firsts, next_firsts = ((months[0] + (steps + later) * _A_MONTH).astype("datetime64[D]") for later in (0, 1))
        return np.minimum(firsts + day * _A_DAY, next_firsts - _A_DAY) + time_of_day

    def _seconds(self) -> float:
        return self.step * {"number": np.nan, "second": 1, "business day": 1.4 * DAY, "month": 30.44 * DAY}[self.unit]

    def seasons(self) -> list[int]:
        """The steps in each natural cycle that holds a whole number of them, shortest first."""
        cycles = [cycle / self._seconds() for cycle in (DAY, 7 * DAY, 365.25 * DAY) if self.unit != "number"]
        return [round(steps) for steps in cycles if round(steps) >= 2 and abs(steps / round(steps) - 1) < 0.01]

    def season(self, lookback: int, horizon: int) -> int:
        """The steps in the shortest natural cycle that the lookback holds, or else the horizon."""
        return next((steps for steps in self.seasons() if steps <= lookback), min(lookback, horizon))

    def calendar(self, training_times: Array) -> list[str]:
        """The calendar inputs that change at this step, and whose cycle training sees at least twice."""
        if self.unit == "number":
            return []
        span = np.ptp(training_times).astype(np.int64) + self._seconds()
        cycles = {"calendar.hour": DAY, "calendar.weekday": 7 * DAY, "calendar.month": 365 * DAY}
        return [name for name, cycle in cycles.items() if self._seconds() < 0.9 * cycle and span >= 2 * cycle]

    def __str__(self) -> str:
        step, unit = self.step, self.unit.replace("number", "step")
        for seconds, name in ((DAY, "day"), (HOUR, "hour"), (60, "minute")):
            if unit == "second" and step % seconds == 0:
                step, unit = step // seconds, name
        return f"{step} {unit}{'s' * (step != 1)}"
