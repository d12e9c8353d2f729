"""Which columns of a table play which part, and how the file is spelled."""

from __future__ import annotations

import dataclasses
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from minqat.core.errors import MinqatError, suggest

_LISTS = ("time", "series", "known", "observed", "static", "categorical", "missing")
# Two files of one table may differ in these.
SPELLING = ("missing", "date_format", "decimal", "separator", "encoding", "time_zone")


def folded(name: str) -> str:
    """Letter case, spacing and the "#" before a commented header do not tell column names apart."""
    return "".join(unicodedata.normalize("NFKC", name).lstrip("#").replace("_", " ").split()).casefold()


def find_column(name: str, available: Iterable[str]) -> str:
    names = [each for each in available if each]
    matches = [each for each in names if each == name] or [each for each in names if folded(each) == folded(name)]
    if matches and name not in matches and f"{name}_1" in names:  # how DuckDB renames a file's "t" beside its "T"
        matches.append(f"{name}_1")
    if matches.count(name) > 1:
        raise MinqatError(f"Several columns are named {name!r}. Rename all but one.")
    if len(matches) > 1:
        raise MinqatError(f"{name!r} could mean column {matches[0]!r} or {matches[1]!r}. Spell it exactly.")
    if not matches:
        raise MinqatError(f"There is no column {name!r}. {suggest(name, names)}")
    return matches[0]


def as_tuple(value: Any) -> tuple[str, ...]:
    """A list as it is, and text split at the commas that are not in double quotes."""
    if isinstance(value, str):
        value = [quoted or plain for quoted, plain in re.findall(r'\s*"([^"]+)"|([^,]+)', value)]
    items = value if isinstance(value, Iterable) else [] if value is None else [value]
    return tuple(text for item in items if (text := str(item).strip()))


@dataclasses.dataclass(frozen=True)
class Columns:
    target: str
    time: tuple[str, ...] = ()
    series: tuple[str, ...] = ()
    known: tuple[str, ...] = ()
    observed: tuple[str, ...] = ()
    static: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()  # values that stand for "not measured"
    date_format: str | None = None
    decimal: str | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    time_zone: str | None = None  # in which to read times that have an offset

    def __post_init__(self) -> None:
        for name in _LISTS:
            object.__setattr__(self, name, as_tuple(getattr(self, name)))
        object.__setattr__(self, "target", str(self.target))
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and len(self.separator) != 1:
            raise MinqatError(f"The separator is one character or 'tab', not {self.separator!r}.")
        if self.decimal not in (None, ".", ","):
            raise MinqatError(f"The decimal mark is '.' or ',', not {self.decimal!r}.")
        if self.time_zone is not None:
            object.__setattr__(self, "time_zone", str(self.time_zone))

    @property
    def inputs(self) -> dict[str, Any]:
        """The kind of each input but the target."""
        return {name: kind for kind in ("static", "known", "observed") for name in getattr(self, kind)}

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys([self.target, *self.time, *self.series, *self.inputs]))

    def parts_unlike(self, other: Columns) -> list[str]:
        """The parts that other columns play here."""

        def members(columns: Columns, part: str) -> list[str]:
            names = [folded(name) for name in getattr(columns, part)]
            return [name for name in names if name != folded(columns.target)]

        unlike = [part for part in _LISTS[:-1] if members(self, part) != members(other, part)]
        return ["target"] if folded(self.target) != folded(other.target) else unlike

    def spelled_as_in(self, available: Iterable[str]) -> Columns:
        """The same parts under a table's own names, checked for contradictions."""
        names = list(available)
        target = find_column(self.target, names)
        parts = {
            part: tuple(dict.fromkeys(find_column(name, names) for name in getattr(self, part))) for part in _LISTS[:-1]
        }
        parts["observed"] = tuple(name for name in parts["observed"] if name != target)  # it always is
        for part, members in parts.items():
            if target in members:
                why = "its future is what is being forecast" if part == "known" else "it is the number to forecast"
                raise MinqatError(f"The target {target!r} cannot be listed under {part}: {why}.")
        listed = [*parts["known"], *parts["observed"], *parts["static"]]
        for name in listed:
            if listed.count(name) > 1:
                raise MinqatError(f"Column {name!r} is listed under more than one of known, observed and static.")
        for name in parts["categorical"]:
            if name not in listed and name not in parts["series"]:
                raise MinqatError(f"Categorical column {name!r} must also be listed under known, observed or static.")
        return dataclasses.replace(self, target=target, **parts)  # type: ignore[arg-type]
