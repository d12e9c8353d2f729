"""Fuse the passes around a product of a plan: a ReLU, an observer's extremes and the rounding, and their gradients."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.graph import Graph
from minqat.core.op import OPS, Array
from minqat.core.rewrite import Wiring
from minqat.core.tape import Node
from minqat.core.tensor import Tensor
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Bytes, Floats, convert, load, present, store
from minqat.kernels.cpu.program import LAUNCHERS, Program, launches
from minqat.kernels.cpu.rounding import reach
from minqat.kernels.formulas import INFINITY, ZERO, fake_quant, larger, read_grid, relu
from minqat.kernels.primitives import LANES, inline
from minqat.ops.grid import AxisRange, channel_layout

# These ops exist only here, after the backward pass has been derived, so they need no record of their own.
_ROUNDING = dataclasses.replace(OPS["fake_quantize"], name="watched rounding")
_PRODUCT = dataclasses.replace(OPS["linear"], name="fused product")
_PRODUCTS = "linear", "grouped_linear", "conv", "grouped_conv", "linear_backward_input", "conv_backward_input"
_ROWS = 12  # that are rounded on one channel's grid before the next is loaded


@inline
def _round_vector(x: Floats, y: Floats, inside: Bytes, at: int, left: int, grid: Any, rectifies: int) -> None:
    values = load(x, at, left)
    passes = values > ZERO
    values = relu(values) if rectifies else values
    rounded, in_range = fake_quant(values, grid)
    store(y, at, rounded, left)
    store(inside, at, convert(in_range & passes if rectifies else in_range, np.uint8), left)


@Kernel
def _round(
    x: Floats, grids: Floats, due: Floats, y: Floats, inside: Bytes, extremes: Floats, outer: int, channels: int,
    inner: int, rectifies: int, is_first: int,
) -> None:  # fmt: skip
    for i in range(2 * channels if present(due) and is_first else 0):
        extremes[i] = -INFINITY
    for channel in range(channels if present(due) and due[0] else 0):
        below, above = reach(x, channel * inner, outer * channels * inner, channels * inner, inner)
        if rectifies:
            below, above = -relu(-below), relu(above)
        extremes[channel] = larger(below, extremes[channel])
        extremes[channels + channel] = larger(above, extremes[channels + channel])
    pitch, whole = channels * inner, inner & -LANES
    for first in range(0, outer * pitch, _ROWS * pitch):
        stop = min(first + _ROWS * pitch, outer * pitch)
        for channel in range(channels):
            grid, start = read_grid(grids, channel, channels), first + channel * inner
            while start < stop:
                at = start
                while at < start + whole:
                    _round_vector(x, y, inside, at, LANES, grid, rectifies)
                    at += LANES
                if whole < inner:
                    _round_vector(x, y, inside, at, inner - whole, grid, rectifies)
                start += pitch


@launches(_ROUNDING.name)
def _launch_rounding(
    program: Program, x: Array, grid: Array, due: Array | None, y: Array, inside: Array, extremes: Array | None = None,
    *, axes: AxisRange, rectifies: bool, is_first: bool = True,
) -> None:  # fmt: skip
    program.add(_round, x, grid, due, y, inside, extremes, *channel_layout(x.shape, axes), rectifies, is_first)


@launches(_PRODUCT.name)
def _launch_product(program: Program, *buffers: Any, product: Node, follower: Node) -> None:
    """The buffers are the product's inputs, the follower's other inputs, and the follower's outputs."""
    own, others = buffers[: len(product.inputs)], buffers[len(product.inputs) : -len(follower.outputs)]
    y, *saved = buffers[-len(follower.outputs) :]

    def then(part: slice) -> None:
        if follower.op is _ROUNDING:
            outputs = y[part], saved[0][part], *saved[1:]
            _launch_rounding(program, y[part], *others, *outputs, **follower.attrs, is_first=not part.start)
        else:
            LAUNCHERS[follower.op.name](program, y[part], others[0][part], y[part])

    LAUNCHERS[product.op.name](program, *own, y, then, **product.attrs)


