"""Ranges and grids in the safetensors layout that Rust and candle code uses for observers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.formats.codes import Codes
from minqat.formats.qparams import QParams
from minqat.io.files import PathLike
from minqat.io.safetensors import load_tensors, save_tensors


class Ranges(NamedTuple):
    """Four vectors of equal length. A file holds them in float64, as `observer.min` and so on."""

    min: Array
    max: Array
    scale: Array
    zero_point: Array

    def qparams(self, codes: Codes) -> QParams:
        """A file of ranges does not say which codes its scales are for."""
        return codes.with_scale(self.scale, self.zero_point)

    def save(self, path: PathLike) -> None:
        save_tensors(path, self.tensors())

    @staticmethod
    def load(path: PathLike) -> Ranges:
        return Ranges.from_tensors(load_tensors(path)[0], str(path))

    def tensors(self) -> dict[str, Array]:
        checked = Ranges.from_tensors(dict(zip(_NAMES, map(np.atleast_1d, self))), "These ranges")
        return dict(zip(_NAMES, checked))

    @staticmethod
    def from_tensors(tensors: Mapping[str, Array], source: str) -> Ranges:
        if missing := [name for name in _NAMES if name not in tensors]:
            raise MinqatError(f"{source} has no tensor named {' or '.join(missing)}.")
        for name in _NAMES:
            if tensors[name].ndim != 1 or not np.can_cast(tensors[name].dtype, np.float64):
                found = f"{tensors[name].dtype} of shape {tensors[name].shape}"
                raise MinqatError(f"{source}: {name} must be a vector of numbers, not {found}.")
        if len({len(tensors[name]) for name in _NAMES}) > 1:
            lengths = ", ".join(f"{name} has {len(tensors[name])}" for name in _NAMES)
            raise MinqatError(f"{source}: the four vectors must be of equal length, but {lengths}.")
        ranges = Ranges(*[tensors[name].astype(np.float64) for name in _NAMES])
        if not ranges.min.size:
            raise MinqatError(f"{source}: the four vectors are empty.")
        for name, vector in zip(_NAMES, ranges):
            if not np.isfinite(vector).all():
                raise MinqatError(f"{source}: {name} holds NaN or infinity. Had its observer seen any values?")
        if (ranges.min > ranges.max).any():
            raise MinqatError(f"{source}: observer.min is above observer.max.")
        return ranges


_NAMES = [f"observer.{field}" for field in Ranges._fields]
