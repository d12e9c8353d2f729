"""Observers watch values go by and say what range a grid should cover."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from minqat.core.errors import MinqatError, NotFiniteError, require_type
from minqat.core.op import Array
from minqat.core.tensor import Operand, Tensor, call, call_all
from minqat.formats.qparams import Codes, axis_range
from minqat.io.files import PathLike
from minqat.io.safetensors import load_tensors, require_format, save_tensors
from minqat.ops.rounding import channel_layout
from minqat.quant.observers import search
from minqat.quant.observers.ranges import Ranges
from minqat.quant.observers.statistics import Statistics

__all__ = [
    "MSE",
    "Entropy",
    "MeanStd",
    "MinMax",
    "MovingAverage",
    "Observer",
    "Percentile",
    "Ranges",
    "Statistics",
    "load",
]

_UNNAMED = "The observed tensor"
_FORMAT, _VERSION = "minqat observer", 1


def real_array(values: Operand) -> Array:
    """Floats as they are, and whole numbers as float32."""
    array = np.asarray(values)
    if not np.can_cast(array.dtype, np.float64):
        raise MinqatError(f"Only real numbers can be quantized, not {array.dtype}.")
    return array.astype(np.float32) if array.dtype.kind in "biu" else array


def _by_channel(values: Operand, axis: int | None) -> Array:
    """As (outer, channels, inner), in float32 or wider."""
    array = real_array(values)
    array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
    return array.reshape(channel_layout(array.shape, axis_range(axis, array.shape)))


def _require_values(size: int, name: str) -> None:
    if not size:
        raise MinqatError(f"{name} is empty, so it has no range.")


def _finite(ends: Array, name: str) -> Array:
    if not np.isfinite(ends).all():
        raise NotFiniteError(f"{name} holds {'NaN' if np.isnan(ends).any() else 'infinity'}, so it has no range.")
    if np.abs(ends).max() > np.finfo(np.float32).max:
        raise MinqatError(f"{name} has a range beyond float32, in which scales are kept.")
    return ends


class Observer:
    """One range for the whole tensor, or one for each index of `axis`. `name` appears in errors.

    Inside a quantizer, observing has two halves. `summarize` is made of ops, so a plan runs it on the device and
    pools it over micro-batches. `update` then takes the small result, on the host.
    """

    clips: ClassVar[bool] = False  # whether the range comes from the statistics, and not from the extremes
    _settings: ClassVar[tuple[str, ...]] = ()
    _codes = Codes()  # the grid that `range` and `ranges` assume

    def __init__(self, *, axis: int | None = None, name: str = _UNNAMED) -> None:
        self.axis, self.name = axis, name
        self.reset()

    def reset(self) -> None:
        self.batches = 0
        self._ends = np.zeros((2, 1))  # low and high, for each channel
        self._statistics: Statistics | None = None

    @property
    def is_calibrated(self) -> bool:
        return self.batches > 0

    def observe(self, values: Operand) -> None:
        """Take in one batch. If it is refused, nothing changes."""
        array = _by_channel(values, self.axis)
        _require_values(array.size, self.name)
        with np.errstate(all="ignore"):
            seen = Statistics.of(array, self.axis is not None)
        finite = np.isfinite(seen.mean).all()  # otherwise the values themselves tell NaN from infinity
        ends = [seen.min, seen.max] if finite else [array.min((0, 2)), array.max((0, 2))]
        self._take(_finite(np.array(ends, np.float64).reshape(2, -1), self.name), seen)

    def calibrate(self, batches: Operand | Iterable[Operand]) -> Self:
        """Start afresh on one tensor, or on batches that count equally. If one is refused, nothing changes."""
        numbers = isinstance(batches, list | tuple) and batches and np.isscalar(batches[0])
        one_tensor = numbers or isinstance(batches, np.ndarray | Tensor) or not isinstance(batches, Iterable)
        parts: Any = [batches] if one_tensor else batches
        seen = self.fresh()
        for part in parts:
            batch = self.fresh()
            batch.observe(part)
            seen.merge(batch)
        if not seen.batches:
            raise MinqatError("There were no batches to calibrate on.")
        vars(self).update(vars(seen))
        return self

    def summarize(self, x: Tensor, due: Tensor) -> tuple[Tensor, ...]:
        """Ops that reduce a batch to what `update` needs. They do not read it while `due` is 0."""
        _require_values(x.size, self.name)
        axes = axis_range(self.axis, x.shape)
        ends = call("all_reduce", call("extremes", x, due, axes=axes), how="maximum")
        tallies = call_all("histogram", x, due, axes=axes) if self.clips else ()
        return ends, *[call("all_reduce", tally, how="add") for tally in tallies]

    def update(self, *summaries: Array) -> None:
        ends, statistics = _finite(summaries[0] * np.array([[-1.0], [1.0]]), self.name), None
        if self.clips:
            _finite(summaries[2], f"{self.name}, once squared,")
            statistics = Statistics.of_summaries(ends, summaries[1], summaries[2], self.axis is not None)
        self._take(ends, statistics)

    def merge(self, other: Observer) -> None:
        """Take in all that another observer of the same kind has seen."""
        require_type(other, Observer, "observe takes values. merge takes another observer")
        if type(other) is not type(self) or other.axis != self.axis:
            raise MinqatError(f"Cannot merge {other!r} into {self!r}.")
        if other.batches:
            self._take(other._ends, other._statistics, other.batches, other.batches / (self.batches + other.batches))

    def _take(self, ends: Array, statistics: Statistics | None, batches: int = 1, share: float | None = None) -> None:
        if self.batches:
            if ends.shape != self._ends.shape:
                raise MinqatError(f"{self.name} had {self._ends.shape[1]} channels, but now has {ends.shape[1]}.")
            ends = self._joined(ends, share)
            statistics = self._statistics and statistics and self._statistics.merged(statistics)
        self._ends, self._statistics, self.batches = ends, statistics, self.batches + batches

    def _joined(self, ends: Array, share: float | None) -> Array:
        """The ends after one more batch or, with its `share` of the batches, after a merge."""
        return np.stack([np.minimum(self._ends[0], ends[0]), np.maximum(self._ends[1], ends[1])])

    def _require_calibrated(self) -> None:
        if not self.batches:
            raise MinqatError(f"{self!r} is not calibrated. Let it observe some values first.")

    @property
    def statistics(self) -> Statistics:
        """The count, mean, deviation, extremes and percentiles of all that was seen."""
        self._require_calibrated()
        if self._statistics is None:
            raise MinqatError(
                f"{self!r} knows only extremes: inside a quantizer, or from a file of ranges, it gets no more. "
                "Percentile, MeanStd, Entropy and MSE always have statistics."
            )
        return self._statistics

    def range(self) -> tuple[Array, Array]:
        """(low, high): scalars, or vectors when there is an axis."""
        return self.range_for(self._codes)

    def range_for(self, codes: Codes) -> tuple[Array, Array]:
        """The range for a grid with these codes, which matter only to `Entropy` and `MSE`."""
        self._require_calibrated()
        ends = np.array(self._choose(codes)).reshape(2, -1)
        low, high = ends if self.axis is not None else ends[:, 0]
        return low, high

    def _choose(self, codes: Codes) -> Array:
        return self._ends

    def ranges(self, bits: int | None = None, symmetric: bool | None = None, signed: bool = True) -> Ranges:
        """The range with its scale and zero point: for 8 affine bits, unless these or the observer say otherwise."""
        own = self._codes
        codes = Codes(own.bits if bits is None else bits, signed, own.symmetric if symmetric is None else symmetric)
        ends = self.range_for(codes)
        return Ranges(*[np.array(vector, np.float64, ndmin=1) for vector in (*ends, *codes.fit(*ends))])

    def fresh(self) -> Self:
        """An observer with the same settings that has seen nothing."""
        twin = copy.copy(self)
        twin.reset()
        return twin

    def state_dict(self, channels: int = 1) -> dict[str, Array]:
        """`channels` sizes the state of an observer that has not yet seen how many there are."""
        ends = self._ends.copy() if self.batches else np.zeros((2, channels))
        return {"batches": np.array(self.batches), "ends": ends, **Statistics.state_of(self._statistics, ends.shape[1])}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Load all of a state or, if it does not fit this observer, none of it."""
        if missing := sorted(self.state_dict().keys() - state.keys()):
            raise MinqatError(f"The observer's state has no tensor named {' or '.join(missing)}.")
        batches, ends = np.ravel(state["batches"]), np.array(state["ends"], np.float64)
        fits = ends.ndim == 2 and len(ends) == 2 and ends.size and (self.axis is not None or ends.size == 2)
        if (
            not (fits and batches.size == 1 and batches[0] >= 0)
            or (_finite(ends, "The saved state")[0] > ends[1]).any()
        ):
            raise MinqatError(f"The saved state does not fit {self!r}: it needs a low and a high for each channel.")
        statistics = Statistics.from_state(state, ends.shape[1], self.axis is not None)
        if self.clips and batches[0] and statistics is None:
            raise MinqatError(f"The saved state has no histogram, which {self!r} needs. It is another kind's.")
        self.batches, self._ends, self._statistics = int(batches[0]), ends, statistics

    def save(self, path: PathLike) -> None:
        """Write the whole state for `load`, beside the four vectors of `ranges()` for other programs."""
        settings = self._arguments() | {"name": self.name}
        header = {"format": _FORMAT, "version": _VERSION, "observer": type(self).__name__, "settings": settings}
        save_tensors(path, self.state_dict() | self.ranges().tensors(), header)

    def _arguments(self) -> dict[str, Any]:
        return {name: np.asarray(getattr(self, name)).tolist() for name in (*self._settings, "axis")}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in self._arguments().items())})"


