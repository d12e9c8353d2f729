"""Ops that move values. Each serves arrays as well, which is how the arithmetic on shapes is folded."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np

from minqat.core.op import Array
from minqat.core.shapes import checked_axis
from minqat.core.tensor import call
from minqat.importers.ops.registry import Ints, ints, translates
from minqat.importers.values import (
    Batch,
    Operand,
    Value,
    batch_of,
    beside,
    collapsed,
    for_each_sample,
    require_apart,
    require_small,
)
from minqat.nn import functional
from minqat.ops import movement
from minqat.ops.common import require


def take(x: Operand, axis: int, indices: Array) -> Operand:
    """These indices of an axis, where -1 gives zero."""
    size, count = x.shape[axis], len(indices)
    if count == size and (indices == np.arange(size)).all():
        return x
    if not count or not isinstance(x, Value):
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        require_small(*shape) if count > size else None
        return movement.take(cast(Array, x), axis=axis, indices=indices) if count else np.zeros(shape, x.dtype)
    if x.has_batch_on(axis):
        require_apart(indices.min() >= 0)
        return rearranged(x, lambda places: cast(Array, take(places, axis, indices)))
    if indices.min() < 0:
        x = x.real().repeated([axis])
    elif x.held[axis] == 1:
        return replace(x, shape=(*x.shape[:axis], count, *x.shape[axis + 1 :]))
    is_run = indices[0] >= 0 and (np.diff(indices) == 1).all()
    x = x.flags() if x.tensor.dtype.kind == "i" and not is_run else x
    tensor, (at,) = x.unfolded(axis)
    if is_run:
        tensor = call("slice", tensor, axis=at, start=int(indices[0]), stop=int(indices[-1]) + 1)
    else:
        tensor = call("take", tensor, axis=at, indices=indices.astype(np.int64))
    return x.holding(tensor, {axis: count})


def part(x: Operand, axis: int, start: int | None, stop: int | None, step: int = 1) -> Operand:
    axis = checked_axis(axis, x.shape)
    if isinstance(x, Value):
        require_small(x.shape[axis])
        return take(x, axis, np.arange(x.shape[axis])[start:stop:step])
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def rearranged(x: Operand, move: Callable[[Array], Array]) -> Operand:
    """Any move at all. It is made on the values' places, to see whether it treats every sample alike."""
    if not isinstance(x, Value):
        return move(x)
    require_small(*x.shape)
    samples, size = x.batch.size if x.batch else 1, math.prod(x.sample)
    stride = x.batch.inner * math.prod(x.shape[x.batch.axis + 1 :]) if x.batch else size
    places = move(np.arange(x.size).reshape(samples, -1, stride).swapaxes(0, 1).reshape(x.shape))
    held = collapsed(places)
    owners, offsets = np.divmod(held.ravel(), size)
    run = int(np.argmax(owners > 0)) or len(owners)  # how many values in a row belong to one sample
    require_apart(len(owners) % (samples * run) == 0)
    owners, offsets = owners.reshape(-1, samples, run), offsets.reshape(-1, samples, run)
    require_apart((owners == np.arange(samples)[:, None]).all() and (offsets == offsets[:, :1]).all())

    flat = cast(Value, take(replace(x, shape=x.sample, batch=None).reshape([size]), 0, offsets[:, 0].ravel()))
    flat = flat.reshape([len(offsets), 1, run])
    batch = Batch(1, 1, samples) if x.batch else None
    return replace(flat, shape=offsets.shape, batch=batch).reshape(held.shape).broadcast_to(places.shape)


def broadcast_to(x: Operand, shape: Sequence[int]) -> Operand:
    if isinstance(x, Value):
        return x.broadcast_to(tuple(shape))
    require_small(*shape) if math.prod(shape) > x.size else None
    return np.broadcast_to(x, shape)


def move_axis(x: Operand, source: int, target: int) -> Operand:
    axes = list(range(x.ndim))
    axes.insert(checked_axis(target, x.shape), axes.pop(checked_axis(source, x.shape)))
    return x.transpose(axes)


@translates("Identity", "QUANTIZE", "DEQUANTIZE")
def identity(x: Operand) -> Operand:
    return x


@translates("Dropout", ignores="seed", note="for inference")
def dropout(x: Operand, ratio: Array | None = None, training_mode: Array | None = None) -> Operand:
    require(not training_mode, "It drops values at random. Export the model in eval mode.")
    return x


@translates("Reshape")
def reshape(x: Operand, shape: Ints, *, allowzero: int = 0) -> Operand:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))])


