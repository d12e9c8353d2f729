"""What passes over graphs are made of: producers and consumers, patterns, constants, subgraphs and rewriting."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from minqat.core.graph import Graph, capture, walk
from minqat.core.op import Array
from minqat.core.reports import Listener
from minqat.core.tape import Node
from minqat.core.tensor import Tensor


class Wiring:
    """Which node makes each tensor of a graph, and which nodes read it."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.needed()
        self._order = {node: index for index, node in enumerate(self.nodes)}
        self._producers = {output.key: node for node in self.nodes for output in node.outputs}
        self._consumers: dict[object, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.operands:
                self._consumers[tensor.key].append(node)
        for tensor in graph.results():
            self._consumers[tensor.key].append(None)

    def producer(self, tensor: Tensor) -> Node | None:
        """None for an input or a leaf."""
        return self._producers.get(tensor.key)

    def consumers(self, tensor: Tensor) -> list[Node | None]:
        """An entry for each time that it is read. None is the graph's caller."""
        return self._consumers.get(tensor.key, [])

    def ancestors(self, tensor: Tensor, stop: Collection[object] = ()) -> list[Node]:
        """The nodes that compute a tensor, in order, from leaves and from the tensors whose keys are in `stop`."""
        found, pending = set[Node](), [tensor]
        while pending:
            node = None if (each := pending.pop()).key in stop else self.producer(each)
            if node is not None and node not in found:
                found.add(node)
                pending += node.operands
        return sorted(found, key=self._order.__getitem__)

    def evaluate(self, tensor: Tensor, given: Mapping[object, Array] | None = None) -> Array:
        """A tensor's values, from the references: a constant's, or one's that depends only on those `given` by key."""
        values = dict(given or {})
        walk(self.ancestors(tensor, values), values, evaluate_node, leaf=_values_of)
        return values[tensor.key] if tensor.key in values else _values_of(tensor)

    def is_learned(self, constant: Tensor) -> bool:
        """Whether training can change it."""
        read = [constant, *(tensor for node in self.ancestors(constant) for tensor in node.operands)]
        return any(tensor.requires_grad and tensor.data is not None for tensor in read)

    def find(self, op_name: str) -> list[Node]:
        return [node for node in self.nodes if node.op.name == op_name]

    def match(self, tensor: Tensor, *op_names: str) -> list[Node] | None:
        """The chain of these ops that ends in `tensor`, earliest first, if there is one.

        Each takes the one before as its first input, and nothing else reads any of them, so a pass may replace it.
        """
        chain: list[Node] = []
        for name in reversed(op_names):
            node = self.producer(tensor)
            if node is None or node.op.name != name or node.outputs[0].key is not tensor.key:
                return None
            if len(self.consumers(tensor)) != 1:
                return None
            chain.insert(0, node)
            tensor = node[0]
        return chain


def subgraph(graph: Graph, keep_report: Callable[[Listener], bool] = lambda _: False) -> Graph:
    """The graph with fewer reports, by default none, and without the nodes that only those needed."""
    part = copy.copy(graph)
    part.reports = [each for each in graph.reports if keep_report(each.listener)]
    part.nodes = part.needed()
    return part


def rewrite(graph: Graph, run: Callable[[Node, list[Any]], Iterable[Tensor]]) -> Graph:
    """A new graph, in which each node is replaced by the ops that `run` calls on that node's new arguments."""
    specs = [tensor.spec for tensor in graph.inputs]
    return capture(lambda *inputs: graph.interpret(inputs, run), specs, graph.inputs[0].device)


def _values_of(leaf: Tensor) -> Array:
    """Unlike `numpy()`, this makes no copy, and a pass may call it while it captures."""
    return leaf.device.memory.read(leaf.data)


def evaluate_node(node: Node, arguments: Sequence[Array | None]) -> list[Array]:
    """A node's outputs, from its op's reference."""
    results = node.op.evaluate(*arguments, **node.attrs)
    return [np.asarray(result, output.dtype) for result, output in zip(results, node.outputs)]


def constant_values(graph: Graph) -> dict[object, Array]:
    """Constant folding: by key, the present values of every tensor that does not depend on the inputs."""
    graph = subgraph(graph)
    values = {leaf.key: _values_of(leaf) for leaf in graph.leaves()}
    walk([node for node in graph.nodes if not graph.is_batched(node.outputs[0])], values, evaluate_node)
    return values
