"""The formats: how each stores an array, reads it back, and rounds a tensor for training.

An array is stored as *parts*: always `data`, and `scale` and `zero_point` where the format keeps them apart.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Spec
from minqat.core.tensor import Tensor, call
from minqat.formats.granularity import Granularity, pieces, require_rows, run_op, spans
from minqat.formats.packing import pack, packed_size, unpack
from minqat.formats.qparams import Codes, for_channels, grid_rows
from minqat.io.safetensors import numpy_dtype
from minqat.ops.blocks import BLOCK, BLOCK_FORMATS, BlockLayout, block_header, stored_codes
from minqat.ops.floats import FLOAT_FORMATS
from minqat.ops.rounding import choose_grid

Parts: TypeAlias = dict[str, Array]
_BYTE, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)
_LARGEST = np.finfo(np.float32).max


def flaw(values: Array) -> str | None:
    """Why no format can hold these values, if none can."""
    if not values.size:
        return "The array is empty."
    for _, piece in pieces(values):
        if not np.isfinite(piece).all():
            if np.isnan(values).any():
                return "The array holds NaN."
            return f"The array holds {'an infinite value' if np.isinf(values).any() else 'a value beyond float32'}."
    return None


def _refuse(values: Array, otherwise: str = "") -> NoReturn:
    raise MinqatError(flaw(values) or otherwise)


@dataclass(frozen=True)
class Format:
    name: str
    bits: int

    @property
    def has_scales(self) -> bool:
        """Whether the caller says which values share a scale, and may give the scales."""
        return False

    @property
    def symmetric(self) -> bool:
        return True

    def granularity(self, shape: tuple[int, ...], axis: int | None, group_size: int | None) -> Granularity:
        if not self.has_scales and (axis, group_size) != (None, None):
            raise MinqatError(f"{self.name} takes no axis or group size. Those are for integers and float8.")
        return Granularity.checked(shape, axis, group_size)

    def specs(self, granularity: Granularity) -> dict[str, Spec]:
        """The shapes and dtypes of the parts."""
        raise NotImplementedError

    def encode(
        self, values: Array, granularity: Granularity, scale: ArrayLike | None, zero_point: ArrayLike | None
    ) -> Parts:
        raise NotImplementedError

    def decode(self, parts: Parts, granularity: Granularity) -> Iterator[tuple[slice, Array]]:
        """The float32 values in C order, a piece at a time."""
        raise NotImplementedError

    def fake(self, x: Tensor, run: int, on: Tensor) -> Tensor:
        """The bits of encoding and decoding, by ops that have a gradient. Each `run` values share a scale."""
        return self._fake_rows(x.reshape(-1, run), on).reshape(x.shape)

    def _fake_rows(self, rows: Tensor, on: Tensor) -> Tensor:
        raise NotImplementedError

    def codes(self, parts: Parts, granularity: Granularity) -> Array:
        return parts["data"]

    def scale(self, parts: Parts, granularity: Granularity) -> Array:
        return parts.get("scale", np.ones((), np.float32))

    def zero_point(self, parts: Parts, granularity: Granularity) -> Array:
        return np.zeros(granularity.scale_shape, np.int32)

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest code."""
        raise NotImplementedError

    def _grid(self, values: Array, granularity: Granularity, scale: ArrayLike | None, zero_point: ArrayLike) -> Array:
        """The rows of a grid tensor: from the given parameters, or else from the values' ranges."""
        if scale is None:
            if not values.size or not np.isfinite(ends := granularity.ranges(values)).all():
                _refuse(values)
            scale, zero_point = choose_grid(*ends, *self.limits, self.symmetric)
        elif np.isnan(values).any():
            _refuse(values)
        rows = grid_rows(scale, zero_point, *self.limits)
        if granularity.group_size is None:
            rows = for_channels(rows, granularity.shape, granularity.axis)
        for given in (scale, zero_point) if granularity.group_size else ():
            if np.size(given) != 1 and np.shape(given) not in (granularity.scale_shape, (granularity.scales,)):
                raise MinqatError(
                    f"The groups need parameters of shape {granularity.scale_shape}, not {np.shape(given)}."
                )
        return np.ascontiguousarray(np.broadcast_to(rows, (5, granularity.scales)))

    def _live_grid(self, rows: Tensor, on: Tensor) -> Tensor:
        (qmin, qmax), symmetric = self.limits, self.symmetric
        return call("weight_grids", rows, None, None, on, channels=len(rows), qmin=qmin, qmax=qmax, symmetric=symmetric)


def _scaled(steps: Array, scale: Array) -> Array:
    # The outermost code can lie half a step beyond the data, and so beyond float32.
    with np.errstate(over="ignore"):
        return np.clip(steps * scale, -_LARGEST, _LARGEST)


