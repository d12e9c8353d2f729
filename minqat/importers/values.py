"""A foreign tensor while its graph is being translated: a minqat tensor, and how the source's axes lie in it.

The minqat tensor has the batch on axis 0, followed by one sample's values. The source may have its batch on any axis,
or merged with another, as in (time, batch * heads, width). Transposing, broadcasting and most reshaping only change the
bookkeeping, so a network that is written with channels first runs with channels last and moves nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.graph import Graph
from minqat.core.op import Array, Shape
from minqat.core.shapes import checked_axis
from minqat.core.tape import context
from minqat.core.tensor import State, Tensor, call
from minqat.ops.common import require
from minqat.ops.masks import HIDDEN_SCORE

MAX_COMPUTED = 2**25  # values in an array that the importer works out
MAX_ACTIVATION = 2**28  # values in a tensor of one sample
REAL = np.dtype(np.float32)
_MADE = WeakKeyDictionary[Graph, dict[Hashable, Tensor]]()


class MixingError(MinqatError):
    """A sample's result would depend on the other samples, or on its place among them."""


def require_apart(condition: object) -> None:
    if not condition:
        raise MixingError("It works across the first axis of the inputs.")


def require_small(*shape: int, limit: int = MAX_COMPUTED) -> None:
    require(math.prod(max(int(size), 1) for size in shape) <= limit, f"A tensor of {shape!s:.100} is too large.")


