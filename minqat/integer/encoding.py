"""From a table's raw values to a forecasting network's inputs, and from its output back.

All of it is float64 with sums taken in order, so that any IEEE 754 machine gets the same bits.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError, as_array
from minqat.core.op import Array

log = logging.getLogger("minqat")

Kind = Literal["static", "known", "observed"]
KINDS = ("static", "known", "observed")
FLAT = 1e-12  # a window whose deviation is at most this share of its level varies only by rounding
_FLOOR_IN_VERSION_1 = 1e-6  # of a window's deviation, as a share of its level
CALENDAR_COUNTS = {"calendar.hour": 24, "calendar.weekday": 7, "calendar.month": 12}


def calendar_values(name: str, times: Array) -> Array:
    """The hour from 0, the weekday from Monday as 0, or the month from January as 0."""
    unit, shift = {"calendar.hour": ("h", 0), "calendar.weekday": ("D", 3), "calendar.month": ("M", 0)}[name]
    return (times.astype(f"datetime64[{unit}]").astype(np.int64) + shift) % CALENDAR_COUNTS[name]


def plain_text(value: object) -> str:
    """One spelling for text that looks the same: accents composed, and any run of white space as one space."""
    return " ".join(unicodedata.normalize("NFC", str(value)).replace("\0", " ").split())


def category_text(value: object) -> str:
    """One spelling for a category: 1, 1.0 and " 1" are the same, and so are True and true."""
    text = plain_text(value)
    return text.lower() if text.lower() in ("true", "false") else re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


@dataclasses.dataclass(frozen=True)
class Variable:
    """One column. A real one is standardised. A categorical one becomes its index, and the first is the commonest."""

    name: str
    kind: Kind
    categories: tuple[str, ...] | None = None
    mean: float = 0.0
    deviation: float = 1.0
    constant: bool = False  # a real one that training saw only at its mean, and that the network ignores

    @property
    def input_name(self) -> str:
        return f"{self.kind}_{'real' if self.categories is None else 'category'}"

    def standardise(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            return _as_float32((values - self.mean) / self.deviation)

    def look_up(self, labels: Array) -> Array:
        """The index of each label, or -1 for one that training never saw."""
        index = {category: position for position, category in enumerate(self.categories or ())}
        return np.array([index.get(category_text(label), -1) for label in labels], np.int32)

    def indices(self, labels: Array, codes: Array, warn: bool = True) -> Array:
        """The index of each `labels[codes]`. A category that training never saw counts as the commonest."""
        found = self.look_up(labels)[codes]
        if warn and self.categories and (found < 0).any():
            unseen = [str(label) for label in labels[np.unique(codes[found < 0])]]
            message = "Column %r has %d values in categories that training never saw: %s. They count as %r."
            log.warning(message, self.name, (found < 0).sum(), ", ".join(map(repr, unseen[:5])), self.categories[0])
        return np.maximum(found, 0)


def _as_float32(values: Array) -> Array:
    limit = np.finfo(np.float32).max
    return np.clip(values, -limit, limit).astype(np.float32)


def _as_times(times: ArrayLike) -> Array:
    with suppress(ValueError, TypeError):
        moments = np.asarray(times, "datetime64[s]")
        if np.asarray(times).dtype.kind not in "biuf" and not np.isnat(moments).any():
            return moments
    raise MinqatError("`times` must all be datetimes, or ISO dates such as '2024-01-31T18:00'.")


def _mean_in_order(values: Array) -> Array:
    return np.cumsum(values, axis=1)[:, -1:] / values.shape[1]  # np.sum adds in pairs


def moments(windows: Array) -> tuple[Array, Array]:
    """The mean and the standard deviation of each row, as columns."""
    level = _mean_in_order(windows)
    centred = windows - level
    return level, np.sqrt(_mean_in_order(centred * centred))


def is_flat(level: Array, deviation: Array) -> Array:
    return deviation <= FLAT * np.abs(level)


def rescale(target: Array, level: Array, spread: Array) -> Array:
    return _as_float32((target - level) / np.where(spread > 0, spread, 1))


@dataclasses.dataclass(frozen=True)
class FlatSpread:
    """The spread of a window that has none of its own, so that its forecast can still rise or fall."""

    absolute: float
    relative: float = 0.0  # a share of the level, which wins unless it or the level is 0

    def __post_init__(self) -> None:
        if not (0 <= self.absolute < np.inf and 0 <= self.relative < np.inf):
            raise MinqatError(f"A flat window's spread cannot be {self.absolute} or {self.relative} of its level.")

    def at(self, level: Array) -> Array:
        share = self.relative * np.abs(level)
        return np.where(share > 0, share, self.absolute)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """What a forecasting network reads and predicts. The target is the first variable."""

    variables: tuple[Variable, ...]
    lookback: int
    horizon: int
    quantiles: tuple[float, ...]
    flat: FlatSpread | None = None  # a model of format version 1 has none
    non_negative: bool = False  # whether a forecast below 0 becomes 0

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Encoding:
        variables = []
        for entry in fields["variables"]:
            categories = None if entry["categories"] is None else tuple(map(str, entry["categories"]))
            numbers = float(entry["mean"]), float(entry["deviation"])
            distinct = categories is None or 0 < len(categories) == len(set(categories))
            if entry["kind"] not in KINDS or not distinct or not np.isfinite(numbers).all() or numbers[1] <= 0:
                raise MinqatError(f"The scaling of column {entry['name']!r} is not valid.")
            constant = bool(entry.get("constant"))
            variables.append(Variable(str(entry["name"]), entry["kind"], categories, *numbers, constant))
        if variables[0].input_name != "observed_real":
            raise MinqatError("The first variable must be the target.")
        if len({variable.name for variable in variables}) < len(variables):
            raise MinqatError("Two columns have the same name.")
        quantiles, steps = tuple(map(float, fields["quantiles"])), (fields["lookback"], fields["horizon"])
        if not all(low < high for low, high in itertools.pairwise((0, *quantiles, 1))):
            raise MinqatError(f"The quantiles {quantiles} do not rise from 0 to 1.")
        if not all(type(count) is int and count > 0 for count in steps):
            raise MinqatError(f"The lookback and the horizon cannot be {steps}.")
        flat = None if fields.get("flat") is None else FlatSpread(**{k: float(v) for k, v in fields["flat"].items()})
        return cls(tuple(variables), *steps, quantiles, flat, bool(fields.get("non_negative")))

    @property
    def inputs(self) -> dict[str, list[Variable]]:
        """The columns of each of the network's inputs, in its order."""
        names = [f"{kind}_{sort}" for kind in KINDS for sort in ("real", "category")]
        members = {name: [variable for variable in self.variables if variable.input_name == name] for name in names}
        return {name: variables for name, variables in members.items() if variables}

    def steps(self, variable: Variable) -> tuple[int, ...]:
        """The shape of one window of a variable."""
        return {"static": (), "known": (self.lookback + self.horizon,), "observed": (self.lookback,)}[variable.kind]

    def scale_windows(self, target: Array) -> tuple[Array, Array, Array]:
        """Each window of (batch, lookback) by its own level and spread: (scaled, level, spread).

        This is what lets one set of calibrated ranges serve series of any size, and levels that drift.
        """
        level, spread = moments(target)
        if self.flat is None:
            spread = np.maximum(spread, _FLOOR_IN_VERSION_1 * np.abs(level))
        else:
            spread = np.where(is_flat(level, spread), self.flat.at(level), spread)
        return rescale(target, level, spread), level, spread

    def has_scale(self, level: Array, spread: Array) -> Array:
        """Whether a window's forecast can differ from its level, so that there is something to learn from it."""
        return spread > (_FLOOR_IN_VERSION_1 * np.abs(level) if self.flat is None else 0)

    def restore(self, output: Array, level: Array, spread: Array) -> Array:
        """The network's (batch, horizon, quantiles) in the target's units, sorted so that quantiles never cross."""
        forecast = np.sort(output, axis=-1).astype(np.float64) * spread[..., None] + level[..., None]
        return np.where(forecast < 0, 0.0, forecast) if self.non_negative else forecast

    def encode(
        self, values: Mapping[str, ArrayLike], times: ArrayLike | None, warn: bool = True
    ) -> tuple[list[Array], Array, Array]:
        """The network's inputs, and each window's level and spread, from windows of raw values."""
        target = self.variables[0]
        if not hasattr(values, "keys"):
            raise MinqatError(f"The columns must be a mapping from names to values, not a {type(values).__name__}.")
        batch = as_array(values.get(target.name, ()), f"Column {target.name!r}").shape[:-1]
        columns = {}
        for variable in self.variables:
            name, shape = variable.name, (*batch, *self.steps(variable))
            if name in CALENDAR_COUNTS and times is not None:
                raw = calendar_values(name, _as_times(times))
            elif name in values:
                raw = as_array(values[name], f"Column {name!r}")
            else:
                needed = "`times`, for the lookback and the horizon" if name in CALENDAR_COUNTS else f"column {name!r}"
                raise MinqatError(f"The forecast needs {needed}, with shape {shape}.")
            if raw.shape != shape or len(batch) > 1:
                what = "`times`" if name in CALENDAR_COUNTS else f"Column {name!r}"
                raise MinqatError(f"{what} must have shape {self.steps(variable)} a window, not {raw.shape}.")
            raw = raw.reshape(-1, *self.steps(variable))
            if variable.categories is not None:
                if (raw != raw).any() or np.equal(raw.astype(object), np.array(None)).any():
                    raise MinqatError(f"Column {name!r} must hold categories, but has NaN or None.")
                labels, codes = np.unique(raw.astype(str), return_inverse=True)
                columns[name] = variable.indices(labels, codes.reshape(raw.shape), warn)
            elif raw.dtype.kind not in "biuf" or not np.isfinite(raw).all():
                raise MinqatError(f"Column {name!r} must hold finite numbers, but has text, NaN or infinity.")
            elif variable is target:
                with np.errstate(over="ignore", invalid="ignore"):
                    columns[name], level, spread = self.scale_windows(raw.astype(np.float64))
                if not (np.isfinite(level) & np.isfinite(spread)).all():
                    raise MinqatError(f"Column {name!r} has values too large to square, such as {np.abs(raw).max()}.")
            else:
                columns[name] = variable.standardise(raw.astype(np.float64))
        return [np.stack([columns[v.name] for v in members], -1) for members in self.inputs.values()], level, spread
