"""A forecaster's scaling in the graph: `Encoding.encode` before the network, and `Encoding.restore` after it.

It is float64 in the same order of operations, so the network gets the very inputs that `forecast` gives it.
"""

from __future__ import annotations

import re

import numpy as np
from onnx import TensorProto

from minqat.core.op import Array
from minqat.export.onnx.builder import Builder, typed
from minqat.export.onnx.calendar import calendar_values
from minqat.integer.encoding import _FLOOR_IN_VERSION_1, CALENDAR_COUNTS, FLAT, Encoding, Variable

ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 4  # of LabelEncoder


def _is_calendar(variable: Variable) -> bool:
    return variable.name in CALENDAR_COUNTS and variable.input_name == "known_category"


def _labels(categories: tuple[str, ...]) -> Array:
    """As numbers or booleans where they all are, so that a caller cannot misspell them."""
    if set(categories) <= {"true", "false"}:
        return np.array(categories) == "true"
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", each) for each in categories):
        return np.array(list(map(int, categories)), np.int64)
    return np.array([each.encode(errors="replace") for each in categories], object)


class Scaling:
    """Make it before any other name is taken, so that the columns keep theirs."""

    def __init__(self, g: Builder, encoding: Encoding) -> None:
        self.g, self.encoding = g, encoding
        self._columns = {each: g.unique(each.name) for each in encoding.variables if not _is_calendar(each)}
        self.inputs = [
            typed(
                name, "batch", *encoding.steps(each), dtype=_labels(each.categories).dtype if each.categories else float
            )
            for each, name in self._columns.items()
        ]
        if any(map(_is_calendar, encoding.variables)):
            self._times = g.unique("times")
            self.inputs.append(typed(self._times, "batch", encoding.lookback + encoding.horizon, dtype=np.int64))
        self.outputs = [typed(g.unique("forecast"), "batch", encoding.horizon, len(encoding.quantiles), dtype=float)]
        g.scope = "scaling"
        self._level, self._spread = self._level_and_spread(self._columns[encoding.variables[0]])

    def _number(self, value: float) -> str:
        return self.g.constant(value, np.float64)

    def _mean_in_order(self, x: str) -> str:
        """ReduceSum adds in whatever order is fastest."""
        g, steps = self.g, self.encoding.lookback
        total = g("Gather", g("CumSum", x, g.constant(1, np.int64)), g.sizes(steps - 1), axis=1)
        return g("Div", total, self._number(steps))

    def _level_and_spread(self, target: str) -> tuple[str, str]:
        g, flat, level = self.g, self.encoding.flat, self._mean_in_order(target)
        centred, size = g("Sub", target, level), g("Abs", level)
        spread = g("Sqrt", self._mean_in_order(g("Mul", centred, centred)))
        if flat is None:
            return level, g("Max", spread, g("Mul", size, self._number(_FLOOR_IN_VERSION_1)))
        is_flat = g("LessOrEqual", spread, g("Mul", size, self._number(FLAT)))
        share = self._positive_or(g("Mul", size, self._number(flat.relative)), flat.absolute)
        return level, g("Where", is_flat, share, spread)

    def _positive_or(self, x: str, otherwise: float) -> str:
        return self.g("Where", self.g("Greater", x, self._number(0)), x, self._number(otherwise))

    def _real(self, variable: Variable) -> str:
        g, limit = self.g, float(np.finfo(np.float32).max)
        if variable is self.encoding.variables[0]:
            mean, deviation = self._level, self._positive_or(self._spread, 1)
        else:
            mean, deviation = self._number(variable.mean), self._number(variable.deviation)
        scaled = g("Div", g("Sub", self._columns[variable], mean), deviation)
        return g("Cast", g("Clip", scaled, self._number(-limit), self._number(limit)), to=TensorProto.FLOAT)

    def _category(self, variable: Variable, categories: tuple[str, ...]) -> str:
        """One that training never saw gets index 0, the commonest's."""
        g = self.g
        if _is_calendar(variable):
            indices = np.maximum(variable.look_up(np.arange(CALENDAR_COUNTS[variable.name])), 0)
            return g("Gather", g.constant(indices, np.int32), calendar_values(g, variable.name, self._times))
        x, labels = self._columns[variable], _labels(categories)
        if labels.dtype == bool:
            x, labels = g("Cast", x, to=TensorProto.INT64), labels.astype(np.int64)
        keys = {"keys_strings" if labels.dtype == object else "keys_int64s": labels.tolist()}
        found = g("LabelEncoder", x, domain=ML_DOMAIN, **keys, values_int64s=range(len(labels)), default_int64=0)
        return g("Cast", found, to=TensorProto.INT32)

    def encode(self) -> list[str]:
        """The network's inputs."""
        g, inputs = self.g, []
        for members in self.encoding.inputs.values():
            columns = [self._category(v, v.categories) if v.categories else self._real(v) for v in members]
            inputs.append(g("Concat", *[g("Unsqueeze", each, g.sizes(-1)) for each in columns], axis=-1))
        return inputs

    def _nan_unless_finite(self) -> str:
        """0 or NaN for each window. A graph cannot raise, and QuantizeLinear would turn NaN into a plausible code."""
        g = self.g
        reals = [g("Flatten", name) for variable, name in self._columns.items() if not variable.categories]
        values = g("Concat", self._spread, *reals, axis=1)
        return g("ReduceSum", g("Sub", values, values), g.sizes(1))

    def restore(self, output: str) -> str:
        g = self.g
        g.scope = "scaling"
        rising, _ = g.several("TopK", 2, output, g.sizes(len(self.encoding.quantiles)), largest=0)
        level, spread = (
            g("Unsqueeze", each, g.sizes(-1))
            for each in (g("Add", self._level, self._nan_unless_finite()), self._spread)
        )
        forecast = g("Add", g("Mul", g("Cast", rising, to=TensorProto.DOUBLE), spread), level)
        if not self.encoding.non_negative:
            return forecast
        return g("Where", g("Less", forecast, self._number(0)), self._number(0), forecast)
