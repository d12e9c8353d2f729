"""The pass that takes the transposes out from between a plan's layers for images, forward and backward.

Those layers have channels first in the model and last in the kernels. Here a tensor stays in the order that it was made
in, through every op that can work in `any_order`, until one needs it as the model wrote it.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from minqat.core.graph import Graph
from minqat.core.op import OPS
from minqat.core.tape import Node, setting
from minqat.core.tensor import Tensor, call, call_all

Order: TypeAlias = tuple[int, ...]  # a tensor's axes, from the slowest in memory to the fastest
_PLAIN, _CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)


class _Held(NamedTuple):
    """A tensor of the old graph lies in this one of the new, with its axes in this order."""

    tensor: Tensor
    order: Order


def _move(x: Tensor, axes: Sequence[int]) -> tuple[str, dict[str, tuple[int, ...]]]:
    """The op and attrs of a transpose. Where an axis of one entry lies makes no difference to memory."""
    long = [axis for axis in axes if x.shape[axis] > 1]
    if long == sorted(long):
        return "reshape", {"shape": tuple(x.shape[axis] for axis in axes)}
    return "transpose", {"axes": tuple(axes)}


class _Pass:
    def __init__(self, graph: Graph) -> None:
        self.graph = copy.copy(graph)
        self.graph.nodes = []
        self._held: dict[object, _Held] = {}  # by the old tensor's key
        self._plain: set[object] = set()  # those of them that have been made as the model wrote them too
        self._broadcast: dict[object, Tensor] = {}  # what each broadcast repeats, which is cheap in any order

    def restore(self, tensor: Tensor) -> None:
        if tensor.key in self._held and tensor.key not in self._plain:
            source, order = self._held[tensor.key]
            name, attrs = _move(source, [order.index(axis) for axis in _PLAIN])
            self.graph.nodes.append(Node(OPS[name], (source,), attrs, (tensor,), name))
            self._plain.add(tensor.key)

    def _with_channels_last(self, tensor: Tensor) -> Tensor:
        if tensor.key in self._broadcast:
            shape = tuple(tensor.shape[axis] for axis in _CHANNELS_LAST)
            return call("broadcast", self._with_channels_last(self._broadcast[tensor.key]), shape=shape)
        source, order = self._held.get(tensor.key, (tensor, _PLAIN))
        if order == _CHANNELS_LAST:
            return source
        source = source if source.ndim == 4 else source.reshape((1,) * (4 - source.ndim) + source.shape)
        name, attrs = _move(source, [order.index(axis) for axis in _CHANNELS_LAST])
        return call(name, source, **attrs)

    def place(self, node: Node) -> None:
        result, axes, data = node.outputs[0], node.attrs.get("axes", ()), node.operands[: node.op.any_order]
        is_led = any(tensor.key in self._held and self._held[tensor.key].order == _CHANNELS_LAST for tensor in data)
        if node.op.name in ("transpose", "channels_last") and result.ndim == 4 and self.graph.is_batched(result):
            source, order = self._held.get(node[0].key, (node[0], _PLAIN))
            if (order := tuple(map(axes.index, order))) in (_PLAIN, _CHANNELS_LAST):
                self._held[result.key] = _Held(source, order)
                return
        elif is_led and (attrs := _attrs_with_channels_last(node)) is not None:
            for tensor in node.operands[len(data) :]:
                self.restore(tensor)
            inputs = map(self._with_channels_last, data)
            outputs = call_all(node.op.name, *inputs, *node.inputs[len(data) :], **attrs)
            if node.op.name == "sum" and result.ndim < 4:
                kept = [axis for axis in _CHANNELS_LAST if axis not in axes]
                outputs = (outputs[0].transpose(*[kept.index(axis) for axis in sorted(kept)]),) if kept else outputs
            for old, new in zip(node.outputs, outputs):
                if old.ndim == 4:
                    self._held[old.key] = _Held(new, _CHANNELS_LAST)
                else:  # a summary, which has no order
                    self.graph.nodes.append(Node(OPS["reshape"], (new,), {"shape": old.shape}, (old,), node.name))
            return
        for tensor in node.operands:
            self.restore(tensor)
        if node.op.name == "broadcast":
            self._broadcast[result.key] = node[0]
        self.graph.nodes.append(node)


def _attrs_with_channels_last(node: Node) -> dict[str, object] | None:
    """None if the node cannot work so."""
    attrs, place = dict(node.attrs), _CHANNELS_LAST.index
    if max(tensor.ndim for tensor in node.operands) > 4:
        return None
    if "axis" in attrs:
        attrs["axis"] = place(attrs["axis"])
    elif node.op.name == "sum":
        attrs["axes"] = tuple(sorted(map(place, attrs["axes"])))
    elif (axes := attrs.get("axes", (0, 0)))[0] < axes[1]:  # the range of axes that count channels
        return attrs | {"axes": (place(axes[0]), place(axes[0]) + 1)} if axes[1] == axes[0] + 1 else None
    return attrs


def without_transposes(graph: Graph) -> Graph:
    """A graph with the same inputs and results. Only the order of some sums changes."""
    if not any(node.op.name == "channels_last" or "dilation" in node.attrs for node in graph.nodes):
        return graph
    placing = _Pass(graph)
    with setting(graph=placing.graph, scope="", segment=None, gradients=False):
        for node in graph.needed():
            placing.place(node)
        for tensor in graph.results():
            placing.restore(tensor)
    return placing.graph
