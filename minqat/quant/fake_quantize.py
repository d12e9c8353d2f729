"""Fake quantizers as modules: one for activations, whose grid is observed, and those for weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError, require_type
from minqat.core.graph import report
from minqat.core.op import Array, Shape
from minqat.core.tensor import State, Tensor, call, call_all
from minqat.formats.format import Format
from minqat.formats.qparams import Codes, axis_range, grid_rows
from minqat.nn.layers import require_positive
from minqat.nn.module import Module
from minqat.quant.observers import Observer

_SAME_RECIPE = "Prepare it with the recipe that it was saved with."


class FakeQuantize(Module):
    """Rounds its input onto a grid and back. Build it from explicit parameters, or with `from_observer`.

    `quantizing` and `observing` are separate switches. A call rounds with the grid it began with; in training
    mode, every `update_every`-th call then lets the observer move the grid, until `freeze_after` calls are made.
    """

    _growing_state = ("observer.buckets",)

    def __init__(
        self,
        scale: ArrayLike,
        zero_point: ArrayLike | None = None,
        *,
        bits: int = 8,
        signed: bool = True,
        symmetric: bool = False,
        axis: int | None = None,
    ) -> None:
        if isinstance(scale, Observer):
            raise MinqatError("To build it from an observer, write FakeQuantize.from_observer(observer).")
        self.codes, self.axis = Codes(bits, signed, symmetric), axis
        self.observer: Observer | None = None
        self.update_every, self._calls = 1, 0
        self.freeze_after: int | None = None
        self._observing, self._calibrating = True, False
        zero_point = (self.codes.middle if symmetric else 0) if zero_point is None else zero_point
        self.grid, self._due = State(self._rows(scale, zero_point)), State(0)
        if axis is None and self.grid.shape[1] > 1:
            raise MinqatError(f"There are {self.grid.shape[1]} scales, so say which axis they follow.")

    @classmethod
    def int8(cls, scale: ArrayLike, zero_point: ArrayLike | None = None, *, axis: int | None = None) -> Self:
        """Symmetric, with codes -127 to 127. Given a zero point it is affine, with codes from -128."""
        return cls(scale, zero_point, symmetric=zero_point is None, axis=axis)

    @classmethod
    def uint8(cls, scale: ArrayLike, zero_point: ArrayLike = 0, *, axis: int | None = None) -> Self:
        """Affine, with codes 0 to 255."""
        return cls(scale, zero_point, signed=False, axis=axis)

    @classmethod
    def from_observer(
        cls,
        observer: Observer,
        *,
        bits: int = 8,
        signed: bool = True,
        symmetric: bool = False,
        update_every: int = 1,
        freeze_after: int | None = None,
    ) -> Self:
        """A quantizer on the range of a calibrated observer, which it keeps and goes on updating."""
        require_type(observer, Observer, "from_observer takes one of mq.observers")
        codes = Codes(bits, signed, symmetric)
        scale, zero_point = codes.fit(*observer.range_for(codes))
        quantizer = cls(scale, zero_point, bits=bits, signed=signed, symmetric=symmetric, axis=observer.axis)
        return quantizer.attach(observer, update_every, freeze_after)

    def attach(self, observer: Observer, update_every: int, freeze_after: int | None = None) -> Self:
        require_schedule(update_every, freeze_after)
        self.observer, self.update_every, self.freeze_after = observer, update_every, freeze_after
        self._set_switches()
        return self

    def set_grid(self, scale: ArrayLike, zero_point: ArrayLike | None = None) -> None:
        """Change the scale, and the zero point if one is given, in place: plans that hold this quantizer see it.

        An observer that is still observing will move the grid again.
        """
        rows = self._rows(scale, self.zero_point if zero_point is None else zero_point)
        if rows.shape[1] not in (1, channels := self.grid.shape[1]):
            raise MinqatError(f"This quantizer has {channels} scales, not {rows.shape[1]}.")
        self._set_grid(rows[0], rows[1])

    def _rows(self, scale: ArrayLike, zero_point: ArrayLike) -> Array:
        rows = grid_rows(scale, zero_point, self.codes.qmin, self.codes.qmax)
        if self.codes.symmetric and (rows[1] != self.codes.middle).any():
            raise MinqatError(f"The zero point of this symmetric grid must be {self.codes.middle}.")
        return rows

    @property
    def scale(self) -> Array:
        return self._row(0)

    @property
    def zero_point(self) -> Array:
        return self._row(1).astype(np.int32)

    def _row(self, index: int) -> Array:
        return self._values()[index, 0] if self.axis is None else self._values()[index].copy()

    def _values(self) -> Array:
        return self.grid.data

    def live_grid(self) -> Tensor:
        """The grid tensor that ops round with."""
        return self.grid

    @property
    def is_calibrated(self) -> bool:
        return self.observer is None or self.observer.is_calibrated

    @property
    def quantizing(self) -> bool:
        return bool(self.grid.data[4, 0])

    @quantizing.setter
    def quantizing(self, on: bool) -> None:
        self.grid.data[4] = on

    @property
    def observing(self) -> bool:
        frozen = self.freeze_after is not None and self._calls >= self.freeze_after
        return self._observing and self.observer is not None and not frozen

    @observing.setter
    def observing(self, on: bool) -> None:
        self._observing = on
        self._set_switches()

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self._device)
        y = self.round(x)
        self.watch(x)
        return y

    def round(self, x: Tensor, grid: Tensor | None = None) -> Tensor:
        return call("fake_quantize", x, self.live_grid() if grid is None else grid, axes=axis_range(self.axis, x.shape))

    def watch(self, x: Tensor) -> None:
        if self.observer is not None:
            report(self, *self.observer.summarize(x, self._due))

    @property
    def listening(self) -> bool:
        return self._calibrating or (self.training and self.observing and self._calls % self.update_every == 0)

    def update(self, *summaries: Array) -> None:
        assert self.observer is not None
        if self._calibrating:  # every batch counts the same, whatever the observer does in training
            batch = self.observer.fresh()
            batch.update(*summaries)
            self.observer.merge(batch)
            return
        if summaries:
            self.observer.update(*summaries)
            self._follow_observer()
        self._calls += self.training and self.observing
        self._set_switches()

    def calibrating(self, on: bool) -> None:
        """Start afresh, observing every call; or end that, and take the grid from what was seen."""
        if self.observer is not None:
            if on:
                self.observer.reset()
            elif self.observer.is_calibrated:
                self._follow_observer()
            self._calibrating, self._calls = on, 0
            self._set_switches()

    def _follow_observer(self) -> None:
        assert self.observer is not None
        self._set_grid(*self.codes.fit(*self.observer.range_for(self.codes)))

    def _set_grid(self, scale: Array, zero_point: Array) -> None:
        self.grid.data[0], self.grid.data[1] = scale, zero_point

    def _set_switches(self) -> None:
        self._due.data[...] = self.listening

    def _extra_state(self) -> dict[str, Array]:
        observed = self.observer.state_dict(self.grid.shape[1]) if self.observer else {}
        own = {"scale": self.grid.data[0], "zero_point": self.grid.data[1].astype(np.int32)}
        own["limits"] = np.array([self.codes.qmin, self.codes.qmax])
        own["switches"], own["calls"] = np.array([self.quantizing, self._observing]), np.array(self._calls)
        return own | {f"observer.{name}": value for name, value in observed.items()}

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        _require_limits(state["limits"], self.codes)
        self.grid.assign(self._rows(state["scale"], state["zero_point"]))
        if self.observer is not None:
            self.observer.load_state_dict({name.removeprefix("observer."): value for name, value in state.items()})
        self._calls = int(state["calls"])
        self.quantizing, self.observing = map(bool, state["switches"])


def require_schedule(update_every: int, freeze_after: int | None) -> None:
    require_positive(update_every=update_every)
    if freeze_after is not None and not (isinstance(freeze_after, int | np.integer) and freeze_after >= 0):
        raise MinqatError(f"freeze_after must be a whole number of steps, or None for never, not {freeze_after!r}.")


def _require_limits(saved: Array, codes: Codes) -> None:
    if saved.tolist() != [codes.qmin, codes.qmax]:
        raise MinqatError(
            f"The state has a grid with codes {saved[0]} to {saved[1]}, where this model's are {codes.qmin} to "
            f"{codes.qmax}. {_SAME_RECIPE}"
        )


class _Switched(Module):
    def __init__(self) -> None:
        self._on = State(1)

    @property
    def quantizing(self) -> bool:
        return bool(self._on.data)

    @quantizing.setter
    def quantizing(self, on: bool) -> None:
        self._on.assign(on)

    def _extra_state(self) -> dict[str, Array]:
        return {"switches": np.array([self.quantizing])}

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        self.quantizing = bool(state["switches"][0])


class WeightQuantizer(_Switched):
    """Rounds a weight on a grid fitted to it afresh at every step, and its bias on the accumulator's grid.

    The weight's first `channel_axes` axes each have grids of their own.
    """

    def __init__(self, codes: Codes, channel_axes: int) -> None:
        super().__init__()
        self.codes, self.channel_axes = codes, channel_axes

    def forward(
        self, weight: Tensor, bias: Tensor | None = None, input_grid: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        grid, *bias_grid = self.grids(weight, bias, input_grid)
        if bias is not None and bias_grid:
            bias = call("fake_quantize", bias, *bias_grid, axes=(0, bias.ndim))
        return call("fake_quantize", weight, grid, axes=(0, self.channel_axes)), bias

    def grids(self, weight: Tensor, bias: Tensor | None, input_grid: Tensor | None) -> tuple[Tensor, ...]:
        """The weight's grid, and the bias's if it has one."""
        codes, channels = self.codes, math.prod(weight.shape[: self.channel_axes])
        settings = {"channels": channels, "qmin": codes.qmin, "qmax": codes.qmax, "symmetric": codes.symmetric}
        return call_all("weight_grids", weight, bias, input_grid, self._on, **settings)

    def _extra_state(self) -> dict[str, Array]:
        return super()._extra_state() | {"limits": np.array([self.codes.qmin, self.codes.qmax])}

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        _require_limits(state["limits"], self.codes)
        super()._load_extra_state(state)


class FormatQuantizer(_Switched):
    """Rounds a weight to narrow floats, ggml's blocks or groups of integers, as `quantize` would store it.

    An integer accumulator cannot sum such a weight, so its bias has no grid and stays as it is.
    """

    def __init__(self, codec: Format, shape: Shape, channel_axes: int, group_size: int | None) -> None:
        super().__init__()
        self._codec, group_size = codec, codec.granularity(shape, None, group_size).group_size
        self._run = group_size or math.prod(shape[channel_axes:])
        self.format = f"{codec.name} with a scale for each {self._run}" if codec.has_scales else codec.name

    def forward(
        self, weight: Tensor, bias: Tensor | None = None, input_grid: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        return self._codec.fake(weight, self._run, self._on), bias

    def _extra_state(self) -> dict[str, Array]:
        return super()._extra_state() | {"format": np.frombuffer(self.format.encode().ljust(48), np.uint8)}

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        if (saved := state["format"].tobytes().decode(errors="replace").strip()) != self.format:
            raise MinqatError(f"The state has a weight of {saved}, where this model's is {self.format}. {_SAME_RECIPE}")
        super()._load_extra_state(state)


Quantizer = FakeQuantize | WeightQuantizer | FormatQuantizer