class MinMax(Observer):
    """Everything seen so far: nothing is clipped, and one outlier coarsens the grid for good."""


class MovingAverage(Observer):
    """An exponential average of each batch's ends, which follows training. Merging weighs batches equally."""

    _settings = ("decay",)

    def __init__(self, decay: float = 0.99, *, axis: int | None = None, name: str = _UNNAMED) -> None:
        if not 0 <= decay <= 1:
            raise MinqatError(f"The decay must be from 0 to 1, not {decay}.")
        super().__init__(axis=axis, name=name)
        self.decay = decay

    def _joined(self, ends: Array, share: float | None) -> Array:
        if share is None:
            return self.decay * self._ends + (1 - self.decay) * ends
        return self._ends + (ends - self._ends) * share


class Percentile(Observer):
    """From the percentile 100 - `percent` to the percentile `percent`."""

    clips, _settings = True, ("percent",)

    def __init__(self, percent: float = 99.9, *, axis: int | None = None, name: str = _UNNAMED) -> None:
        if not 50 <= percent <= 100:
            raise MinqatError(f"The percentile must be from 50 to 100, as in 99.9, not {percent}.")
        super().__init__(axis=axis, name=name)
        self.percent = percent

    def _choose(self, codes: Codes) -> Array:
        return self.statistics.percentile([100 - self.percent, self.percent])


