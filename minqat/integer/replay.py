"""Run a network's layers as a plan, op by op on int16. Any device can, and every value can be had."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.device import Device
from minqat.core.op import Array
from minqat.core.tensor import Tensor
from minqat.integer.network import Network
from minqat.runtime.plan import Plan

_PIECE = 256  # samples at a time, which bounds the memory of a call
_EXACT_SIZES = 4  # the first sizes of batch each get a plan


class CodePlan(Plan):
    """From the inputs' codes to those of the values that are `wanted`."""

    _fixed = True

    def __init__(self, network: Network, wanted: Sequence[int], device: Device, threads: int | None) -> None:
        def run(*codes: Tensor) -> list[Tensor]:
            values = network.run(*codes)
            return [values[index] for index in wanted]

        super().__init__(run, device, threads=threads)
        self._network, self._wanted, self._exact_sizes = network, wanted, set[int]()

    def _dtype(self, array: Array, device: Device) -> np.dtype[Any]:
        return array.dtype

    def in_pieces(self, codes: Sequence[Array]) -> Sequence[Array]:
        """The same for a batch of any size, even none."""
        if len(codes[0]) in self._exact_sizes:
            return self(*codes)
        if not len(codes[0]):
            values = self._network.graph()[1]
            return [np.zeros((0, *values[index].shape[1:]), values[index].dtype) for index in self._wanted]
        pieces = [self(*[x[piece] for x in codes]) for piece in self._pieces(len(codes[0]))]
        return list(map(np.concatenate, zip(*pieces)))

    def _pieces(self, batch: int) -> list[slice]:
        """A server's batches come in every size. Past the first few, they run as powers of two, to need few plans."""
        full, rest = divmod(batch, _PIECE)
        if rest and len(self._exact_sizes) < _EXACT_SIZES:
            self._exact_sizes.add(rest)
        powers = [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]
        edges = itertools.accumulate([_PIECE] * full + ([rest] if rest in self._exact_sizes else powers), initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]
