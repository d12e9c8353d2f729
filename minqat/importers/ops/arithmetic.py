"""Ops that work value by value, with broadcasting.

Each has a NumPy form, for constants and for the tables of masks and categories, and most have one for tensors too.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias, cast
from weakref import WeakKeyDictionary

import numpy as np

from minqat.core.op import Array
from minqat.core.tensor import Tensor, call
from minqat.importers.ops.moves import broadcast_to
from minqat.importers.ops.registry import translates
from minqat.importers.values import (
    REAL,
    Operand,
    Value,
    batch_of,
    beside,
    choose,
    collapsed,
    finite,
    require_small,
)
from minqat.nn import functional as F
from minqat.ops.common import require
from minqat.ops.masks import HIDDEN_SCORE
from minqat.quant.passes.masks import STEP_SLOPES

OnArrays: TypeAlias = Callable[..., Any]
OnTensors: TypeAlias = Callable[..., Tensor]
_FORMULAS = WeakKeyDictionary[Value, tuple[OnArrays, Sequence[Operand]]]()  # of what is computed from masks alone


def number(x: Operand | None) -> float | None:
    """The one value of a constant that has no other."""
    return float(finite(held).item()) if isinstance(x, np.ndarray) and (held := collapsed(x)).size == 1 else None


def elementwise(on_arrays: OnArrays, on_tensors: OnTensors | None, *operands: Operand) -> Operand:
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    if not any(isinstance(x, Value) for x in operands):
        require_small(*shape) if math.prod(shape) > max(x.size for x in operands) else None
        return np.asarray(on_arrays(*operands))
    if (result := _by_formula(on_arrays, operands)) is not None:
        return broadcast_to(result, shape)
    operands = tuple(broadcast_to(x, shape) if isinstance(x, Value) else np.broadcast_to(x, shape) for x in operands)
    if (result := _by_table(on_arrays, operands)) is not None:
        return result
    require(on_tensors, "It is supported on masks and constants, but not on other values.")
    assert on_tensors is not None
    dtype = np.asarray(on_arrays(*(np.ones(1, x.dtype) for x in operands))).dtype
    require(dtype.kind not in "iu" or dtype.itemsize >= 4, f"Arithmetic in {dtype}, which wraps, is not supported.")
    result = replace(_on_aligned(on_tensors, operands), dtype=REAL if dtype.kind == "f" else dtype)
    if all(x.table is not None for x in operands if isinstance(x, Value)):
        _FORMULAS[result] = on_arrays, operands
    return result


def _by_formula(function: OnArrays, operands: Sequence[Operand]) -> Operand | None:
    """Decoders find their padding as `causal + mask == 0`. The sum is no mask, but the two steps together give one."""
    first, *others = operands
    if not isinstance(first, Value) or first not in _FORMULAS or any(number(x) is None for x in others):
        return None
    inner, masks = _FORMULAS[first]
    numbers = [cast(Array, x).flat[0] for x in others]
    return _by_table(lambda *levels: function(inner(*levels), *numbers), masks)


def _on_aligned(function: OnTensors, operands: Sequence[Operand]) -> Value:
    """The operands have one shape. The result is laid out like the largest."""
    batch = batch_of(operands)
    values = [beside(x if isinstance(x, Value) else _finite_like(x), batch).real() for x in operands]
    first = max(values, key=lambda x: (x.varies, math.prod(x.held)))
    held = tuple(map(max, zip(*(x.held for x in values))))
    axes = [axis for axis in first.order if held[axis] > 1]
    # Reshaping only where it is needed keeps a spelled-out function in one piece, for `prepare` to recognise.
    sizes = first.tensor.shape[first.varies :]
    is_plain = all(x.held == held or (math.prod(x.held) == 1 and not x.varies) for x in values)
    tensors = [
        x.arranged([], [], batch_axis=False)
        if math.prod(x.held) == 1 and not x.varies
        else x.arranged(axes, sizes if is_plain else None, batch_axis=False)
        for x in values
    ]
    return replace(first, tensor=function(*tensors), held=held)


def _finite_like(constant: Array) -> Array:
    return np.broadcast_to(finite(collapsed(constant)), constant.shape)


def _by_table(function: OnArrays, operands: Sequence[Operand]) -> Operand | None:
    """A function of masks or categories changes their tables, so that no large number is ever computed."""
    values = [x for x in operands if isinstance(x, Value)]
    if any(x.table is None for x in values):
        return None
    levels: list[Any] = [x.table if isinstance(x, Value) else np.unique(collapsed(x)) for x in operands]
    has_one_source = len({(x.tensor.key, x.held, x.order, x.batch) for x in values}) == 1
    if has_one_source and all(isinstance(x, Value) or len(each) == 1 for x, each in zip(operands, levels)):
        table = np.asarray(function(*levels))
        return replace(values[0], table=table, dtype=table.dtype)
    if len(operands) > 3 or any(len(np.unique(each)) > 2 for each in levels):
        return None

    # Of the truth tables, those of "and" and "or" can be had as a product of flags: one row differs from all others.
    operands = [x.flags() if isinstance(x, Value) else x for x in operands]
    levels = [x.table if isinstance(x, Value) else each for x, each in zip(operands, levels)]
    truth = np.asarray(function(*np.meshgrid(*levels, indexing="ij")))
    results, firsts, counts = np.unique(finite(truth), return_index=True, return_counts=True)
    if len(results) == 1:
        return np.broadcast_to(truth.flat[0], operands[0].shape)
    if len(results) > 2 or counts.min() > 1:
        return None
    usual, odd = firsts[np.argsort(-counts)]
    factors = [
        replace(x, table=np.arange(2) == row) if isinstance(x, Value) else x == each[row]
        for x, each, row in zip(operands, levels, np.unravel_index(odd, truth.shape))
        if len(each) == 2
    ]
    product = _on_aligned(lambda *flags: functools.reduce(operator.mul, flags), factors)
    return replace(product, table=truth.flat[[usual, odd]], dtype=truth.dtype)


def _binary(ops: str, on_arrays: OnArrays, on_tensors: OnTensors | None = None) -> Callable[..., Operand]:
    @translates(*ops.split(), reach="activations" if on_tensors else "masks")
    def function(a: Operand, b: Operand) -> Operand:
        return elementwise(on_arrays, on_tensors, a, b)

    return function


def is_positive(x: Tensor) -> Tensor:
    """1 or 0. The steep slope and the clip become one table, so the step is as sharp in an integer model."""
    return F.clamp(call("leaky_relu", x, arguments=STEP_SLOPES), 0, 1)


def _comparison(ops: str, on_arrays: OnArrays, excess: OnTensors, holds: bool = True) -> Callable[..., Operand]:
    """Its result is `holds` where the excess of its operands' difference is positive."""

    @translates(*ops.split())
    def function(a: Operand, b: Operand) -> Operand:
        def on_tensors(left: Tensor, right: Tensor) -> Tensor:
            by = excess(left if number(b) == 0 else left - right)
            # Between whole numbers the step goes halfway, where no rounding can upset it.
            flags = is_positive(by - 0.5 if a.dtype.kind != "f" and b.dtype.kind != "f" else by)
            return flags if holds else 1 - flags

        result = elementwise(on_arrays, on_tensors, a, b)
        is_computed = isinstance(result, Value) and result.table is None
        return replace(cast(Value, result), table=np.array([False, True])) if is_computed else result

    return function


