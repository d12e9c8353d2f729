"""The fast paths: each op on whole columns, under any picks. Whole numbers are returned as float64.

`predict` runs them with NumPy's warnings off, since overflow is part of what they model.
"""

from __future__ import annotations

import re

import numpy as np

from minqat.core.op import Array
from minqat.oracle.block_rules import block
from minqat.oracle.choices import Picks
from minqat.oracle.layout import Columns, joined, pieces
from minqat.oracle.numerics import fma, narrow, round_with, shift_right


@np.errstate(all="ignore")
def predict(op: str, rows: Columns, picks: Picks) -> Columns:
    return joined(_RULES[op](piece, picks) for piece in pieces(rows))


def _zero_point(rows: Columns, picks: Picks) -> Array:
    zero_point, use = rows["zero_point"].astype(np.float64), picks["zero_point_use"]
    return zero_point * {"ignored": 0, "negated": -1}[use] if use in ("ignored", "negated") else narrow(zero_point, use)


def _added(value: Array, addend: Array, picks: Picks) -> Array:
    return value + (addend if picks["zero_point"] == "before-float64" else addend.astype(value.dtype))


def _scaled(x: Array, scale: Array, addend: Array, picks: Picks) -> Array:
    """x / scale + addend."""
    scaling = picks["scaling"]
    if scaling.endswith("float64"):
        x, scale = x.astype(np.float64), scale if scaling == "product-float64" else scale.astype(np.float64)
    if scaling.startswith("divide"):
        return _added(x / scale, addend, picks)
    factor = np.where(x == 0, 0, scale if scaling == "times-scale" else 1 / scale)  # 1 / scale may be infinite
    if scaling == "fma" and picks["zero_point"] == "before":
        return fma(x, factor, addend.astype(np.float32))
    return _added(x * factor, addend, picks)


def _split(zero_point: Array, picks: Picks) -> tuple[Array, Array]:
    """What is added before rounding, and what after."""
    nothing = np.zeros_like(zero_point)
    return (nothing, zero_point) if picks["zero_point"] == "after" else (zero_point, nothing)


def _bounds(rows: Columns, picks: Picks) -> tuple[Array, Array]:
    low, high, width = rows["qmin"], rows["qmax"], picks["width"]
    if width != "grid":
        lowest = np.where({"int8": True, "uint8": False}.get(width.removeprefix("at-most-"), low < 0), -128, 0)
        if width.startswith("at-most"):
            low, high = np.maximum(low, lowest), np.minimum(high, lowest + 255)
        else:
            low, high = lowest + 0 * low, lowest + 255 + 0 * high
    return _moved(low, picks["low"], -np.inf, rows), _moved(high, picks["high"], np.inf, rows)


def _moved(bound: Array, option: str, unbounded: float, rows: Columns) -> Array:
    if option.startswith(("qmin", "qmax")):
        return bound + float(option[4:] or 0)
    if option == "none":
        return np.full(bound.shape, unbounded)
    for seen, qmin, qmax in re.findall(r"(\S+) on \[(\S+), (\S+)\]", option):  # fitted: "-127 on [-128, 127], ..."
        bound = np.where((rows["qmin"] == int(qmin)) & (rows["qmax"] == int(qmax)), float(seen), bound)
    return bound


def _codes(rounded: Array, zero_point: Array, rows: Columns, picks: Picks) -> Array:
    """Add what is left of the zero point, clamp and store."""
    grid, late = (rows["qmin"], rows["qmax"]), zero_point * (picks["clamp"] == "first")
    codes, early = rounded.astype(np.float64), zero_point - late
    for step in ["z"] if picks["cast"] == "last" else picks["cast"].split():
        codes = codes + early.astype(codes.dtype) if step == "z" else narrow(codes, step, grid)
    low, high = _bounds(rows, picks)
    return narrow(np.minimum(np.maximum(codes, low), high) + late, picks["store"], grid)


def quantize(rows: Columns, picks: Picks) -> Columns:
    before, after = _split(_zero_point(rows, picks), picks)
    rounded = round_with(_scaled(rows["x"], rows["scale"], before, picks), picks["ties"])
    return {"out": _codes(rounded, after, rows, picks)}