@translates("Flatten")
def flatten(x: Operand, *, axis: int = 1) -> Operand:
    return x.reshape([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@translates("Squeeze")
def squeeze(x: Operand, axes: Ints | None = None) -> Operand:
    return x.reshape(np.broadcast_to(False, x.shape).squeeze(None if axes is None else tuple(ints(axes))).shape)


@translates("Unsqueeze", "EXPAND_DIMS")
def unsqueeze(x: Operand, axes: Ints) -> Operand:
    return x.reshape(np.expand_dims(np.broadcast_to(False, x.shape), ints(axes)).shape)


@translates("Transpose", "TRANSPOSE")
def transpose(x: Operand, perm: Ints | None = None) -> Operand:
    return x.transpose(range(x.ndim)[::-1] if perm is None else ints(perm))


@translates("Expand", "BROADCAST_TO")
def expand(x: Operand, shape: Ints) -> Operand:
    return broadcast_to(x, np.broadcast_shapes(x.shape, tuple(ints(shape))))


@translates("Tile", "TILE")
def tile(x: Operand, repeats: Ints) -> Operand:
    for axis, (size, count) in enumerate(zip(x.shape, ints(repeats), strict=True)):
        require_small(size, count)
        x = take(x, axis, np.tile(np.arange(size), count))
    return x


@translates("Slice")
def slice_(x: Operand, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Operand:
    count = len(ints(starts))
    each_axis = range(count) if axes is None else ints(axes)
    for cut in zip(each_axis, ints(starts), ints(ends), [1] * count if steps is None else ints(steps), strict=True):
        x = part(x, *cut)
    return x


@translates("Split", results=None)
def split(x: Operand, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 1) -> list[Operand]:
    require(0 < num_outputs <= 4096, f"It cannot have {num_outputs} outputs.")
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if split is None else ints(split)
    return [part(x, axis, *edges) for edges in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@translates("SplitToSequence")
def split_to_sequence(x: Operand, sizes: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    step = 1 if sizes is None else int(sizes.flat[0])
    require_small(x.shape[axis] // step, limit=4096)
    parts = split(x, sizes if sizes is not None and sizes.ndim else (step,) * -(-x.shape[axis] // step), axis=axis)
    return [tuple(each if keepdims or sizes is not None else squeeze(each, (axis,)) for each in parts)]


@translates("SequenceAt")
def sequence_at(sequence: tuple[Operand, ...], position: Array) -> Operand:
    require(isinstance(sequence, tuple), "It needs a sequence.")
    return sequence[position.item()]


@translates("Concat")
def concat(*parts: Operand, axis: int) -> Operand:
    parts = tuple(each for each in parts if each.size) or parts[:1]
    axis = checked_axis(axis, parts[0].shape)
    if len(parts) == 1:
        return parts[0]
    if not any(isinstance(each, Value) for each in parts):
        require_small(sum(each.size for each in parts))
        return np.concatenate(cast(Any, parts), axis)
    shapes = [each.shape for each in parts]
    require(len({(shape[:axis], shape[axis + 1 :]) for shape in shapes}) == 1, f"Cannot join {shapes!s:.200}.")
    batch = batch_of(parts)
    require_apart(not batch or batch.axis != axis)
    values = [beside(each, batch).real() for each in parts]
    first = max(values, key=lambda each: (each.varies, math.prod(each.held)))
    axes = [at for at in first.order if at == axis or any(each.held[at] > 1 for each in values)]
    values = [each.repeated(axes) for each in values]
    tensors = [each.arranged(axes) for each in values]
    like = max(tensors, key=len)
    joined = functional.concat([for_each_sample(tensor, like) for tensor in tensors], 1 + axes.index(axis))
    return replace(first, held=values[0].held).holding(joined, {axis: sum(shape[axis] for shape in shapes)})


def _with_blocks(x: Operand, split_shape: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> Operand:
    return x.reshape([x.shape[0], *split_shape]).transpose(order).reshape([x.shape[0], *shape])


@translates("DepthToSpace")
def depth_to_space(x: Operand, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Operand:
    (_, _, height, width), block = x.shape, blocksize
    shape = -1, height * block, width * block
    if mode == "DCR":
        return _with_blocks(x, (block, block, -1, height, width), (0, 3, 4, 1, 5, 2), shape)
    return _with_blocks(x, (-1, block, block, height, width), (0, 1, 4, 2, 5, 3), shape)


@translates("SpaceToDepth")
def space_to_depth(x: Operand, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Operand:
    channels, rows, columns = x.shape[1], x.shape[2] // blocksize, x.shape[3] // blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return _with_blocks(x, (channels, rows, blocksize, columns, blocksize), order, (-1, rows, columns))


@translates("If", results=None, note="on a condition that the shapes settle")
def if_(condition: Array, *results: Operand) -> list[Operand]:
    half = len(results) // 2
    return list(results[:half] if condition.item() else results[half:])