subtract = _binary("Sub", np.subtract, operator.sub)
equal = _comparison("Equal EQUAL", np.equal, abs, holds=False)
_not_equal = _comparison("NOT_EQUAL", np.not_equal, abs)
_comparison("Greater GREATER", np.greater, lambda difference: difference)
_comparison("Less LESS", np.less, operator.neg)
_comparison("GreaterOrEqual GREATER_EQUAL", np.greater_equal, operator.neg, holds=False)
_comparison("LessOrEqual LESS_EQUAL", np.less_equal, lambda difference: difference, holds=False)
_binary("And LOGICAL_AND", np.logical_and)
_binary("Or LOGICAL_OR", np.logical_or)
_binary("Xor", np.logical_xor)
_binary("BitwiseAnd", np.bitwise_and)
_binary("BitwiseOr", np.bitwise_or)
_binary("FLOOR_DIV", np.floor_divide)
_binary("FLOOR_MOD", np.mod)


def _unchanged(x: Operand, other: Operand, neutral: float) -> Operand | None:
    """Exporters leave such things as `x * 1`, each of which would cost a rounding."""
    is_neutral = isinstance(x, Value) and number(other) == neutral
    return broadcast_to(x, np.broadcast_shapes(x.shape, other.shape)) if is_neutral else None


@translates("Add")
def add(a: Operand, b: Operand) -> Operand:
    return _unchanged(a, b, 0) or _unchanged(b, a, 0) or elementwise(np.add, operator.add, a, b)


@translates("Mul")
def multiply(a: Operand, b: Operand) -> Operand:
    return _unchanged(a, b, 1) or _unchanged(b, a, 1) or elementwise(np.multiply, operator.mul, a, b)


def scaled(x: Operand, factor: float) -> Operand:
    return multiply(x, np.array(factor, REAL))


def shifted(x: Operand, term: float) -> Operand:
    return add(x, np.array(term, REAL))