def ste(rows: Columns, picks: Picks) -> Columns:
    x, scale, mask = rows["x"], rows["scale"], picks["mask"]
    if mask in ("nowhere", "everywhere"):
        return {"out": np.full(x.shape, float(mask == "everywhere"))}
    zero_point, (low, high) = _zero_point(rows, picks), _bounds(rows, picks)
    before, after = _split(zero_point, picks)
    if mask == "value":
        dtype = np.float64 if picks["scaling"].endswith("float64") else np.float32
        tested, low, high = x, (low - zero_point).astype(dtype) * scale, (high - zero_point).astype(dtype) * scale
    else:
        tested = _scaled(x, scale, before, picks)
        tested = tested if mask == "unrounded" else round_with(tested, picks["ties"])
        low, high = low - after, high - after
    inside = (low <= tested) & (tested <= high) if picks["ends"] == "closed" else (low < tested) & (tested < high)
    return {"out": (inside != (mask == "inverted")).astype(np.float64)}


def _steps(span: Array, picks: Picks) -> Array:
    return {"grid": span, "levels": span + 1, "255": np.full_like(span, 255)}[picks["steps"]]


def qparams(rows: Columns, picks: Picks) -> Columns:
    dtype = np.float64 if picks["precision"].startswith("float64") else np.float32
    low: Array = rows["min"].astype(dtype)
    high: Array = rows["max"].astype(dtype)
    if picks["widen"] == "zero":
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    scale = _scale(low, high, rows, picks)
    empty, floor = scale.astype(np.float32) == 0, np.float32(picks["floor"])
    # Where there is no floor, the least normal number stands in, so that only the fault gives a scale of 0.
    stand_in = {"floor": picks["floor"] if floor else "1.1754944e-38", "unguarded": "0"}.get(
        picks["empty"], picks["empty"]
    )
    scale = np.where(empty, np.float32(stand_in), np.maximum(scale, floor))
    stored = scale.astype(np.float32)
    if picks["precision"] == "float64-scale":
        low, high = low.astype(np.float32), high.astype(np.float32)
    divisor = stored if picks["precision"] in ("float64-scale", "float64-stored") else scale
    zero_point = narrow(_zero_code(low / divisor, high / divisor, empty, rows, picks), picks["store"])
    # With no scale there is no zero point either, whatever a machine makes of 0 / 0.
    return {"out_scale": stored, "out_zero_point": np.where(stored > 0, zero_point, np.nan)}


def _scale(low: Array, high: Array, rows: Columns, picks: Picks) -> Array:
    steps, peak = _steps((rows["qmax"] - rows["qmin"]).astype(low.dtype), picks), np.maximum(-low, high)
    extent, share = {
        "half-range": (peak, steps / 2),
        "inner": (peak, np.maximum(np.floor(steps / 2), 1)),
        "outer": (peak, np.ceil(steps / 2)),
        "affine": (high - low, steps),
        "affine-unwidened": (rows["max"].astype(low.dtype) - rows["min"], steps),
        "full-range": (peak, steps),
        "qmax": (peak, rows["qmax"].astype(low.dtype)),
        "max": (high, steps / 2),
    }[picks["symmetric"]]
    extent, share = np.where(rows["symmetric"], extent, high - low), np.where(rows["symmetric"], share, steps)
    if picks["precision"] == "float64-quotients":
        extent = extent.astype(np.float32)
    return extent * (1 / share) if picks["precision"] == "reciprocal" else extent / share


def _zero_code(low: Array, high: Array, empty: Array, rows: Columns, picks: Picks) -> Array:
    """The zero point, from the ends of the range in steps."""
    qmin, qmax = rows["qmin"], rows["qmax"]
    rules: dict[str, tuple[Array | int, int, Array]] = {
        "after": (qmin, -1, low),
        "before": (0, 1, qmin.astype(low.dtype) - low),
        "from-max": (0, 1, qmax.astype(low.dtype) - high),
        "no-qmin": (0, 1, -low),
        "negated": (qmin, 1, low),
    }
    start, sign, rounded = rules[picks["zero_point"]]
    zero_point = start + sign * round_with(rounded, picks["ties"]).astype(np.float64)
    if picks["clamp"] == "grid":
        zero_point = np.clip(zero_point, qmin, qmax)
    middle, lower = (qmin + qmax + 1) // 2, np.where(qmin < 0, 0, (qmin + qmax) // 2)
    whole_type = (qmin == 0) & ((qmax == 255) | (qmax == 65535))
    centre = {"up": middle, "down": lower, "torch": np.where(whole_type, middle, lower), "zero": 0}
    zero_point = np.where(rows["symmetric"], centre.get(picks["middle"], zero_point), zero_point)
    return np.where(empty, {"middle": middle, "zero": 0}.get(picks["empty_zero_point"], zero_point), zero_point)


