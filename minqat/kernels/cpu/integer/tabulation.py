"""Work out beforehand what depends only on a category.

A model such as the TFT stacks its variables' embeddings along axis -2, and sends each through layers of its own. For
a categorical variable, all those layers together are one more embedding.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minqat.core.graph import Graph, replay_node, walk
from minqat.core.op import Array
from minqat.core.rewrite import Wiring, evaluate_node, rewrite
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE

_MOST_CATEGORIES = 512
# The ops that keep groups apart, and the axis along which each of their arrays may have an entry for each group.
_GROUP_AXES = {
    "int_linear": dict.fromkeys(("weight_zero", "bias", "multiplier", "shift"), -2) | {"weight": -3},
    "int_layer_norm": {"gain": -2, "bias": -2, "epsilon": -1, "multiplier": -1, "shift": -1},
    "int_add": {"multiplier": -1, "shift": -1},
    "int_multiply": {"multiplier": -1, "shift": -1},
    "int_table": {"table": -2},
}


def _for_groups(node: Node, groups: Array) -> dict[str, Any]:
    """A node's attrs, if it had only these groups."""

    def own(grid: QParams) -> QParams:
        kept = groups if grid.groups > 1 else 0
        return QParams(grid.scale[kept], grid.zero_point[kept], grid.qmin, grid.qmax, grid.rectified)

    attrs = {**node.attrs, "grids": list(map(own, node.attrs["grids"])), "out": own(node.attrs["out"])}
    for name, axis in _GROUP_AXES[node.op.name].items():
        if name in attrs and attrs[name].ndim >= -axis and attrs[name].shape[axis] > 1:
            attrs[name] = attrs[name].take(groups, axis)
    return attrs


class _Stack:
    """A stack of variables, some of them embeddings, and the layers that keep them apart."""

    def __init__(self, top: Node, wiring: Wiring) -> None:
        self.top, self.lookups = top, dict[int, Node]()  # the embeddings, by their place among the stack's parts
        self.parts = [top.outputs[0]] if top.op.name == "int_embedding" else top.operands
        self.edges = np.cumsum([0, *(part.shape[-2] for part in self.parts)])
        for place, part in enumerate(self.parts):
            node = wiring.producer(part)
            sizes = node.attrs["sizes"] if node and node.op.name == "int_embedding" else ()
            if node and len(sizes) == part.shape[-2] and max(sizes) <= _MOST_CATEGORIES:
                self.lookups[place] = node
        self.layers: list[Node] = []
        made = {top.outputs[0].key}
        for node in wiring.nodes if self.lookups else ():
            if node.op.name in _GROUP_AXES and all(tensor.key in made for tensor in node.operands):
                self.layers.append(node)
                made.add(node.outputs[0].key)
        self.tables = self._tables() if self.layers else {}
        self.others = np.array(
            [g for place in range(len(self.parts)) if place not in self.lookups for g in self._groups(place)], int
        )

    def _groups(self, place: int) -> range:
        return range(*self.edges[place : place + 2])

    def _tables(self) -> dict[object, Array]:
        """Each layer's result, as (categories, groups, width), when every variable has that category."""
        rows = np.arange(max(max(node.attrs["sizes"]) for node in self.lookups.values()), dtype=np.int32)[:, None]
        stack = np.zeros((len(rows), *self.top.outputs[0].shape[-2:]), CODE)  # every grid has a code of 0
        for place, node in self.lookups.items():
            stack[:, self._groups(place)] = evaluate_node(node, [rows % np.int32(node.attrs["sizes"])])[0]
        values: dict[object, Array] = {self.top.outputs[0].key: stack}
        walk(self.layers, values, evaluate_node)
        return values

    def result(self, layer: Node, of_others: Tensor | None, indices: Mapping[Node, Tensor]) -> Tensor:
        """A layer's whole result, from that of the other variables and from the embeddings' indices."""
        pieces, out, done = [], layer.attrs["out"], 0
        for place in range(len(self.parts)):
            if node := self.lookups.get(place):
                sizes, table = node.attrs["sizes"], self.tables[layer.outputs[0].key]
                codes = np.concatenate([table[:size, group] for size, group in zip(sizes, self._groups(place))])
                as_they_are = {"multiplier": np.ones(len(codes), np.int64), "shift": np.zeros(len(codes), np.int64)}
                grid = QParams(1, 0, out.qmin, out.qmax)
                pieces.append(
                    call(
                        "int_embedding", indices[node], grids=[None], out=grid, sizes=sizes, weight=codes, **as_they_are
                    )
                )
            else:
                assert of_others is not None
                start, done = done, done + len(self._groups(place))
                pieces.append(of_others if done - start == len(self.others) else of_others[..., start:done, :])
        return _stacked(pieces)


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    return call("concat", *parts, axis=parts[0].ndim - 2) if parts[1:] else parts[0]


def tabulated(graph: Graph) -> Graph:
    """A graph of integer ops with the same results, bit for bit."""
    wiring = Wiring(graph)
    tops = [node for node in wiring.find("concat") if node.attrs["axis"] == node[0].ndim - 2 > 0]
    tops += [node for node in wiring.find("int_embedding") if node.outputs[0].ndim > 2]
    stacks = [stack for stack in (_Stack(top, wiring) for top in tops) if stack.layers]
    stack_of = {node: stack for stack in stacks for node in (stack.top, *stack.layers)}
    indices: dict[Node, Tensor] = {}
    of_others: dict[object, Tensor] = {}  # by the old tensor's key

    def run(node: Node, arguments: list[Any]) -> Sequence[Tensor]:
        if node.op.name == "int_embedding":
            indices[node] = arguments[0]
        stack, key = stack_of.get(node), node.outputs[0].key
        if stack and len(stack.others):
            if node is stack.top:
                of_others[key] = _stacked([part for place, part in enumerate(arguments) if place not in stack.lookups])
            else:
                operands = [of_others[tensor.key] for tensor in node.operands]
                of_others[key] = call(node.op.name, *operands, **_for_groups(node, stack.others))
        if not stack or node is stack.top:
            return replay_node(node, arguments)
        return [stack.result(node, of_others.get(key), indices)]  # and those that nothing reads are dropped

    return rewrite(graph, run) if stacks else graph