class _Fusing:
    def __init__(self, graph: Graph) -> None:
        self.wiring = Wiring(graph)
        self.places = {node: place for place, node in enumerate(self.wiring.nodes)}
        self.nodes: list[Node | None] = list(self.wiring.nodes)

    def readers(self, tensor: Tensor) -> list[Any]:
        return self.wiring.consumers(tensor)

    def replace(self, old: Sequence[Node], new: Node, at: Node) -> bool:
        """Unless one of the new node's inputs is made after that place."""
        makers = filter(None, map(self.wiring.producer, new.operands))
        if any(self.places[maker] >= self.places[at] for maker in makers):
            return False
        for node in old:
            self.nodes[self.places[node]] = new if node is at else None
        return True

    def result(self, graph: Graph) -> Graph:
        fused = copy.copy(graph)
        fused.nodes = [node for node in self.nodes if node]
        return fused

    def _backward_pairs(self, relu: Node, rounding: Node) -> list[tuple[Node, Node]] | None:
        """Each gradient of the rounding beside the ReLU's that it goes straight into, if all do."""
        pairs = []
        for keep in self.readers(rounding.outputs[1]):
            chain = keep and keep.op.name == "keep_where" and self.readers(keep.outputs[0])
            if (
                not chain
                or chain[1:]
                or not chain[0]
                or chain[0].op.name != "relu_backward"
                or chain[0][1].key is not relu[0].key
            ):
                return None
            pairs.append((keep, chain[0]))
        return pairs

    def join_rounding(self, node: Node) -> None:
        """With a ReLU, the mask is also false where that is off, so that one pass does both gradients."""
        x, axes = node[0], node.attrs["axes"]
        if channel_layout(x.shape, axes)[2] == 1 or axes[0] == 0 < axes[1]:
            return
        watchers = [
            each for each in self.readers(x) if each and each.op.name == "extremes" and each.attrs == node.attrs
        ]
        members, relu = [node, *watchers[:1]], self.wiring.producer(x)
        if len(self.readers(x)) > len(members):
            return
        pairs = self._backward_pairs(relu, node) if relu and relu.op.name == "relu" else None
        source = relu[0] if relu and pairs is not None else x
        due, extremes = (watchers[0][1], watchers[0].outputs) if watchers else (None, ())
        inputs, attrs = (source, node[1], due), {"axes": axes, "rectifies": pairs is not None}
        joined = dataclasses.replace(node, op=_ROUNDING, inputs=inputs, outputs=node.outputs + extremes, attrs=attrs)
        if self.replace(members, joined, min(members, key=self.places.__getitem__)):
            for keep, slope in pairs or ():
                self.replace([keep, slope], dataclasses.replace(keep, outputs=slope.outputs), slope)

    def join_product(self, node: Node) -> None:
        product = self.wiring.producer(node[0])
        if (
            product
            and product.op.name in _PRODUCTS
            and len(self.readers(node[0])) == 1
            and node[0].ndim > product[1].ndim - 1
        ):
            inputs, attrs = (*product.inputs, *node.inputs[1:]), {"product": product, "follower": node}
            self.replace([product, node], dataclasses.replace(node, op=_PRODUCT, inputs=inputs, attrs=attrs), product)


def fused(graph: Graph) -> Graph:
    """Only what depends on the batch is fused, so no work moves from one phase of the plan to another."""
    for join, names in (
        (_Fusing.join_rounding, ["fake_quantize"]),
        (_Fusing.join_product, [_ROUNDING.name, "keep_where"]),
    ):
        fusing = _Fusing(graph)
        for node in fusing.wiring.nodes:
            if node.op.name in names and graph.is_batched(node[0]):
                join(fusing, node)
        graph = fusing.result(graph)
    return graph