@dataclass(frozen=True)
class IntegerFormat(Format):
    """Codes and zero points of 8 and 16 bits keep their shapes, and others are packed."""

    grid: Codes

    @property
    def has_scales(self) -> bool:
        return True

    @property
    def symmetric(self) -> bool:
        return self.grid.symmetric

    @property
    def limits(self) -> tuple[int, int]:
        return self.grid.qmin, self.grid.qmax

    def _spec(self, shape: tuple[int, ...]) -> Spec:
        if self.bits % 8:
            return Spec((packed_size(Granularity(shape).size, self.bits),), _BYTE)
        return Spec(shape, self.grid.dtype)

    def packed(self, codes: Array) -> Array:
        return pack(codes, self.bits) if self.bits % 8 else np.array(codes, self.grid.dtype, order="C")

    def _unpacked(self, data: Array, shape: tuple[int, ...]) -> Array:
        return unpack(data, self.bits, shape, self.grid.signed) if self.bits % 8 else data

    def _stored_span(self, span: slice) -> slice:
        return slice(span.start * self.bits // 8, packed_size(span.stop, self.bits)) if self.bits % 8 else span

    def specs(self, granularity: Granularity) -> dict[str, Spec]:
        specs = {"data": self._spec(granularity.shape), "scale": Spec(granularity.scale_shape, _FLOAT32)}
        return specs if self.symmetric else specs | {"zero_point": self._spec(granularity.scale_shape)}

    def encode(
        self, values: Array, granularity: Granularity, scale: ArrayLike | None, zero_point: ArrayLike | None
    ) -> Parts:
        if zero_point is None:
            zero_point = self.grid.middle if self.symmetric else 0
        grid = self._grid(values, granularity, scale, zero_point)
        data = np.empty(*self._spec(granularity.shape))
        for span, piece in pieces(values):
            codes = run_op("encode_integers", piece, grid, work=values.size, start=span.start, run=granularity.run)
            data.reshape(-1)[self._stored_span(span)] = self.packed(codes)
        parts = {"data": data, "scale": grid[0].reshape(granularity.scale_shape).copy()}
        if not self.symmetric:
            parts["zero_point"] = self.packed(grid[1].astype(np.int32).reshape(granularity.scale_shape))
        return parts

    def decode(self, parts: Parts, granularity: Granularity) -> Iterator[tuple[slice, Array]]:
        zero_point = self.zero_point(parts, granularity).astype(np.float32)
        for span in spans(granularity.size):
            codes = self._unpacked(parts["data"].reshape(-1)[self._stored_span(span)], (span.stop - span.start,))
            yield span, _scaled(codes - granularity.spread(zero_point, span), granularity.spread(parts["scale"], span))

    def _fake_rows(self, rows: Tensor, on: Tensor) -> Tensor:
        return call("fake_quantize", rows, self._live_grid(rows, on), axes=(0, 1))

    def codes(self, parts: Parts, granularity: Granularity) -> Array:
        return self._unpacked(parts["data"], granularity.shape)

    def zero_point(self, parts: Parts, granularity: Granularity) -> Array:
        if self.symmetric:
            return np.full(granularity.scale_shape, self.grid.middle, np.int32)
        return self._unpacked(parts["zero_point"], granularity.scale_shape).astype(np.int32)


@dataclass(frozen=True)
class FloatFormat(Format):
    """A cast, with ties to even. float8 has too little range for that alone, so its values are scaled to fill it."""

    dtype_name: str

    @property
    def has_scales(self) -> bool:
        return self.bits == 8

    @property
    def limits(self) -> tuple[int, int]:
        largest = int(FLOAT_FORMATS[self.name].largest)
        return -largest, largest

    def specs(self, granularity: Granularity) -> dict[str, Spec]:
        specs = {"data": Spec(granularity.shape, numpy_dtype(self.dtype_name))}
        return specs | {"scale": Spec(granularity.scale_shape, _FLOAT32)} if self.has_scales else specs

    @np.errstate(over="ignore", invalid="ignore")
    def encode(
        self, values: Array, granularity: Granularity, scale: ArrayLike | None, zero_point: ArrayLike | None
    ) -> Parts:
        parts = {"data": np.empty(granularity.shape, numpy_dtype(self.dtype_name))}
        flat, largest = parts["data"].reshape(-1), FLOAT_FORMATS[self.name].largest
        if self.has_scales:
            parts["scale"] = self._grid(values, granularity, scale, 0)[0].reshape(granularity.scale_shape).copy()
        elif not values.size:
            _refuse(values)
        for span, piece in pieces(values):
            if self.has_scales:
                piece = np.clip(piece / granularity.spread(parts["scale"], span), -largest, largest)
            flat[span] = piece
            if not np.isfinite((peak := np.abs(piece).max()).astype(flat.dtype)):
                _refuse(values, f"{peak:.6g} overflows {self.name}, which ends at {largest:.6g}.")
        return parts

    def decode(self, parts: Parts, granularity: Granularity) -> Iterator[tuple[slice, Array]]:
        for span, piece in pieces(parts["data"]):
            yield span, _scaled(piece, granularity.spread(parts["scale"], span)) if self.has_scales else piece

    def _fake_rows(self, rows: Tensor, on: Tensor) -> Tensor:
        grid = self._live_grid(rows, on) if self.has_scales else None
        return call("fake_float", rows, grid, on, format=self.name)


@dataclass(frozen=True)
class BlockFormat(Format):
    layout: BlockLayout

    @property
    def symmetric(self) -> bool:
        return not self.layout.has_minimum

    @property
    def limits(self) -> tuple[int, int]:
        return (-127, 127) if self.bits == 8 else (0, 2**self.bits - 1)

    def granularity(self, shape: tuple[int, ...], axis: int | None, group_size: int | None) -> Granularity:
        super().granularity(shape, axis, None if group_size == BLOCK else group_size)
        require_rows(shape, BLOCK, f"{self.name} blocks")
        return Granularity(shape, None, BLOCK)

    def _stored_span(self, span: slice) -> slice:
        return slice(span.start // BLOCK * self.layout.nbytes, span.stop // BLOCK * self.layout.nbytes)

    def specs(self, granularity: Granularity) -> dict[str, Spec]:
        *rows, blocks = granularity.scale_shape
        return {"data": Spec((*rows, blocks * self.layout.nbytes), _BYTE)}

    def encode(
        self, values: Array, granularity: Granularity, scale: ArrayLike | None, zero_point: ArrayLike | None
    ) -> Parts:
        if not values.size:
            _refuse(values)
        encode = functools.partial(run_op, "encode_blocks", work=values.size, format=self.name)
        if values.dtype == np.float32 or values.dtype.name == "bfloat16":  # which the op reads as they are
            data = encode(np.require(values, requirements=["C", "A"]))
        else:
            data = np.empty(*self.specs(granularity)["data"])
            for span, piece in pieces(values):
                data.reshape(-1)[self._stored_span(span)] = encode(piece)
        if not np.isfinite(block_header(data, self.layout)[0]).all():
            kept = "scale or minimum" if self.layout.has_minimum else "scale"
            peak = max(np.abs(piece).max() for _, piece in pieces(values))
            _refuse(values, f"With values up to {peak:.6g}, a {self.name} block's {kept} overflows float16.")
        return {"data": data}

    def decode(self, parts: Parts, granularity: Granularity) -> Iterator[tuple[slice, Array]]:
        for span in spans(granularity.size):
            blocks = parts["data"].reshape(-1)[self._stored_span(span)]
            yield span, run_op("decode_blocks", blocks, work=granularity.size, format=self.name)

    def _fake_rows(self, rows: Tensor, on: Tensor) -> Tensor:
        return call("fake_blocks", rows, on, format=self.name)

    def codes(self, parts: Parts, granularity: Granularity) -> Array:
        return stored_codes(parts["data"], self.layout).reshape(granularity.shape)

    def scale(self, parts: Parts, granularity: Granularity) -> Array:
        return block_header(parts["data"], self.layout)[0].astype(np.float32).reshape(granularity.scale_shape)

    def zero_point(self, parts: Parts, granularity: Granularity) -> Array:
        return np.full(granularity.scale_shape, self.layout.zero_point, np.int32)


def integer_format(bits: int, signed: bool, symmetric: bool) -> IntegerFormat:
    codes = Codes(bits, bool(signed), bool(symmetric))
    return IntegerFormat(f"{'' if signed else 'u'}int{bits}", int(bits), codes)


_FORMATS: list[Format] = [
    *(BlockFormat(name, layout.bits, layout) for name, layout in BLOCK_FORMATS.items()),
    FloatFormat("f32", 32, "F32"),
    FloatFormat("f16", 16, "F16"),
    FloatFormat("bf16", 16, "BF16"),
    FloatFormat("f8_e4m3", 8, "F8_E4M3"),
    FloatFormat("f8_e5m2", 8, "F8_E5M2"),
    *(integer_format(bits, signed, symmetric=signed) for signed in (True, False) for bits in range(2, 17)),
]
FORMATS = {each.name: each for each in _FORMATS}
FORMAT_NAMES = "int2 to int16, uint2 to uint16, f32, f16, bf16, f8_e4m3, f8_e5m2, q4_0, q4_1, q5_0, q5_1 and q8_0"


def find_format(name: Any) -> Format:
    """A format by its name in any case, or as other libraries spell it: float16, fp16, e4m3, float8_e4m3fn."""
    plain = re.sub("float|fp", "f", str(name).strip().lower()).replace("e4m3fn", "e4m3")
    if found := FORMATS.get(plain) or FORMATS.get(f"f8_{plain}"):
        return found
    raise MinqatError(f"There is no format {name!r}. The formats are {FORMAT_NAMES}.")


def chosen_format(format: str | None, bits: int, symmetric: bool, signed: bool = True) -> Format:
    """The format that is named, or else the integers that are described."""
    if format is None:
        if isinstance(bits, str):
            raise MinqatError(f"To name a format, write format={bits!r}.")
        return integer_format(bits, signed, symmetric)
    if (bits, symmetric, signed) != (8, True, True):
        raise MinqatError("A format settles the bits, the symmetry and the sign. Give it or them, not both.")
    return find_format(format)
