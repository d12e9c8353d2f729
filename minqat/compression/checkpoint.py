"""Quantizing a checkpoint a tensor at a time, so that memory follows the largest tensor and not the file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Shape
from minqat.formats.arrays import pieces
from minqat.formats.file import Entry, shelve
from minqat.formats.format import Format
from minqat.formats.tensor import QuantizedTensor, decoded
from minqat.quant.quantize import quantize
from minqat.quant.recipe import matches


@dataclass(frozen=True)
class Outcome:
    """What became of one tensor. `left` says why it was not converted. `relative_error` is the RMSE over its RMS."""

    name: str
    shape: Shape
    source_format: str
    format: str
    source_bytes: int
    bytes: int
    rmse: float = 0.0
    max_error: float = 0.0
    relative_error: float = 0.0
    left: str | None = None


@dataclass(frozen=True)
class Conversion:
    """Scales, where a format has a choice, are for each index of axis 0 unless these say otherwise."""

    codec: Format
    group_size: int | None = None
    per_tensor: bool = False
    keep: Sequence[str] = ()
    reasons: Mapping[str, str] = field(default_factory=dict)  # to leave other tensors, by their names

    def __call__(self, name: str, entry: Entry, scratch: BinaryIO) -> tuple[Entry, Outcome]:
        """The tensor to write, with any new bytes in `scratch`."""
        if not (left := self._reason_to_leave(name, entry)):
            values = (
                QuantizedTensor(*entry.read(name)).dequantize() if entry.description else entry.parts["data"].read()
            )
            by_row = self.codec.has_scales and not self.per_tensor and self.group_size is None and values.ndim > 1
            try:
                tensor = quantize(
                    values, format=self.codec.name, axis=0 if by_row else None, group_size=self.group_size
                )
            except MinqatError as error:
                left = str(error)
            else:
                sizes = entry.format, tensor.format, entry.nbytes, tensor.nbytes
                return shelve(tensor, scratch), Outcome(name, entry.shape, *sizes, *_errors(values, tensor))
        return entry, Outcome(name, entry.shape, entry.format, entry.format, entry.nbytes, entry.nbytes, left=left)

    def _reason_to_leave(self, name: str, entry: Entry) -> str | None:
        if any(is_named(name, pattern) for pattern in self.keep):
            return "It was to be kept."
        if name in self.reasons:
            return self.reasons[name]
        if entry.format == self.codec.name and not self.codec.has_scales:
            return f"It is {entry.format} already."
        if entry.description:
            return None
        if not entry.cast and entry.format != "f64":
            whole = entry.format[0] in "iu" or entry.format == "bool"
            return "It holds integers." if whole else "It is not float64, float32, float16 or bfloat16."
        return None if len(entry.shape) > 1 else "It is a vector." if entry.shape else "It is a scalar."


def is_named(name: str, pattern: str) -> bool:
    return name == pattern or matches(name, pattern)  # a name may hold brackets, which a pattern reads otherwise


def _size(values: Array) -> tuple[float, float]:
    """The sum of squares and the largest magnitude."""
    peak = max(0.0, float(values.max()), -float(values.min()))
    values = values if 1e-12 < peak < 1e12 else values.astype(np.float64)  # where squares would leave float32
    return float(values @ values), peak


def _errors(values: Array, tensor: QuantizedTensor) -> tuple[float, float, float]:
    noise = signal = largest = 0.0
    for (_, exact), (_, rounded) in zip(pieces(values), decoded(tensor)):
        squares, peak = _size(exact - rounded)
        noise, signal, largest = noise + squares, signal + _size(exact)[0], max(largest, peak)
    return math.sqrt(noise / values.size), largest, math.sqrt(noise / signal) if signal else 0.0