@translates("Div")
def divide(a: Operand, b: Operand) -> Operand:
    if a.dtype.kind in "iu":  # rounds towards zero
        return elementwise(lambda a, b: (a - np.fmod(a, b)) // b, None, a, b)
    return _unchanged(a, b, 1) or elementwise(np.divide, operator.truediv, a, b)


@translates("Mod", reach="masks")
def modulo(a: Operand, b: Operand, *, fmod: Literal[0, 1] = 0) -> Operand:
    return elementwise(np.fmod if fmod else np.mod, None, a, b)


@translates("Sum", "ADD_N")
def sum_(*terms: Operand) -> Operand:
    return functools.reduce(add, terms)


@translates("Mean")
def mean(*terms: Operand) -> Operand:
    return scaled(sum_(*terms), 1 / len(terms))


@translates("Pow", "POW", note="to one fixed power")
def power(x: Operand, exponent: Array) -> Operand:
    def on_tensors(base: Tensor, _: Tensor) -> Tensor:
        by = number(exponent)
        require(by, "Its exponent must be one number other than 0.")
        assert by is not None
        if abs(by) == 0.5 or (by.is_integer() and abs(by) <= 16):
            result = F.sqrt(base) if abs(by) == 0.5 else base ** int(abs(by))
            return result if by > 0 else 1 / result
        require(not by.is_integer(), f"A power of {by} is too high.")
        return F.exp(F.log(base) * by)

    return elementwise(lambda a, b: np.power(a, b).astype(a.dtype), on_tensors, x, exponent)


@translates("Clip")
def clip(x: Operand, min: Array | float | None = None, max: Array | float | None = None) -> Operand:
    low, high = (None if limit is None else np.asarray(limit).item() for limit in (min, max))
    low, high = None if low is None or low <= HIDDEN_SCORE else low, None if high is None or high >= 3e38 else high
    if low is None and high is None:
        return x
    low = high if low is not None and high is not None and low > high else low
    on_tensors = F.relu if (low, high) == (0, None) else functools.partial(F.clamp, min=low, max=high)
    return elementwise(lambda values: np.clip(values, low, high).astype(values.dtype), on_tensors, x)


def _extreme(a: Operand, b: Operand, largest: bool) -> Operand:
    for x, other in ((a, b), (b, a)):
        if isinstance(x, Value) and (limit := number(other)) is not None:
            x = x.broadcast_to(np.broadcast_shapes(a.shape, b.shape))
            return clip(x, min=limit) if largest else clip(x, max=limit)
    a, b = (a, b) if isinstance(a, Value) else (b, a)  # a constant may be infinite, and must not be added back
    if largest:
        return elementwise(np.maximum, lambda a, b: a + F.relu(b - a), a, b)
    return elementwise(np.minimum, lambda a, b: a - F.relu(a - b), a, b)


@translates("Max", "MAXIMUM")
def maximum(*operands: Operand) -> Operand:
    return functools.reduce(functools.partial(_extreme, largest=True), operands)


@translates("Min", "MINIMUM")
def minimum(*operands: Operand) -> Operand:
    return functools.reduce(functools.partial(_extreme, largest=False), operands)


@translates("Where", "SELECT_V2")
def where(condition: Operand, a: Operand, b: Operand) -> Operand:
    if (always := number(condition)) is not None:
        return broadcast_to(a if always else b, np.broadcast_shapes(condition.shape, a.shape, b.shape))
    if isinstance(condition, np.ndarray) and isinstance(a, Value) != isinstance(b, Value):
        x, kept, filling = (a, condition, b) if isinstance(a, Value) else (b, ~condition, a)
        if cast(Value, x).table is None:
            return add(multiply(x, kept.astype(x.dtype)), where(kept, np.zeros((), x.dtype), filling))
    on, off = number(a), number(b)
    return elementwise(
        np.where, lambda flags, a, b: choose(flags, a if on is None else on, b if off is None else off), condition, a, b
    )


_CASTS = Literal[
    "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32",
    "float64",
]  # fmt: skip


@translates("Cast", "CAST", ignores="saturate round_mode", note="real values stay float32, and cannot become whole")
def cast_(x: Operand, *, to: _CASTS) -> Operand:
    dtype = REAL if "float" in to else np.dtype(to)
    if not isinstance(x, Value) or x.table is not None:
        return elementwise(lambda values: values.astype(to).astype(dtype), None, x)
    if to == "bool":
        return _not_equal(x, np.zeros((), x.dtype))
    keeps_values = dtype in (REAL, x.dtype) or (x.dtype != REAL and dtype.itemsize >= 4)
    require(keeps_values, f"Values of {x.dtype} cannot be cast to {to}.")
    return replace(x, dtype=dtype)


@translates("CastLike", ignores="saturate round_mode")
def cast_like(x: Operand, other: Operand) -> Operand:
    return cast_(x, to=cast(_CASTS, other.dtype.name))