def made_once(key: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """The passes know a tensor by its identity, so all who need the same form of one must get the same tensor."""
    assert context.graph is not None
    made = _MADE.setdefault(context.graph, {})
    if key not in made:
        made[key] = make()
    return made[key]


class Batch(NamedTuple):
    """Axis `axis` of the source's tensor is (outer, size, inner), flattened."""

    axis: int
    inner: int
    size: int


@dataclass(frozen=True, eq=False)
class Value:
    tensor: Tensor  # of any shape that keeps the batch first and the values in `order`
    shape: Shape  # the source's
    held: Shape  # that of one sample, with 1 on the axes along which it is only broadcast
    order: tuple[int, ...]  # the axes, from the slowest in `tensor` to the fastest
    batch: Batch | None = None  # None for a weight, and where the source's whole tensor is one sample
    dtype: np.dtype[Any] = REAL  # the source's. Whole numbers that are computed are held as real ones
    table: Array | None = None  # if given, `tensor` holds categories or flags, and this is what each stands for

    @staticmethod
    def of(tensor: Tensor, shape: Iterable[int], batch: Batch | None = None, order: Iterable[int] = ()) -> Value:
        shape = tuple(shape)
        return Value(tensor, shape, _of_one_sample(shape, batch), tuple(order) or tuple(range(len(shape))), batch)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sample(self) -> Shape:
        return _of_one_sample(self.shape, self.batch)

    @property
    def varies(self) -> bool:
        """Whether it depends on the inputs. A tensor that does not has no batch axis of its own."""
        assert context.graph is not None
        return context.graph.is_batched(self.tensor)

    def has_batch_on(self, *axes: int) -> bool:
        return self.batch is not None and self.batch.axis in axes

    def holding(self, tensor: Tensor, sizes: Mapping[int, int] | None = None, order: Iterable[int] = ()) -> Value:
        """The result of an op on its tensor, which may have changed the sizes of some axes, or their order."""
        shape, held = (
            tuple((sizes or {}).get(axis, size) for axis, size in enumerate(each)) for each in (self.shape, self.held)
        )
        return replace(self, tensor=tensor, shape=shape, held=held, order=tuple(order) or self.order)

    # Moves that need no op, under NumPy's names.

    def transpose(self, axes: Iterable[int]) -> Value:
        axes = [checked_axis(axis, self.shape) for axis in axes]
        require(sorted(axes) == list(range(self.ndim)), f"{axes} is not an order of the axes of {self.shape}.")
        shape, held = (tuple(each[axis] for axis in axes) for each in (self.shape, self.held))
        batch = self.batch and self.batch._replace(axis=axes.index(self.batch.axis))
        return replace(self, shape=shape, held=held, order=tuple(map(axes.index, self.order)), batch=batch)

    def broadcast_to(self, shape: Shape) -> Value:
        x = self.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        require(np.broadcast_shapes(x.shape, shape) == shape, f"Shape {self.shape} does not broadcast to {shape}.")
        return replace(x, shape=shape)

    def reshape(self, wanted: Iterable[int]) -> Value:
        wanted = tuple(wanted)
        try:
            shape = np.broadcast_to(False, self.shape).reshape(wanted).shape
        except ValueError:
            raise MinqatError(f"Cannot reshape {self.shape} to {wanted!s:.100}.") from None
        batch = self._batch_in(shape)
        sample = _of_one_sample(shape, batch)
        stored = [axis for axis in self.order if self.held[axis] > 1]
        held, places = [1] * len(shape), dict[int, int]()
        for old, new in _matching_axes(self.sample, sample):
            if any(axis in stored for axis in old):
                if old[0] not in stored or stored[stored.index(old[0]) :][: len(old)] != old:
                    x = self.repeated(old)
                    return x.holding(x.arranged(range(x.ndim)), order=range(x.ndim)).reshape(shape)
                for axis in new:
                    held[axis], places[axis] = sample[axis], stored.index(old[0])
        order = sorted(range(len(shape)), key=lambda axis: places.get(axis, -1))
        return replace(self, shape=shape, held=tuple(held), order=tuple(order), batch=batch)

    def _batch_in(self, shape: Shape) -> Batch | None:
        if self.batch is None:
            return None
        stride = self.batch.inner * math.prod(self.shape[self.batch.axis + 1 :])
        axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= stride)
        inner, left_over = divmod(stride, math.prod(shape[axis + 1 :]))
        require_apart(not left_over and shape[axis] % (inner * self.batch.size) == 0)
        return Batch(axis, inner, self.batch.size)

    # Tensors for ops.

    def arranged(self, axes: Iterable[int], sizes: Iterable[int] | None = None, batch_axis: bool = True) -> Tensor:
        """(batch, *sizes), with the axes in this order. Those of which one entry is held may be left out.

        A weight gets a batch axis of 1, or none.
        """
        axes, tensor = list(axes), self.tensor
        lead = [len(tensor)] if self.varies else [1] * batch_axis
        now, wanted = ([axis for axis in each if self.held[axis] > 1] for each in (self.order, axes))
        if now != wanted:
            unmoved = _reshaped(tensor, *lead, *(self.held[axis] for axis in now))
            moves = (*range(len(lead)), *(len(lead) + now.index(axis) for axis in wanted))
            tensor = made_once((unmoved.key, "transpose", moves), lambda: unmoved.transpose(*moves))
        return _reshaped(tensor, *lead, *([self.held[axis] for axis in axes] if sizes is None else sizes))

    def unfolded(self, *axes: int) -> tuple[Tensor, list[int]]:
        """The tensor with no move but a reshape, and where in it each of these axes is."""
        kept = [axis for axis in self.order if self.held[axis] > 1 or axis in axes]
        return self.arranged(kept), [1 + kept.index(axis) for axis in axes]

    def repeated(self, axes: Iterable[int]) -> Value:
        """With every entry along these axes held."""
        x = self
        for axis in axes:
            if x.held[axis] < x.sample[axis]:
                require_small(x.sample[axis])
                x = x.flags() if x.tensor.dtype.kind == "i" else x
                tensor, (at,) = x.unfolded(axis)
                tensor = call("take", tensor, axis=at, indices=np.zeros(x.sample[axis], np.int64))
                x = replace(x, tensor=tensor, held=(*x.held[:axis], x.sample[axis], *x.held[axis + 1 :]))
        return x

    def across(self, axes: Sequence[int]) -> Value:
        """Ready for an op that combines the values along these axes."""
        require_apart(not self.has_batch_on(*axes))
        return self.real().repeated(axes)

    def by_rows(self, axes: Sequence[int], function: Callable[[Tensor], Tensor]) -> Value:
        """Applies an op on rows to these axes, flattened. It may change the size of a single one."""
        x = self.across(axes)
        others = [axis for axis in x.order if axis not in axes]
        sizes = [*(x.held[axis] for axis in others if x.held[axis] > 1), math.prod(x.held[axis] for axis in axes)]
        result = function(x.arranged([*others, *axes], sizes))
        return x.holding(result, {axes[0]: result.shape[-1]} if len(axes) == 1 else {}, [*others, *axes])

    # From a table to real values.

    def flags(self) -> Value:
        """With real 0s and 1s for its tensor, and a table of two entries."""
        assert self.table is not None
        if self.tensor.dtype.kind == "f":
            return self
        if len(self.table) == 2:
            return self.holding(made_once((self.tensor.key, "mask"), lambda: call("mask", self.tensor)))
        levels, flags = np.unique(self.table, return_inverse=True)
        require(len(levels) <= 2, "Category indices can be sliced and reshaped, but not repeated or picked from.")
        return replace(self, tensor=self._looked_up(flags), table=levels[[0, -1]])

    def _looked_up(self, table: Array) -> Tensor:
        return made_once(
            (self.tensor.key, "embedding", table.tobytes()),
            lambda: call("embedding", self.tensor, State(table[:, None]), sizes=(len(table),)),
        )

    def real(self) -> Value:
        """With its own values for its tensor."""
        if self.table is None:
            return self
        if len(np.unique(self.table)) > 2:
            return replace(self, tensor=self._looked_up(finite(self.table)), table=None)
        x = self.flags()
        assert x.table is not None
        off, on = finite(x.table).tolist()
        return replace(x, tensor=made_once((x.tensor.key, off, on), lambda: choose(x.tensor, on, off)), table=None)


