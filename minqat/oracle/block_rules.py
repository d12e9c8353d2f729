"""The fast path of `block`: ggml's formats under any picks."""

from __future__ import annotations

import numpy as np

from minqat.core.op import Array
from minqat.ops.blocks import BLOCK_FORMATS, BlockLayout
from minqat.oracle.choices import Picks
from minqat.oracle.layout import Columns
from minqat.oracle.numerics import fma, round_with


def block(rows: Columns, picks: Picks) -> Columns:
    layout = BLOCK_FORMATS[picks["format"]]
    x = rows["x"].astype(np.float64 if picks["scaling"] == "float64" else np.float32, copy=False)
    if layout.has_minimum:
        minimum = _first(x, x.argmin(1))
        scale = np.abs(x.max(1, keepdims=True) - minimum) / (2**layout.bits - 1)
    else:
        minimum = np.zeros_like(x[:, :1])
        scale = np.abs(x).max(1, keepdims=True) / 127 if layout.bits == 8 else _peak(x, picks) / -layout.zero_point
    header = [_half(scale, picks["half"]), _half(minimum, picks["half"])]
    used = [half.astype(x.dtype) for half in header] if picks["scale"] == "float16" else [scale, minimum]
    codes = _codes(x - used[1], used[0], layout, picks)
    step, start = (value.astype(np.float32) for value in (header if picks["restore"] == "stored" else (scale, minimum)))
    restored = (codes - np.float32(layout.zero_point)) * step + start
    fields = [*header[: 1 + layout.has_minimum], *_packed(codes, layout, picks["order"])]
    return {"out": np.hstack([field.view(np.uint8) for field in fields]), "restored": restored}


def _first(x: Array, index: Array) -> Array:
    return np.take_along_axis(x, index[:, None], 1)


def _peak(x: Array, picks: Picks) -> Array:
    rule, ordered = picks["peak"], x[:, ::-1] if picks["peak"] == "last" else x
    peak = _first(ordered, np.abs(ordered).argmax(1))
    if rule in ("positive", "negative"):
        preferred = np.abs(peak) * (1 if rule == "positive" else -1)
        return np.where((peak != 0) & (x == preferred).any(1, keepdims=True), preferred, peak)
    return {"magnitude": -np.abs(peak), "negated-magnitude": np.abs(peak)}.get(rule, peak)


def _half(value: Array, rule: str) -> Array:
    half = value.astype(np.float16)
    return (
        np.where(np.abs(half) > np.abs(value), np.nextafter(half, np.float16(0)), half) if rule == "truncate" else half
    )


def _codes(x: Array, scale: Array, layout: BlockLayout, picks: Picks) -> Array:
    """int8 codes. One that is not finite becomes 0, as on x86."""
    signed, scaling = layout.bits == 8, picks["scaling"]
    by_ggml = picks["ties"] == "ggml"
    addend = x.dtype.type(layout.zero_point + 0.5 if by_ggml and not signed else 0)
    divisor = np.where(scale == 0, np.inf, scale) if picks["empty"] == "zero" else scale
    if scaling == "fma":
        value = fma(x, 1 / divisor, np.asarray(addend))
    else:
        value = (x * (1 / divisor) if scaling == "multiply" else x / divisor) + addend
    if by_ggml:
        codes = round_with(value, "away" if signed else "truncate")
    else:
        codes = round_with(value, picks["ties"]) + layout.zero_point
    low, high = (-127, 127) if signed else (0, 2**layout.bits - 1)
    codes = np.clip(codes, low, high if picks["cap"] == "top" else high + 1)
    codes = np.where(np.isfinite(value), codes, high if picks["empty"] == "unguarded-top" else 0).astype(np.int16)
    return (codes if signed else codes & high).astype(np.int8)


def _packed(codes: Array, layout: BlockLayout, order: str) -> list[Array]:
    if layout.bits == 8:
        return [codes]
    low, high = (codes[:, ::2], codes[:, 1::2]) if order.startswith("adjacent") else (codes[:, :16], codes[:, 16:])
    nibbles = high & 15 | low << 4 if order.endswith("swapped") else low & 15 | high << 4
    return [nibbles] if layout.bits == 4 else [np.packbits(codes >> 4, axis=1, bitorder="little"), nibbles]
