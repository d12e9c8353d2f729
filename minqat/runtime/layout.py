"""When each node of a micro-batch's graph runs, and where its outputs lie. Nothing is allocated here.

The nodes fall into three phases. Those that do not depend on the batch run once, *before*: quantizing the
weights. The *body* runs for each micro-batch. An `all_reduce` node adds up, or takes the maximum of, what the
micro-batches give it, and whatever uses such a *total* runs once, *after*. If the batch is not split, all is body.
"""

from __future__ import annotations

from collections.abc import Sequence

from minqat.core.errors import MinqatError
from minqat.core.graph import Graph
from minqat.core.rules import Builtin
from minqat.core.tape import Node
from minqat.runtime.arena import Arena, aligned


def _reduces(node: Node) -> bool:
    return node.op.builtin is Builtin.ALL_REDUCE


class Layout:
    def __init__(self, graph: Graph, split: bool, smallest_reused: int = 0) -> None:
        self.graph = graph
        self.before: list[Node] = []
        self.body: list[Node] = []
        self.after: list[Node] = []
        from_totals: set[object] = set()
        for node in graph.needed():
            follows_total = any(tensor.key in from_totals for tensor in node.operands)
            batched = any(map(graph.is_batched, node.operands))
            if split and follows_total and batched:
                raise MinqatError(f"{node.name} needs the whole batch at once, so it cannot be split.")
            if follows_total or (batched and _reduces(node)):
                from_totals.update(output.key for output in node.outputs)
            phase = self.body if batched or not split else self.after if follows_total else self.before
            (self.after if split and node.op.updates else phase).append(node)
        self.body = _reducing_early(self.body) if split else self.body
        self.reductions = [node for node in self.body if split and _reduces(node)]

        read_by_body = [tensor for node in self.body for tensor in node.operands]
        self.shared = Arena(self.before + self.after, [], read_by_body + graph.results(), smallest_reused)
        # A reduction copies a tensor out at once, so its place in the arena is not kept.
        totals = {node.outputs[0].key for node in self.reductions}
        kept = [tensor for tensor in graph.results() if tensor.key not in totals]
        self.private = Arena(self.body, graph.inputs, kept, smallest_reused)
        self.worker_bytes = self.private.nbytes + sum(aligned(node[0].spec.nbytes) for node in self.reductions)

    def nbytes(self, workers: int) -> int:
        return self.shared.nbytes + workers * self.worker_bytes


def _reducing_early(nodes: Sequence[Node]) -> list[Node]:
    """Each `all_reduce` straight after the node that feeds it, while that tensor is still in cache."""
    made = {output.key: position for position, node in enumerate(nodes) for output in node.outputs}
    return sorted(nodes, key=lambda node: made.get((node[0] if _reduces(node) else node.outputs[0]).key, -1))