class MeanStd(Observer):
    """So many standard deviations on each side of the mean, but never past the extremes."""

    clips, _settings = True, ("deviations",)

    def __init__(self, deviations: float = 3.0, *, axis: int | None = None, name: str = _UNNAMED) -> None:
        if not 0 < deviations < math.inf:
            raise MinqatError(f"The number of deviations must be positive and finite, not {deviations}.")
        super().__init__(axis=axis, name=name)
        self.deviations = deviations

    def _choose(self, codes: Codes) -> Array:
        seen = self.statistics
        return np.clip(seen.mean + np.array([[-1], [1]]) * self.deviations * seen.std, *self._ends)


class _Searching(Observer):
    clips, _settings = True, ("bits", "symmetric")
    _harm: ClassVar[search.Harm]

    def __init__(
        self, bits: int = 8, symmetric: bool = False, *, axis: int | None = None, name: str = _UNNAMED
    ) -> None:
        self._codes = Codes(bits, symmetric=symmetric)
        super().__init__(axis=axis, name=name)

    @property
    def bits(self) -> int:
        return self._codes.bits

    @property
    def symmetric(self) -> bool:
        return self._codes.symmetric

    def _choose(self, codes: Codes) -> Array:
        return np.array([search.best_range(each, codes, type(self)._harm) for each in self.statistics.buckets()]).T


class Entropy(_Searching):
    """The range whose grid loses least of the histogram's shape, by KL divergence. A quantizer's own bits win."""

    _harm = search.divergence


class MSE(_Searching):
    """The range whose grid has the least squared error. A quantizer's own bits win."""

    _harm = search.squared_error


_KINDS = {kind.__name__: kind for kind in (MinMax, MovingAverage, Percentile, MeanStd, Entropy, MSE)}


def load(path: PathLike) -> Observer:
    """The observer that `save` wrote. A file with only the four vectors of `Ranges` gives a `MinMax`.

    If those have several entries, they are the channels of axis 0.
    """
    tensors, header = load_tensors(path)
    if header:
        require_format(path, header, _FORMAT, _VERSION)
        try:
            observer = _KINDS[header["observer"]](**header["settings"])
        except (KeyError, TypeError):
            raise MinqatError(f"{path} holds an observer that this version does not know: {header}.") from None
    else:
        ranges = Ranges.from_tensors(tensors, str(path))
        observer = MinMax(axis=None if len(ranges.min) == 1 else 0)
        tensors = observer.state_dict(len(ranges.min)) | {"batches": np.array(1), "ends": np.array(ranges[:2])}
    try:
        observer.load_state_dict(tensors)
    except MinqatError as error:
        raise MinqatError(f"{path}: {error}") from None
    return observer
