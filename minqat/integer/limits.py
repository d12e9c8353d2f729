"""Watch a forecaster's windows for what its grids and its scaling cannot express, and say so."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.errors import MinqatError, counted
from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.encoding import Encoding, Variable
from minqat.integer.network import Input

log = logging.getLogger("minqat")

RANGES_KEY = "input_ranges"  # in a model's `about`
_MUCH_SATURATED = 0.05  # of a column's values
_ROUNDING = 1e-9  # of a mean, as a share of it
_FLOAT32_ROUNDING = 1e-5  # of a scaled value, in deviations


class Limits:
    """Give it batches, and then call `warn` once. `ranges` are those of training, by input, if they were saved."""

    def __init__(self, encoding: Encoding, inputs: Sequence[Input], output: QParams, ranges: Any) -> None:
        self.encoding, self.inputs, self.has_lags = encoding, inputs, bool(ranges)
        try:
            self.ranges = {name: (float(low), float(high)) for name, (low, high) in ranges.items()}
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise MinqatError(f"The model's {RANGES_KEY} cannot be {ranges!r:.40}.") from None
        self.lowest, self.highest = output.dequantize(np.array([[output.qmin, output.qmax]]))[0]
        self.values, self.beyond, self.windows = Counter[str](), Counter[str](), Counter[str]()

    def _is_beyond(self, variable: Variable, grid: QParams, values: Array) -> Array:
        if variable.constant:
            return np.abs(values) > _ROUNDING * abs(variable.mean)
        # Lags carry the target to the forecast whole. Other columns reach it only through narrower grids.
        if variable is not self.encoding.variables[0] and variable.input_name in self.ranges:
            low, high = self.ranges[variable.input_name]
            return (values < low - grid.scale[0]) | (values > high + grid.scale[0])
        codes = grid.steps(values) + grid.zero_point
        # The end of a range can be one code beyond its grid, whose zero point was rounded.
        return (codes < grid.qmin - 1) | (codes > grid.qmax + 1)

    def _see_inputs(self, arrays: Sequence[Array]) -> None:
        for spec, variables, array in zip(self.inputs, self.encoding.inputs.values(), arrays):
            if spec.grid is not None:
                for variable, values in zip(variables, array.reshape(-1, len(variables)).T):
                    self.values[variable.name] += len(values)
                    self.beyond[variable.name] += int(np.count_nonzero(self._is_beyond(variable, spec.grid, values)))

    def see(self, arrays: Sequence[Array], level: Array, spread: Array, output: Array) -> None:
        self._see_inputs(arrays)
        target = arrays[list(self.encoding.inputs).index("observed_real")][..., 0]
        least = (target.min(1, keepdims=True) + _FLOAT32_ROUNDING) * spread + level
        found = {
            "ceiling": ((output <= self.lowest) | (output >= self.highest)).any((1, 2)),
            "stuck": ~self.encoding.has_scale(level, spread),
            "negative": (least < 0) & self.encoding.non_negative,
        }
        self.windows.update({limit: int(np.count_nonzero(each)) for limit, each in found.items()})

    def warn(self) -> None:
        target = self.encoding.variables[0]
        for variable in (each for each in self.encoding.variables if self.beyond[each.name]):
            share = self.beyond[variable.name] / self.values[variable.name]
            if variable.constant:
                log.warning("Column %r was constant in training, so the forecast ignores it.", variable.name)
            elif share > _MUCH_SATURATED or (variable is target and self.has_lags):
                message = "%d%% of column %r is beyond the range seen in training, and saturates."
                log.warning(message, max(1, round(100 * share)), variable.name)
        messages = {
            "ceiling": f"the forecast saturates. The model gives only {self.lowest:.1f} to {self.highest:+.1f} "
            "deviations from a lookback's mean",
            "stuck": "the lookback is constant, so the forecast is too. The model has not learned how one moves",
            "negative": "the lookback goes below 0, but the forecast cannot, since the training rows never did. To let "
            "it, train with --allow-negative",
        }
        for limit, message in messages.items():
            if count := self.windows[limit]:
                log.warning("In %s of %r, %s.", counted(count, "window", "windows"), target.name, message)
