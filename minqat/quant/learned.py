"""Grids that the optimizer moves: LSQ learns the scale, and LSQ+ the zero point as well.

What is learned is a shift from a calibrated grid, so that one learning rate suits scales of every size.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.device import CPU, Device
from minqat.core.errors import MinqatError
from minqat.core.graph import report
from minqat.core.op import Array
from minqat.core.tensor import State, Tensor, call_all
from minqat.formats.qparams import Codes, grid_rows
from minqat.ops.ranges import learned_grids
from minqat.ops.rounding import fake_quant
from minqat.quant.fake_quantize import FakeQuantize, WeightQuantizer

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
        self.shifts = _new_shifts(self.grid.shape[1], self._device)

    @property
    def observing(self) -> bool:
        return False

    @observing.setter
    def observing(self, on: bool) -> None:
        pass  # the optimizer moves this grid, never the observer

    def live_grid(self) -> Tensor:
        return call_all("learned_grids", self.shifts, self.grid, None, None, **_settings(self.codes))[0]

    def _values(self) -> Array:
        return learned_grids(self.shifts.numpy(), self.grid.data, None, None, **_settings(self.codes))[0]

    def _set_grid(self, scale: Array, zero_point: Array) -> None:
        super()._set_grid(scale, zero_point)
        self.shifts.assign(0)


class LearnedWeightQuantizer(WeightQuantizer):
    """Starts, at calibration, from the clipping of least squared error, and then leaves the grid to the optimizer."""

    def __init__(self, codes: Codes, channel_axes: int, channels: int, device: Device) -> None:
        super().__init__(codes, channel_axes)
        self.start = State(grid_rows(np.ones(channels), codes.middle, codes.qmin, codes.qmax))
        self.shifts = _new_shifts(channels, device)
        self.listening = self.is_calibrated = False

    @property
    def quantizing(self) -> bool:
        return bool(self.start.data[4, 0])

    @quantizing.setter
    def quantizing(self, on: bool) -> None:
        self.start.data[4] = on

    def grids(self, weight: Tensor, bias: Tensor | None, input_grid: Tensor | None) -> tuple[Tensor, ...]:
        report(self, weight)
        grid, _, *bias_grid = call_all(
            "learned_grids", self.shifts, self.start, bias, input_grid, **_settings(self.codes)
        )
        return grid, *bias_grid

    def calibrating(self, on: bool) -> None:
        self.listening = on

    def update(self, *summaries: Array) -> None:
        if summaries:
            self.start.data[:2] = least_error_grid(summaries[0].reshape(self.start.shape[1], -1), self.codes)
            self.shifts.assign(0)
            self.listening, self.is_calibrated = False, True  # every batch of a calibration sees the same weight

    def _extra_state(self) -> dict[str, Array]:
        return super()._extra_state() | {"start": self.start.data[:2], "calibrated": np.array(self.is_calibrated)}

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        super()._load_extra_state(state)
        self.is_calibrated = bool(state["calibrated"])
        scale, zero_point = state["start"]
        self.start.data[:2] = grid_rows(scale, zero_point, self.codes.qmin, self.codes.qmax)[:2]


def least_error_grid(rows: Array, codes: Codes) -> Array:
    """The scale and zero point of each row: the best of a sweep that shrinks its range."""
    if not np.isfinite(rows).all():
        raise MinqatError("A weight holds NaN or infinity, so it has no range.")
    low, high = rows.min(1), rows.max(1)
    fits = [codes.fit(low * share, high * share) for share in np.geomspace(1, 0.1, 48)]
    grids = np.array([grid_rows(*fit, codes.qmin, codes.qmax) for fit in fits])
    errors = [np.square(rows.T - fake_quant(rows.T, grid)[0]).sum(0) for grid in grids]
    return grids[np.argmin(errors, 0), :2, np.arange(len(rows))].T
