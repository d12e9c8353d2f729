"""Give each tensor of a graph a place in one block of memory, reusing the places of dead ones."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from minqat.core.device import ALIGNMENT
from minqat.core.tape import Node
from minqat.core.tensor import Tensor


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def shares_input(node: Node) -> bool:
    """Whether the node's output is its input's memory, with nothing to run."""
    return node.op.name in ("reshape", "all_reduce")


class Arena:
    """The offsets of the tensors that `nodes` make, and of `inputs`. `kept` tensors outlive the nodes.

    Sharing a place forces an order on two ops. So that a GPU may run small ops together, tensors below
    `smallest_reused` bytes share with none.
    """

    def __init__(
        self, nodes: Sequence[Node], inputs: Sequence[Tensor], kept: Iterable[Tensor], smallest_reused: int = 0
    ) -> None:
        self.nbytes = 0
        self.offsets: dict[object, int] = {}
        for node in nodes:
            for output in () if shares_input(node) or node.op.updates else node.outputs:
                if output.spec.nbytes < smallest_reused:
                    self.offsets[output.key], self.nbytes = self.nbytes, self.nbytes + aligned(output.spec.nbytes)
        self._live: dict[object, tuple[int, int]] = {self: (0, self.nbytes)}  # (start, stop) by owner
        self._freed: list[tuple[int, int]] = []

        owners: dict[object, object] = {}
        last_use: dict[object, int] = {}
        for position, node in enumerate(nodes):
            if shares_input(node):
                owners[node.outputs[0].key] = owners.get(node[0].key, node[0].key)
            last_use.update((owners.get(t.key, t.key), position) for t in (*node.operands, *node.outputs))
        last_use.update((owners.get(tensor.key, tensor.key), len(nodes)) for tensor in kept)

        for tensor in inputs:
            self._place(tensor)
        for position, node in enumerate(nodes):
            if shares_input(node) or node.op.updates:
                continue
            read = [owners.get(tensor.key, tensor.key) for tensor in node.operands]
            dying = [key for key in read if last_use[key] == position and key in self._live]
            first, *others = node.outputs
            if node.op.overwrites and dying[:1] == read[:1] and node[0].spec == first.spec:
                self._live[first.key] = self._live.pop(read[0])  # already in cache, too
                self.offsets[first.key] = self._live[first.key][0]
            else:
                self._place(first)
            for output in others:
                self._place(output)
            for key in dying + [out.key for out in node.outputs if last_use[out.key] == position]:
                if key in self._live:
                    self._freed.append(self._live.pop(key))

    def _place(self, tensor: Tensor) -> None:
        if tensor.key in self.offsets:
            return
        size = aligned(tensor.spec.nbytes)
        gaps, start = [], 0
        for begin, end in sorted(self._live.values()):
            gaps.append((start, begin))
            start = end
        gaps = [gap for gap in (*gaps, (start, self.nbytes)) if gap[1] - gap[0] >= size]
        # A place of this size that was freed a moment ago is likely in cache. Otherwise take the best fit.
        warm = (
            begin
            for begin, end in reversed(self._freed[-8:])
            if end - begin == size and any(low <= begin and end <= high for low, high in gaps)
        )
        offset = next(warm, min(gaps, key=lambda gap: gap[1] - gap[0])[0] if gaps else start)
        self._live[tensor.key], self.offsets[tensor.key] = (offset, offset + size), offset
        self.nbytes = max(self.nbytes, offset + size)
