"""A softmax hides most of what a model knows of a sample that it is sure of. Its logits tell far more."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from minqat.core.graph import Graph
from minqat.core.nesting import flatten
from minqat.core.op import Array
from minqat.core.rewrite import Wiring, subgraph


class Logits:
    """`graph` is a prepared one, with its logits in place of each output that is a softmax."""

    def __init__(self, graph: Graph) -> None:
        self.graph = copy.copy(graph := subgraph(graph))
        wiring = Wiring(graph)
        chains = [wiring.match(y, "softmax", "fake_quantize") for y in graph.outputs]
        masked = {node.outputs[0].key for node in wiring.nodes if node.op.role and node.op.role.kind == "hides"}
        found = [chain[0][0] if chain and chain[0][0].key not in masked else None for chain in chains]
        self.graph.outputs = tuple(y if each is None else each for y, each in zip(graph.outputs, found))
        self.replaced = [each is not None for each in found]

    def of(self, outputs: Any, least: float = 1e-30) -> list[Array]:
        """The same for a model's outputs, about a mean of 0. A probability counts as at least `least`."""
        logarithms = [np.log(np.maximum(y, least)) if own else y for y, own in zip(flatten(outputs)[0], self.replaced)]
        return [y - y.mean(-1, keepdims=True) if own else y for y, own in zip(logarithms, self.replaced)]
