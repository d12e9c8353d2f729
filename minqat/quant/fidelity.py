"""How near a quantized model's outputs are to the float model's, gathered batch by batch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from minqat.core.nesting import flatten
from minqat.core.op import Array

FAR = 0.2  # an error of this much of the values' deviation is a cosine of about 0.98
_MOST_COLUMNS = 64  # a sample of so few values may be as many quantities, each in its own units
_FAR_FROM_VARIATION = 0.5  # of how the values vary between samples, which may be far less


def decibels(power: float, noise: float) -> float:
    return math.inf if not noise else 10 * math.log10(power / noise) if power else -math.inf


class Fidelity:
    """Of one output. Its figures are means over the samples."""

    def __init__(self) -> None:
        self.samples = 0
        self._first: Any = None  # sums are of distances from this sample, which keeps their digits
        self._sum: Any = 0.0  # for each value of a sample
        self._squares: Any = 0.0  # likewise
        self._noises: Any = 0.0
        self._cosines = self._agreeing = 0.0
        self._are_probabilities = True

    def add(self, expected: Array, actual: Array) -> None:
        wanted, given = (np.asarray(each, np.float64).reshape(len(each), -1) for each in (expected, actual))
        self._first = wanted[0] if self._first is None else self._first
        self.samples += len(wanted)
        self._sum += (wanted - self._first).sum(0)
        self._squares += np.square(wanted - self._first).sum(0)
        self._noises += np.square(given - wanted).sum(0)
        self._are_probabilities &= bool(0 <= wanted.min() <= wanted.max() <= 1)
        lengths = np.linalg.norm(wanted, axis=1) * np.linalg.norm(given, axis=1)
        cosines = np.divide((wanted * given).sum(1), lengths, (wanted == given).all(1) * 1.0, where=lengths > 0)
        self._cosines += float(cosines.sum())
        if expected.ndim > 1:
            self._agreeing += float((expected.argmax(-1) == actual.argmax(-1)).mean()) * len(wanted)

    @property
    def _noise(self) -> float:
        return float(self._noises.sum())

    @property
    def _variances(self) -> Array:
        return np.maximum(self._squares / self.samples - np.square(self._sum / self.samples), 0)

    @property
    def yardstick(self) -> Array | float:
        """What a value's squared error counts against, so that all of them sum to 1 when nothing is left.

        A few columns each have their own, or the largest would hide the rest. A rare class's probability does not count
        as much as a common one's, and nor does a column that varies only by float32's rounding.
        """
        varies = self._variances > np.square(1e-6 * self._first)
        if self._first.size > _MOST_COLUMNS or self._are_probabilities or self.samples < 8 or not varies.any():
            return self.variation or 1.0
        return np.where(varies, self._variances * varies.sum(), np.inf)

    @property
    def worst_column(self) -> tuple[int, float] | None:
        """If the columns are judged apart: the worst, and its error as a share of its own deviation."""
        if not isinstance(yardstick := self.yardstick, np.ndarray):
            return None
        errors = np.sqrt(self._noises / self.samples / yardstick * np.isfinite(yardstick).sum())
        return int(errors.argmax()), float(errors.max())

    @property
    def variation(self) -> float:
        """The squared distance of a sample from the mean sample: all that the model has to tell."""
        return float(self._variances.sum())

    @property
    def _spread(self) -> float:
        """The same, from the mean of all values. Where they are all alike, their size serves."""
        mean_sample = self._first + self._sum / self.samples
        return self.variation + float(mean_sample.var() * mean_sample.size) or float(np.square(mean_sample).sum())

    @property
    def error(self) -> float:
        """The root mean square error, as a share of the float values' deviation."""
        return math.sqrt(self._noise / self.samples / (self._spread or 1))

    @property
    def cosine(self) -> float:
        return self._cosines / self.samples

    @property
    def agreement(self) -> float:
        """How often the largest value along the last axis is the same one."""
        return self._agreeing / self.samples

    @property
    def variation_error(self) -> float:
        """The same error, as a share of how the values vary between samples."""
        return math.sqrt(self._noise / self.samples / self.variation) if self.variation else self.error

    def complaint(self) -> str | None:
        """In what way the output is far from float, if it is."""
        if not self.error <= FAR:
            return f"its error is {self.error:.0%} of the values' deviation"
        if (worst := self.worst_column) and worst[1] > _FAR_FROM_VARIATION:
            return f"the error of its value {worst[0]} is {worst[1]:.0%} of that value's own deviation"
        if self.samples >= 8 and self.variation_error > _FAR_FROM_VARIATION and not self._are_probabilities:
            return f"its error is {self.variation_error:.0%} of how the values vary between samples"
        return None


def fidelities(pairs: Iterable[tuple[Any, Any]]) -> list[Fidelity]:
    """For each output, from pairs of what the float model and the other gave for a batch."""
    found: dict[int, Fidelity] = defaultdict(Fidelity)
    for expected, actual in pairs:
        for index, arrays in enumerate(zip(flatten(expected)[0], flatten(actual)[0], strict=True)):
            found[index].add(*arrays)
    return list(found.values())
