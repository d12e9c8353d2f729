"""Fuse into each convolution and linear layer the ops that work on its result value by value."""

from __future__ import annotations

import copy
import dataclasses

from minqat.core.graph import Graph
from minqat.core.rewrite import Wiring
from minqat.core.tape import Node
from minqat.kernels.cpu.integer.elementwise import Fused

_PRODUCTS, _FOLLOWERS = ("int_conv", "int_linear"), ("int_add", "int_multiply", "int_table")


def _joined(product: Node, node: Node, position: int) -> Node:
    """The product, at the place of a node that reads its result as that input."""
    attrs = dict(node.attrs)
    if position:
        attrs["grids"] = attrs["grids"][::-1]
        attrs["multiplier"] = attrs["multiplier"][:: -1 if node.op.name == "int_add" else 1]
    other = node[1 - position] if len(node.inputs) > 1 else None
    then = (*product.attrs.get("then", ()), Fused(node.op.name, attrs))
    return dataclasses.replace(
        product, inputs=(*product.inputs, other), outputs=node.outputs, attrs={**product.attrs, "then": then}
    )


def _can_follow(node: Node) -> bool:
    """It works in place, so all its tensors are laid out alike."""
    if node.op.name not in _FOLLOWERS or any(tensor.spec != node.outputs[0].spec for tensor in node.operands):
        return False
    return all(grid.groups == 1 for grid in (*node.attrs["grids"], node.attrs["out"]))


def fused(graph: Graph) -> Graph:
    """Such a node has the attr `then`, and one more input for each of those ops: its other operand, or None."""
    wiring, nodes = Wiring(graph), dict[object, Node]()  # by the key of their first result, in order
    for node in wiring.nodes:
        for position, tensor in reversed(list(enumerate(node.operands))) if _can_follow(node) else ():
            before = nodes.get(tensor.key)
            if before and before.op.name in _PRODUCTS and len(wiring.consumers(tensor)) == 1:
                node = _joined(nodes.pop(tensor.key), node, position)
                break
        nodes[node.outputs[0].key] = node
    result = copy.copy(graph)
    result.nodes = list(nodes.values())
    return result
