"""Dialects: an op's arithmetic as a value, and the ones that real libraries speak."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError, suggest
from minqat.ops.blocks import BLOCK_FORMATS
from minqat.oracle.choices import CHOICES
from minqat.oracle.exact import Worked, work
from minqat.oracle.layout import LAYOUTS, Columns, as_stored, checked_inputs, layout_of, numbers
from minqat.oracle.rules import predict


@dataclass(frozen=True)
class Dialect:
    """An option for each choice of an op. Call it on arrays, in the order of the op's input columns."""

    op: str
    name: str
    options: tuple[tuple[str, str], ...]
    confirmed_on: str = ""

    @property
    def choices(self) -> dict[str, str]:
        return dict(self.options)

    @property
    def faults(self) -> list[str]:
        """A description of each option that is a known fault. A named dialect has none."""
        return [self.describe(name) for name, option in self.options if CHOICES[self.op][name].is_fault(option)]

    def describe(self, choice: str) -> str:
        return CHOICES[self.op][choice].describe(self.choices[choice])

    def replace(self, **choices: str) -> Dialect:
        """The same but for some choices, such as `ties="away"`."""
        known = CHOICES[self.op]
        for name, option in choices.items():
            if name not in known:
                raise MinqatError(f"{self.op} has no choice {name!r}. {suggest(name, known)}")
            if option not in known[name].options:
                raise MinqatError(f"{name} has no option {option!r}. {suggest(str(option), known[name].options)}")
        return self.changed(choices)

    def changed(self, choices: Mapping[str, str]) -> Dialect:
        """`replace` with no check, for options that were fitted to someone's outputs."""
        own = self.choices
        changes = {name: option for name, option in choices.items() if option != own[name]}
        if not changes:
            return self
        listed = ", ".join(f"{name}={option!r}" for name, option in changes.items())
        return Dialect(self.op, f"{self.name} with {listed}", tuple((own | changes).items()))

    def __call__(self, *arrays: ArrayLike, **named: ArrayLike) -> Any:
        """The op's output, or a tuple if it has two. Inputs are broadcast, and rounded to float32."""
        rows, shape = self._rows(arrays, named)
        outputs = as_stored(self.op, predict(self.op, rows, self.choices))
        shaped = [column.reshape((*shape, *column.shape[1:])) for column in outputs.values()]
        return shaped[0] if len(shaped) == 1 else tuple(shaped)

    def exact(self, *values: ArrayLike, **named: ArrayLike) -> Worked:
        """One row, worked in rational arithmetic."""
        rows, shape = self._rows(values, named)
        if math.prod(shape) != 1:
            raise MinqatError(f"The exact reference works one row at a time, and these inputs make {math.prod(shape)}.")
        if self.faults:
            raise MinqatError(f"The exact reference has no faults, and this dialect has: {self.faults[0]}.")
        return work(self.op, {name: column[0].tolist() for name, column in rows.items()}, self.choices)

    def _rows(self, arrays: tuple[ArrayLike, ...], named: Mapping[str, ArrayLike]) -> tuple[Columns, tuple[int, ...]]:
        layout = LAYOUTS[self.op]
        given = dict(zip(layout.inputs, arrays)) | dict(named)
        if set(given) != set(layout.inputs) or len(arrays) + len(named) != len(given):
            raise MinqatError(f"{self.op} takes {', '.join(layout.inputs)}.")
        columns = [numbers(name, given[name]) for name in layout.inputs]
        try:
            columns = list(np.broadcast_arrays(*columns))
        except ValueError:
            raise MinqatError(f"Shapes {', '.join(str(c.shape) for c in columns)} do not broadcast.") from None
        shape = columns[0].shape[: -1 if layout.wide else None]
        flat = [column.reshape(math.prod(shape), *column.shape[len(shape) :]) for column in columns]
        return checked_inputs(self.op, dict(zip(layout.inputs, flat))), shape

    def __repr__(self) -> str:
        return f"<Dialect {self.op}: {self.name}>"