Operand: TypeAlias = Value | Array  # an array is a constant that is not learned
Weight: TypeAlias = Operand  # one that may not depend on the inputs


def choose(flags: Tensor, on: Tensor | float, off: Tensor | float) -> Tensor:
    """`on` where the flags are 1 and `off` where they are 0, spelled as `prepare` knows a mask."""
    terms = [
        share if isinstance(level, float) and level == 1 else level * share
        for share, level in ((flags, on), (1 - flags, off))
        if isinstance(level, Tensor) or level
    ]
    return sum(terms[1:], terms[0]) if terms else flags * 0.0


def finite(values: Array) -> Array:
    """An infinite mask would give NaN when it is multiplied by zero."""
    return np.clip(values.astype(REAL), HIDDEN_SCORE, -HIDDEN_SCORE)


def collapsed(array: Array, axes: Iterable[int] | None = None) -> Array:
    """With a size of 1 on each axis along which nothing changes."""
    for axis in range(array.ndim) if axes is None else axes:
        first = array[(slice(None),) * axis + (slice(1),)]
        if not array.strides[axis] or (array == first).all():
            array = first
    return array


def as_value(x: Operand) -> Value:
    if isinstance(x, Value):
        return x
    require(x.size, "A tensor with no values is not supported here.")
    held = collapsed(x)
    return replace(Value.of(State(held), held.shape), shape=x.shape, dtype=x.dtype)


def as_weight(x: Weight, *shape: int) -> Tensor:
    """A constant's values, in the source's order and in this shape."""
    if not isinstance(x, Value):
        require_small(*x.shape, limit=MAX_ACTIVATION)
        return State(x.reshape(shape or x.shape))
    require(not x.varies, "Its weights depend on the inputs.")
    shape = np.broadcast_to(False, x.shape).reshape(shape or x.shape).shape
    return x.repeated(range(x.ndim)).arranged(range(x.ndim), shape, batch_axis=False)


def beside(x: Operand, batch: Batch | None) -> Value:
    """An operand of an op whose result has its batch there. A constant must be the same for every sample."""
    if batch is None:
        return as_value(x)
    if not isinstance(x, Value) and x.shape[batch.axis] > 1:
        before, after = x.shape[: batch.axis], x.shape[batch.axis + 1 :]
        by_sample = collapsed(x.reshape(*before, -1, batch.size, batch.inner, *after), [batch.axis + 1])
        require_apart(by_sample.shape[batch.axis + 1] == 1)
        return replace(as_value(by_sample.reshape(*before, -1, *after)), shape=x.shape, batch=batch)
    x = as_value(x)
    require_apart(x.batch == batch or (x.batch is None and x.held[batch.axis] == 1))
    return replace(x, batch=batch)


def batch_of(operands: Iterable[Operand]) -> Batch | None:
    return next((x.batch for x in operands if isinstance(x, Value) and x.batch), None)


def for_each_sample(tensor: Tensor, like: Tensor) -> Tensor:
    """A constant that has a batch axis of 1, repeated along the batch of `like`."""
    if len(tensor) == len(like):
        return tensor
    zero = call("take", _reshaped(like, len(like), like.size // len(like)), axis=1, indices=np.array([-1]))
    return _reshaped(zero, len(like), *[1] * (tensor.ndim - 1)) + tensor


def _reshaped(tensor: Tensor, *shape: int) -> Tensor:
    return tensor if tensor.shape == shape else made_once((tensor.key, shape), lambda: tensor.reshape(shape))


def _of_one_sample(shape: Shape, batch: Batch | None) -> Shape:
    return tuple(size // batch.size if batch and axis == batch.axis else size for axis, size in enumerate(shape))


def _matching_axes(old: Shape, new: Shape) -> Iterable[tuple[list[int], list[int]]]:
    """The shortest runs of axes that a reshape turns into each other, without the axes of size 1."""
    olds, news = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        while excess := math.prod(old[axis] for axis in left) - math.prod(new[axis] for axis in right):
            run, rest = (right, news) if excess > 0 else (left, olds)
            run.append(rest.pop(0))
        yield left, right
