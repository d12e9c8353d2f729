"""A few of the samples that calibrated a model, with its float outputs, so that `convert` can check its result."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.errors import as_array
from minqat.core.nesting import flatten
from minqat.core.op import Array
from minqat.nn.module import Module
from minqat.quant.prepare import Prepared

_MOST_SAMPLES, _MOST_VALUES = 32, 2**18  # two samples are kept whatever their size


def fingerprint(model: Module) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(weight.numpy()).data) for weight in model._tensors().values()]


class Witness:
    def __init__(self, model: Prepared) -> None:
        self._weights, self._samples = fingerprint(model.model), 0
        self._batches: list[tuple[list[Array], list[Array]]] = []

    def see(self, inputs: Sequence[Any], outputs: Any) -> None:
        arrays, results = [as_array(x, "An input") for x in inputs], flatten(outputs)[0]
        values = sum(array.size for array in (*arrays, *results)) // len(arrays[0])
        room = min(_MOST_SAMPLES, max(2, _MOST_VALUES // max(values, 1))) - self._samples
        if room > 0 and all(y.shape[:1] == arrays[0].shape[:1] for y in results):
            self._batches.append(([x[:room].copy() for x in arrays], [y[:room].copy() for y in results]))
            self._samples += min(room, len(arrays[0]))

    def testimony(self, model: Prepared) -> tuple[list[Array], list[Array]] | None:
        """The inputs and the outputs. None once training has made this another model."""
        if not self._batches or self._weights != fingerprint(model.model):
            return None
        inputs, outputs = ([np.concatenate(parts) for parts in zip(*side)] for side in zip(*self._batches))
        return inputs, outputs


WITNESSES: weakref.WeakKeyDictionary[Prepared, Witness] = weakref.WeakKeyDictionary()  # no part of a model's state
