"""Picking values by index, padding, and the ops that make constants out of shapes."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np

from minqat.core.op import Array
from minqat.core.shapes import checked_axis
from minqat.core.tensor import call
from minqat.importers.ops.arithmetic import add, equal, number, where
from minqat.importers.ops.moves import broadcast_to, move_axis, rearranged, take
from minqat.importers.ops.registry import Ints, ints, translates
from minqat.importers.values import REAL, Operand, Value, as_weight, collapsed, require_small
from minqat.ops.common import require


@translates("Gather", note="rows of a table by an input, or any tensor by constants")
def gather(x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    axis = checked_axis(axis, x.shape)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if isinstance(indices, Value):
        require(not isinstance(x, Value) or not x.varies, "Both its values and its indices depend on the inputs.")
        require(axis == 0, "Indices that depend on the inputs must pick along the first axis.")
        return _rows_of(x, indices).reshape([*indices.shape, *after])
    held = collapsed(indices)
    require(((-size <= held) & (held < size)).all(), f"Its indices do not fit an axis of {size}.")
    picked = take(x, axis, held.ravel().astype(np.int64) % size).reshape([*before, *held.shape, *after])
    return broadcast_to(picked, (*before, *indices.shape, *after))


def _rows_of(table: Operand, indices: Value) -> Value:
    """(*indices.shape, width)."""
    count, column = table.shape[0], indices.reshape([*indices.shape, 1])
    if indices.table is None or indices.tensor.dtype.kind == "f":  # computed, as positions are from a mask
        one_hot = cast(Value, equal(column, np.arange(count)))
        weight = as_weight(table.reshape([count, -1]).transpose([1, 0]))
        return replace(one_hot.by_rows([indices.ndim], lambda x: call("linear", x, weight, None)), dtype=table.dtype)
    is_valid = (-count <= indices.table) & (indices.table < count)
    rows = indices.table[: len(is_valid) if is_valid.all() else is_valid.argmin()].astype(np.int64) % count
    weight = as_weight(take(table, 0, rows), len(rows), -1)
    vectors = call("embedding", indices.tensor, weight, sizes=(len(rows),))
    order = [*(axis for axis in column.order if axis != indices.ndim), indices.ndim]
    dtype = REAL if table.dtype.kind == "f" else table.dtype
    return replace(column.holding(vectors, {indices.ndim: weight.shape[1]}, order), table=None, dtype=dtype)


@translates("GatherElements", note="by constants")
def gather_elements(x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    if isinstance(indices, Value):  # RoBERTa picks its token types, which are all 0, by position
        require(number(x) is not None, "Its indices must be constants.")
        return np.broadcast_to(cast(Array, x).flat[0], indices.shape)
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return rearranged(x, lambda values: values[tuple(places)])


@translates("GatherND", "GATHER_ND", note="by constants")
def gather_nd(x: Operand, indices: Array, *, batch_dims: int = 0) -> Operand:
    require_small(*indices.shape[:-1], *x.shape[batch_dims + indices.shape[-1] :])
    shared = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return rearranged(x, lambda values: np.asarray(values[(*shared, *np.moveaxis(indices, -1, 0))]))


@translates("ScatterND", note="at constant places")
def scatter_nd(x: Operand, indices: Array, updates: Operand, *, reduction: Literal["none"] = "none") -> Operand:
    require_small(*x.shape)
    at, is_written = tuple(np.moveaxis(indices, -1, 0)), np.zeros(x.shape, bool)
    is_written[at] = True

    def spread(values: Array) -> Array:
        """A place that is not written gets some value of the same sample's, which `where` then drops."""
        result = np.zeros(x.shape, values.dtype)
        result[at] = values
        return np.where(is_written, result, result.max(tuple(range(len(at) > 1, len(at))), keepdims=True))

    return where(is_written, rearranged(updates, spread), x) if updates.size else x


@translates("Pad")
def pad(
    x: Operand,
    pads: Ints,
    value: Array | float | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap", "symmetric"] = "constant",
) -> Operand:
    each_axis = range(x.ndim) if axes is None else [checked_axis(axis, x.shape) for axis in ints(axes)]
    is_padding = np.zeros([1] * x.ndim, bool)
    for axis, before, after in zip(each_axis, *np.reshape(ints(pads), (2, -1)).tolist(), strict=True):
        require_small(x.shape[axis] + abs(before) + abs(after))
        require(max(-before, 0) + max(-after, 0) < x.shape[axis], "It crops an axis to nothing.")
        kept = np.arange(max(-before, 0), x.shape[axis] - max(-after, 0))  # a negative margin crops
        places = np.pad(kept + 1, (max(before, 0), max(after, 0)), cast(Any, mode)) - 1
        x = take(x, axis, places)
        if value and places.min() < 0:
            require_small(is_padding.size, len(places))
            is_padding = is_padding | (places < 0).reshape(-1, *[1] * (x.ndim - axis - 1))
    return add(x, np.where(is_padding, np.asarray(value).item(), 0).astype(x.dtype)) if is_padding.any() else x


@translates("Trilu")
def triangle(x: Operand, k: Array | None = None, *, upper: int = 1) -> Operand:
    (rows, columns), diagonal = x.shape[-2:], 0 if k is None else k.item()
    require_small(rows, columns)
    kept = ~np.tri(rows, columns, diagonal - 1, bool) if upper else np.tri(rows, columns, diagonal, bool)
    return where(kept, x, np.zeros((), x.dtype))


@translates("OneHot", reach="masks")
def one_hot(indices: Operand, depth: Array, values: Array, *, axis: int = -1) -> Operand:
    require_small(count := int(depth.item()), count)
    return move_axis(gather(np.where(np.eye(count), values[1], values[0]), indices), -1, axis)


@translates("Shape", "SHAPE", ignores="out_type")
def shape_of(x: Operand, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@translates("Size")
def size_of(x: Operand) -> Array:
    return np.array(x.size)


@translates("ConstantOfShape", "FILL", reach="constants")
def constant_of_shape(shape: Array, value: Array | None = None) -> Operand:
    return broadcast_to(np.zeros((), REAL) if value is None else value.reshape(()), ints(shape))


@translates("Range", "RANGE", reach="constants", ignores="stash_type")
def range_(start: Array, limit: Array, delta: Array) -> Array:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    require_small(count)
    return (start.item() + np.arange(count) * delta.item()).astype(start.dtype)
