"""Reading a column of times. A spelling is accepted only if it fits the whole column, and no other does."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array

log = logging.getLogger("minqat")

_Reader = Callable[[str], datetime]

# With every separator turned into a space.
_DAYS = [
    "%Y %m %d",
    "%Y %b %d",
    "%Y %B %d",
    "%Y%m%d",
    *(f"{order} {year}" for order in ("%d %m", "%m %d", "%d %b", "%b %d", "%d %B", "%B %d") for year in ("%Y", "%y")),
]
_CLOCKS = ["", " %H", " %H %M", " %H %M %S", " %I %p", " %I %M %p", " %I %M %S %p"]
_MONTHS = ["%Y %m", "%m %Y", "%Y %b", "%b %Y", "%Y %B", "%B %Y", "%b %y"]
_DIGITS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_LAST_SHORT_YEAR = 2039


def _tidy(text: str) -> str:
    """Without a date's midnight before a column of hours, the ".0" of a whole number, or a final "UTC"."""
    return re.sub(r" 00:00:00(?= \d)|(?<=\d)\.0(?= |$)| UTC$", "", text)


def _spaced(text: str) -> str:
    return " ".join(re.sub(r"[-/.,:_]|(?<=\d)T(?=\d)|(?<=\d)(?=[AaPp][Mm]$)", " ", text).split())


def _iso(text: str) -> datetime:
    if re.search(r"[ T]\d\d[.,]", text):  # Python would take the minutes of 18.30 for a fraction of a second
        raise ValueError(text)
    return datetime.fromisoformat(text)


def _quarter(text: str) -> datetime:
    if not (match := re.fullmatch(r"(?i)(\d{4})[-/ ]?q?([1-4])|q([1-4])[-/ ]?(\d{4})", text)):
        raise ValueError(text)
    return datetime(int(match[1] or match[4]), 3 * int(match[2] or match[3]) - 2, 1)


def _strptime(text: str, spelling: str) -> datetime:
    if spelling.startswith("%Y%m%d") and not text[:8].isdecimal():  # Python would settle for fewer digits
        raise ValueError(text)
    moment = datetime.strptime(text, spelling)
    return moment.replace(moment.year - 100) if "%y" in spelling and moment.year > _LAST_SHORT_YEAR else moment


def _reader(day: str, clocks: Sequence[str]) -> _Reader:
    """Spreadsheets drop the time at midnight, so the clock's spelling may vary within a column."""
    formats = [day + clock for clock in clocks]

    def read(text: str) -> datetime:
        spaced = _spaced(text)
        for index, spelling in enumerate(formats):
            try:
                moment = _strptime(spaced, spelling)
            except ValueError:
                continue
            formats.insert(0, formats.pop(index))
            return moment
        if len(clocks) > 1 and (hour_24 := re.fullmatch("(.+) 24( 00){0,2}", spaced)):
            return _strptime(hour_24[1], day) + timedelta(days=1)
        raise ValueError(text)

    return read


def _read_all(read: _Reader, texts: Sequence[str]) -> Array | int:
    """The times to the nearest second, or the index of the first text that does not fit."""
    moments = []
    for index, text in enumerate(texts):
        try:
            moments.append(read(text))
        except (ValueError, OverflowError, re.error):
            return index
    times = np.array([moment.replace(tzinfo=None) for moment in moments], "datetime64[us]")
    # Times with an offset become UTC. Days stay local, where daylight saving would move them by an hour.
    if any(moment.tzinfo for moment in moments) and len({moment.time() for moment in moments}) > 1:
        times -= np.array([moment.utcoffset() or timedelta() for moment in moments], "timedelta64[us]")
    return (times + np.timedelta64(500, "ms")).astype("datetime64[s]")


def _whole_numbers(texts: Sequence[str], column: str) -> Array:
    """Dates that have no separators, or else a count of steps."""
    spelling = _DIGITS.get(len(texts[0]))
    if spelling and all(len(text) == len(texts[0]) and text[:2] in ("18", "19", "20") for text in texts):
        dates = _read_all(_reader(spelling, [""]), texts)
        if not isinstance(dates, int):
            return dates
    numbers = np.array([int(text) for text in texts])
    if numbers.min() > 10_000:  # as a spreadsheet's serial days and Unix times are
        log.warning("The numbers in %s, such as %s, are read as a count of steps and not as dates.", column, texts[0])
    return numbers


def _readers(texts: Sequence[str], date_format: str | None) -> list[list[_Reader]]:
    """Groups of spellings. The first group in which one fits decides."""
    if date_format:
        return [[lambda text: _strptime(text, date_format)], [_reader(_spaced(date_format), _CLOCKS)], [_iso]]
    # A second column that counts from 1 to 4, year after year, holds quarters and not months.
    quarters = "q" in texts[0].lower() or len({text[:4] for text in texts}) > 1
    spellings = [*(_reader(day, _CLOCKS) for day in _DAYS), *(_reader(month, [""]) for month in _MONTHS)]
    return [[_iso], [_quarter] * quarters, spellings]


def parse_times(texts: Sequence[str], date_format: str | None, column: str) -> Array:
    """datetime64[s], or int64 for a column of whole numbers."""
    if not date_format:
        texts = [_tidy(text) for text in texts]
        if all(re.fullmatch(r"-?\d{1,18}", text) for text in texts):
            return _whole_numbers(texts, column)
    furthest = 0
    for readers in _readers(texts, date_format):
        results = [_read_all(read, texts) for read in readers]
        furthest = max([furthest, *(result for result in results if isinstance(result, int))])
        if fitting := [result for result in results if not isinstance(result, int)]:
            return _only_reading(fitting, texts, column)
    mend = f"It does not fit {date_format!r}." if date_format else "Give --date-format, such as '%d/%m/%Y %H:%M'."
    raise MinqatError(f"Cannot read {texts[furthest][:40]!r} in {column} as a date or a count of steps. {mend}")


def _only_reading(readings: Sequence[Array], texts: Sequence[str], column: str) -> Array:
    for other in readings[1:]:
        if (differs := other != readings[0]).any():
            at = differs.argmax()
            raise MinqatError(
                f"In {column}, {texts[at]!r} could be {readings[0][at]} or {other[at]}, and no row settles it. "
                "Give --date-format, such as '%d/%m/%Y' or '%m/%d/%Y'."
            )
    return readings[0]