def _named(op: str, name: str, confirmed_on: str, **choices: str) -> Dialect:
    options = {choice: choices.get(choice, known.options[0]) for choice, known in CHOICES[op].items()}
    return Dialect(op, name, tuple(options.items()), confirmed_on)


_ORT, _TORCH, _LITERT, _TF = "onnxruntime 1.32.0", "torch 2.13.0", "LiteRT 2.4.1", "tensorflow 2.22.0"
_FAKE = f"{_TORCH}, fake_quantize_per_tensor_affine"
_LITERT_CONV = {"method": "q31-twice", "multiplier": "float64"}
# An op's first dialect is its default.
_NAMED = [
    _named("quantize", "onnx", f"{_ORT}, QuantizeLinear"),
    _named("quantize", "torch-fake-quantize", _FAKE, scaling="multiply"),
    _named("quantize", "torch-per-tensor", f"{_TORCH} on x86, quantize_per_tensor", scaling="fma", zero_point="before"),
    _named("quantize", "torch-per-channel", f"{_TORCH}, quantize_per_channel", scaling="multiply", zero_point="before"),
    _named("quantize", "litert-reference", f"{_LITERT}, reference QUANTIZE", ties="away"),
    _named("ste", "torch-fake-quantize", _FAKE, scaling="multiply"),
    _named("ste", "tensorflow", f"{_TF}, fake_quant_with_min_max_vars", mask="value"),
    _named("ste", "minqat", "minqat 0.1.0, fake_quantize"),
    _named("qparams", "onnx", f"{_ORT}, DynamicQuantizeLinear"),
    _named(
        "qparams", "torch-observer", f"{_TORCH}, MinMaxObserver", middle="torch", floor="1.1920929e-07", empty="floor"
    ),
    _named("qparams", "minqat", "minqat 0.1.0, quantize", symmetric="inner", floor="1.1754944e-38"),
    _named("requantize", "onnx", f"{_ORT}, QLinearMatMul"),
    _named("requantize", "litert-reference-conv", f"{_LITERT}, reference CONV_2D", **_LITERT_CONV, ties="away"),
    _named("requantize", "litert-x86", f"{_LITERT} on x86, FULLY_CONNECTED", **_LITERT_CONV, ties="up"),
    _named(
        "requantize",
        "litert-reference-fc",
        f"{_LITERT}, reference FULLY_CONNECTED",
        method="float64",
        multiplier="float64",
        ties="away",
    ),
    _named(
        "requantize",
        "litert-single-rounding",
        "tflite-micro 90b983c with TFLITE_SINGLE_ROUNDING, MultiplyByQuantizedMultiplier",
        method="q31-once",
        multiplier="float64",
        ties="up",
    ),
    _named("nudged", "tensorflow", f"{_TF}, fake_quant_with_min_max_vars", ties="add-half", zero_point_ties="away"),
    *(_named("block", f"ggml-{format}", f"gguf 0.19.0, {format.upper()}", format=format) for format in BLOCK_FORMATS),
    _named("dot", "exact", f"{_ORT}, MatMulInteger with b as uint8 and a zero point of 128"),
]


def dialects(op: str | None = None) -> list[Dialect]:
    """The named dialects of an op, the default first, or those of all ops."""
    if op is not None:
        layout_of(op)
    return [each for each in _NAMED if op in (None, each.op)]


def dialect(op: str, name: str | Dialect | None = None) -> Dialect:
    """A dialect of an op by name, or the op's default."""
    known = {each.name: each for each in dialects(op)}
    if isinstance(name, Dialect):
        if name.op != op:
            raise MinqatError(f"{name.name} is a dialect of {name.op}, not of {op}.")
        return name
    if name is not None and name not in known:
        raise MinqatError(f"{op} has no dialect {name!r}. Choose from {', '.join(known)}.")
    return known[name or next(iter(known))]
