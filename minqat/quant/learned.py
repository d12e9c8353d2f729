"""Grids that the optimizer moves: LSQ learns the scale, and LSQ+ the zero point as well.

What is learned is a shift from a calibrated grid, so that one learning rate suits scales of every size.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.device import CPU, Device
from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.core.reports import Summaries, report
from minqat.core.tensor import State, Tensor, call_all
from minqat.formats.codes import Codes
from minqat.formats.qparams import QParams
from minqat.ops.grid import GridRows
from minqat.ops.rounding import fake_quant
from minqat.ops.weight_grids import learned_grids
from minqat.quant.fake_quantize import FakeQuantize
from minqat.quant.weights import WeightQuantizer

# Adam moves any parameter by about the learning rate a step. That is a few percent of a typical weight, and
# PACE makes it as much of a scale. The gradient is damped to match, so that SGD and clipping are not upset.
PACE = 10.0


def _settings(codes: Codes) -> dict[str, Any]:
    return {"pace": PACE, "damping": PACE**-2, "symmetric": codes.symmetric}


def _new_shifts(channels: int, device: Device) -> Tensor:
    return Tensor(np.zeros((2, channels), np.float32), requires_grad=True, device=device)


class LearnedFakeQuantize(FakeQuantize):
    """A `FakeQuantize` whose scale, and zero point unless it is symmetric, are parameters.

    The grid that it is given, or that an observer calibrates, is only where learning starts.
    """

    def __init__(
        self, scale: ArrayLike, zero_point: ArrayLike | None = None, *, device: str | Device = CPU, **grid: Any
    ) -> None:
        super().__init__(scale, zero_point, **grid)
        self._device = Device.parse(device)
        self.shifts = _new_shifts(self.channels, self._device)

    @property
    def observing(self) -> bool:
        return False

    @observing.setter
    def observing(self, on: bool) -> None:
        pass  # the optimizer moves this grid, never the observer

    def live_grid(self) -> Tensor:
        return call_all("learned_grids", self.shifts, self.grid, None, None, **_settings(self.codes))[0]

    @property
    def qparams(self) -> QParams:
        return QParams.from_rows(
            learned_grids(self.shifts.numpy(), self.grid.data, None, None, **_settings(self.codes))[0]
        )

    def _set_qparams(self, qparams: QParams) -> None:
        super()._set_qparams(qparams)
        self.shifts.assign(0)


class LearnedWeightQuantizer(WeightQuantizer):
    """Starts, at calibration, from the clipping of least squared error, and then leaves the grid to the optimizer."""

    _live = (*WeightQuantizer._live, "is_calibrated", "recorded")

    def __init__(self, codes: Codes, channel_axes: int, channels: int, device: Device) -> None:
        super().__init__(codes, channel_axes, channels)
        self.start = State(codes.with_scale(np.ones(channels), codes.middle).rows())
        self.shifts = _new_shifts(channels, device)
        self.is_calibrated = False
        self.recorded: list[Summaries] | None = None  # during `calibrate`: the weight, which may have been computed

    @WeightQuantizer.quantizing.setter  # type: ignore[attr-defined]
    def quantizing(self, on: bool) -> None:
        self._enabled.assign(on)
        GridRows(*self.start.data).enabled[:] = on
        self.start.touch()

    def grids(self, weight: Tensor, bias: Tensor | None, input_grid: Tensor | None) -> tuple[Tensor, ...]:
        report(self, weight)
        grid, _, *bias_grid = call_all(
            "learned_grids", self.shifts, self.start, bias, input_grid, **_settings(self.codes)
        )
        return grid, *bias_grid

    @property
    def listening(self) -> bool:
        return self.recorded == []  # every batch of a calibration sees the same weight

    def update(self, calls: Sequence[Summaries]) -> None:
        if calls[0]:
            self.recorded = [calls[0]]

    def restart(self, weight: Array) -> None:
        if "weight_correction" not in self.adjustments:  # which was made for the grid that it has
            self.start_from(least_error_grid(weight.reshape(self.channels, -1), self.codes))

    def start_from(self, qparams: QParams) -> None:
        if self.frozen is not None:
            self.freeze(qparams)
        self._set_start(qparams)
        self.shifts.assign(0)
        self.is_calibrated = True

    def _set_start(self, qparams: QParams) -> None:
        rows = GridRows(*self.start.data)
        rows.scale[:], rows.zero_point[:] = qparams.scale, qparams.zero_point

    def _extra_state(self) -> dict[str, Array]:
        rows = GridRows(*self.start.data)
        own = {"start": np.stack([rows.scale, rows.zero_point]), "calibrated": np.array(self.is_calibrated)}
        return super()._extra_state() | own

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        super()._load_extra_state(state)
        self.is_calibrated = bool(state["calibrated"])
        self._set_start(self.codes.with_scale(*state["start"]))


def least_error_grid(rows: Array, codes: Codes, energy: Array | None = None) -> QParams:
    """A grid for each row: the best of a sweep that shrinks its range. Errors count by their input's `energy`."""
    if not np.isfinite(rows).all():
        raise MinqatError("A weight holds NaN or infinity, so it has no range.")
    low, high = rows.min(1), rows.max(1)
    grids = np.array([codes.fit(low * share, high * share).rows() for share in np.geomspace(1, 0.1, 48)])
    counts = np.float32(1) if energy is None else (energy / energy.max()).astype(np.float32).reshape(rows.shape).T
    errors = [(np.square(rows.T - fake_quant(rows.T, grid)[0]) * counts).sum(0) for grid in grids]
    return QParams.from_rows(grids[np.argmin(errors, 0), :, np.arange(len(rows))].T)