def _multiplier(rows: Columns, rule: str) -> Array:
    sa, sw, so = rows["input_scale"], rows["weight_scale"], rows["output_scale"]
    if rule in ("float64", "float32-product"):
        return (sa.astype(np.float64) * sw if rule == "float64" else (sa * sw).astype(np.float64)) / so
    if rule == "float32":
        return sa * sw / so
    return sa * (sw / so) if rule == "float32-weight-first" else sa / so * sw


def _fixed_point_product(acc: Array, multiplier: Array, method: str) -> Array:
    """acc * multiplier as integers would have it, with only the last rounding left to do."""
    bits = int(method[1:3])
    fraction, exponent = np.frexp(np.minimum(multiplier.astype(np.float64), 2.0**40))  # beyond, all saturates
    mantissa = np.floor(np.ldexp(fraction, bits) + 0.5).astype(np.int64)
    carried = mantissa >> bits
    mantissa, exponent = mantissa >> carried, exponent + carried
    product = acc * np.where(exponent < -31, 0, mantissa)
    if method.endswith("once"):
        return shift_right(product, bits - exponent)
    first = {"q31-twice": "up", "q31-twice-away": "away", "q31-floor-first": "floor"}[method]
    high_half = round_with(shift_right(product, bits - np.maximum(exponent, 0)), first)
    return np.ldexp(high_half, np.minimum(exponent, 0))


def requantize(rows: Columns, picks: Picks) -> Columns:
    acc, method = narrow(rows["acc"], picks["accumulator"]), picks["method"]
    multiplier = _multiplier(rows, picks["multiplier"])
    if method == "dequantize":
        value = acc.astype(np.float32) * (rows["input_scale"] * rows["weight_scale"]) / rows["output_scale"]
    elif method.startswith("float"):
        value = acc.astype(method) * multiplier.astype(method)
    else:
        value = _fixed_point_product(acc, multiplier, method)
    before, after = _split(_zero_point(rows, picks), picks)
    rounded = round_with(_added(np.where(acc == 0, 0, value), before, picks), picks["ties"])
    return {"out": _codes(rounded, after, rows, picks)}


def nudged(rows: Columns, picks: Picks) -> Columns:
    dtype, _, after_range = picks["precision"].partition("-")
    x, low, high = (rows[name].astype(dtype) for name in ("x", "min", "max"))
    if picks["one_sided"] == "widened":
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    top = (2 ** rows["bits"] - 1).astype(x.dtype)
    steps = _steps(top, picks)
    top = steps if picks["steps"] == "255" else top
    extent = (high - low).astype(np.float32 if after_range else dtype)
    scale = extent / steps

    def in_steps(value: Array) -> Array:
        if picks["scaling"] == "divide":
            return value / scale
        return value * (1 / scale if picks["scaling"] == "multiply" else steps / extent)

    zero_point = -low / scale if picks["one_sided"] == "left" else np.clip(-low / scale, 0, top)
    if picks["zero_point_ties"] != "none":
        zero_point = round_with(zero_point, picks["zero_point_ties"])
    start, end = -zero_point * scale, (top - zero_point) * scale
    clamped = np.clip(x, start, end) if picks["clamp"] == "range" else x
    if picks["form"] == "centred":
        out = round_with(in_steps(clamped - start) - zero_point, picks["ties"]) * scale
    elif picks["form"] == "shifted":
        out = round_with(in_steps(clamped - start), picks["ties"]) * scale + start
    elif picks["form"] == "code":
        out = (round_with(in_steps(clamped - start), picks["ties"]) - zero_point) * scale
    else:
        out = round_with(in_steps(clamped), picks["ties"]) * scale
    return {"out": np.where(scale == 0, 0 if picks["empty"] == "zero" else np.nan, out).astype(np.float32)}


def dot(rows: Columns, picks: Picks) -> Columns:
    rule, products = picks["sum"], narrow(rows["a"].astype(np.int32), picks["a"]) * narrow(rows["b"], picks["b"])
    if picks["terms"] == "no-last":
        products[:, -1] = 0
    how, _, where = rule.partition("-")
    if where == "pairs":
        pairs = np.add.reduceat(products, np.arange(0, products.shape[1], 2), axis=1)
        total = narrow(pairs, f"{how}-int16").sum(axis=1)
    elif where == "running":
        total = np.zeros(len(products), np.int64)
        for term in products.T:
            total = narrow(total + term, "saturated-int16")
    elif where == "products":
        total = narrow(products, "wrapped-int8").sum(axis=1)
    else:
        total = narrow(products.sum(axis=1), rule)
    return {"out": narrow(total, "wrapped-int32").astype(np.float64)}


_RULES = {rule.__name__: rule for rule in (quantize, ste, qparams, requantize, nudged, block, dot)}
