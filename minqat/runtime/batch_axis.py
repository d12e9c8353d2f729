"""Whether a function can run on micro-batches: only if no sample's result depends on another sample."""

from __future__ import annotations

from minqat.core.graph import Graph
from minqat.core.tape import Node

_BROADCASTING = ("add", "subtract", "multiply", "divide")


def mixing_node(graph: Graph, returns_mean: bool) -> Node | None:
    """The first node that mixes samples, if any.

    With `returns_mean`, a mean over the batch is allowed, as long as all that follows it is linear: the mean
    of the micro-batches' results is then the result for the whole batch.
    """
    means: set[object] = set()
    for node in graph.needed(graph.outputs):
        batched = [tensor for tensor in node.operands if graph.is_batched(tensor)]
        averaged = [tensor for tensor in batched if tensor.key in means]
        if averaged:
            scaled = node.op.name == "multiply" or (node.op.name == "divide" and averaged[0] is node[0])
            linear = node.op.name in ("add", "subtract", "reshape", "sum") or (scaled and len(batched) == 1)
            if not linear or len(averaged) < len(batched):
                return node
            means.add(node.outputs[0].key)
        elif batched and _crosses_batch_axis(node, graph):
            if not (returns_mean and node.attrs.get("mean")):
                return node
            means.add(node.outputs[0].key)
    return None


def _crosses_batch_axis(node: Node, graph: Graph) -> bool:
    name, result, role = node.op.name, node.outputs[0], node.op.role
    if name in _BROADCASTING:
        return any(graph.is_batched(tensor) and tensor.ndim < result.ndim for tensor in node.operands)
    if name == "reshape":
        return not result.ndim or result.shape[0] % graph.inputs[0].shape[0] != 0
    if name == "sum":
        return 0 in node.attrs["axes"]
    if name == "transpose":
        return node.attrs["axes"][0] != 0
    if name == "batch_norm":  # in eval mode too: the mode is a switch, which may change between replays
        return True
    if name == "softmax":
        return result.ndim == 1
    if role is not None and role.weight is not None:
        return graph.is_batched(node[role.weight])
    return name in ("slice", "concat") and node.attrs["axis"] == 0
