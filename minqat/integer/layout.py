"""The pass that takes the transposes out from between a network's layers for images.

Those layers have channels first in the model and last in the kernels. A back end runs what this pass gives, in which
values stay in the order that they were made in until a layer needs another. The file, and a trace, keep every layer.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from minqat.core.op import Array, Shape
from minqat.integer.network import Layer, Network

Order: TypeAlias = tuple[int, ...]  # a value's axes, from the slowest in memory to the fastest
_BY_VALUE = {"add", "multiply", "divide", "table"}
_ALONG_AN_AXIS = {"concat", "slice", "take"}


class _Held(NamedTuple):
    """Where a value of the old network lies: a value of the new one, in which its axes have this order."""

    value: int
    order: Order


def _long_axes(shape: Shape, order: Iterable[int]) -> list[int]:
    """Where an axis of one entry lies makes no difference to memory."""
    return [axis for axis in order if axis and shape[axis] > 1]


class _Layout:
    def __init__(self, network: Network) -> None:
        graph, tensors = network.graph()
        self._shapes = [tensor.shape for tensor in tensors]  # by old value, for one sample
        self._batched = [graph.is_batched(tensor) for tensor in tensors]
        self._names, self._grids = zip(*network.values())
        self._codes: dict[int, Array] = {}  # of constants, which are added in the layout that each reader wants
        self._before_reshape: dict[int, int] = {}
        self._made: dict[tuple[Any, ...], int] = {}  # the layers that the pass adds
        self._held = [_Held(index, self._plain(index)) for index in range(len(network.inputs))]
        self._new_shapes = self._shapes[: len(network.inputs)]
        self.layers: list[Layer] = []
        for layer in network.layers:
            self._held += self._place(layer, len(self._held))
        self.outputs = tuple(self._in_order(value, self._plain(value)) for value in network.outputs)

    def _plain(self, value: int) -> Order:
        return tuple(range(len(self._shapes[value])))

    def _add(self, layer: Layer, *shapes: Shape) -> int:
        self.layers.append(layer)
        self._new_shapes += shapes
        return len(self._new_shapes) - len(shapes)

    def _name(self, op: str, value: int) -> str:
        return f"{self._names[value]}~{op}{len(self.layers)}"

    def _constant(self, value: int, order: Order) -> int:
        if (key := ("constant", value, order)) not in self._made:
            shape, grid = self._shapes[value], self._grids[value]
            codes = self._codes[value].reshape((1,) * (len(order) - len(shape)) + shape).transpose(order).copy()
            layer = Layer("constant", self._name("constant", value), (), (grid,), {"codes": codes})
            self._made[key] = self._add(layer, codes.shape)
        return self._made[key]

    def _moved(self, op: str, value: int, source: int, result: Shape, **setting: Shape) -> int:
        """Several old values can lie in one source, and they share its moves."""
        if (key := (op, source, *setting.values())) not in self._made:
            self._made[key] = self._add(Layer(op, self._name(op, value), (source,), (), setting), result)
        return self._made[key]

    def _reshaped(self, value: int, source: int, shape: Shape) -> int:
        is_right = self._new_shapes[source] == shape
        return source if is_right else self._moved("reshape", value, source, shape, shape=(-1, *shape[1:]))

    def _in_order(self, value: int, order: Order) -> int:
        """The new value that is an old one, transposed by `order`."""
        if value in self._codes:
            return self._constant(value, order)
        shape, (source, present) = self._shapes[value], self._held[value]
        wanted = tuple(shape[axis] for axis in order)
        if _long_axes(shape, present) == _long_axes(shape, order):
            return self._reshaped(value, source, wanted)
        source = self._reshaped(value, source, tuple(shape[axis] for axis in present))
        return self._moved("transpose", value, source, wanted, axes=tuple(map(present.index, order)))

    def _place(self, layer: Layer, result: int) -> list[_Held]:
        shape, reads = self._shapes[result], [value for value in layer.inputs if value is not None]
        if layer.op == "constant":
            self._codes[result] = layer.constants["codes"]
            return [_Held(-1, self._plain(result))]
        if layer.op == "reshape":
            self._before_reshape[result] = reads[0]
        if layer.op == "sum" and (terms := self._terms_as_held(reads[0], layer.constants["axis"])) is not None:
            stacks, _, width = self._new_shapes[terms]
            along = dataclasses.replace(layer, inputs=(terms,), constants={**layer.constants, "axis": 1})
            return [_Held(self._add(along, (stacks, 1, width)), self._plain(result))]
        if all(self._batched[value] and self._shapes[value][0] == 1 == shape[0] for value in reads):
            source, present = self._held[reads[0]]
            if layer.op == "transpose":
                return [_Held(source, tuple(map(layer.constants["axes"].index, present)))]
            if layer.op == "reshape" and (order := self._through_reshape(reads[0], shape)):
                return [_Held(source, order)]
        if order := self._free_order(layer, reads, result):
            axis = {"axis": order.index(layer.constants["axis"])} if layer.op in _ALONG_AN_AXIS else {}
            inputs = tuple(self._in_order(value, order) for value in reads)
            moved = dataclasses.replace(layer, inputs=inputs, constants={**layer.constants, **axis})
            return [_Held(self._add(moved, tuple(shape[axis] for axis in order)), order)]
        operands = tuple(None if value is None else self._in_order(value, self._plain(value)) for value in layer.inputs)
        results = range(result, result + (len(layer.grids) or 1))
        first = self._add(dataclasses.replace(layer, inputs=operands), *[self._shapes[each] for each in results])
        return [_Held(first + each - result, self._plain(each)) for each in results]

    def _terms_as_held(self, value: int, axis: int) -> int | None:
        """For a sum over axes that a reshape has joined: (stacks, terms, width), if that needs no transpose."""
        source, joined = self._before_reshape.get(value), self._shapes[value]
        if source is None or not self._batched[source] or self._shapes[source][0] != 1:
            return None
        shape, (held, order) = self._shapes[source], self._held[source]
        outer, stored = math.prod(joined[:axis]), _long_axes(shape, order)
        summed = [at for at in stored if outer <= math.prod(shape[:at]) < outer * joined[axis]]
        if (
            not summed
            or math.prod(shape[at] for at in summed) != joined[axis]
            or math.prod(shape[: min(summed)]) != outer
        ):
            return None
        before, after = stored[: stored.index(summed[0])], stored[stored.index(summed[0]) + len(summed) :]
        if before + after != [at for at in sorted(stored) if at not in summed]:
            return None
        stacks, width = (math.prod(shape[at] for at in axes) for axes in (before, after))
        return self._reshaped(value, held, (stacks, joined[axis], width))

    def _through_reshape(self, value: int, shape: Shape) -> Order | None:
        """The order of a reshape's result, if it only adds or drops axes of one entry."""
        before = self._shapes[value]
        old, new = _long_axes(before, range(len(before))), _long_axes(shape, range(len(shape)))
        if [before[axis] for axis in old] != [shape[axis] for axis in new]:
            return None
        short = [axis for axis in range(len(shape)) if axis not in new]
        return (*short, *(new[old.index(axis)] for axis in _long_axes(before, self._held[value].order)))

    def _free_order(self, layer: Layer, reads: Sequence[int], result: int) -> Order | None:
        """If the layer can work in any order: that of its largest input, of those that were transposed if any was."""
        grids, rank = [self._grids[value] for value in (*reads, result)], len(self._shapes[result])
        if layer.op not in _BY_VALUE | _ALONG_AN_AXIS or any(grid and grid.groups > 1 for grid in grids):
            return None
        varying = [value for value in reads if value not in self._codes]
        if not varying or not all(self._batched[value] and len(self._shapes[value]) == rank for value in varying):
            return None
        transposed = [value for value in varying if self._is_transposed(value)]
        return self._held[max(transposed or varying, key=lambda value: math.prod(self._shapes[value]))].order

    def _is_transposed(self, value: int) -> bool:
        axes = _long_axes(self._shapes[value], self._held[value].order)
        return axes != sorted(axes)


def without_transposes(network: Network) -> Network:
    """A network with the same inputs and outputs, bit for bit."""
    if not any(layer.op in ("conv", "max_pool", "avg_pool") for layer in network.layers):
        return network
    layout = _Layout(network)
    return dataclasses.replace(network, layers=tuple(layout.layers), outputs=layout.outputs)
