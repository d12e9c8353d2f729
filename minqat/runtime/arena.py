"""Give each tensor of a graph a place in one block of memory, reusing the places of dead ones."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Iterable, Sequence

from minqat.core.tape import Node
from minqat.core.tensor import Tensor
from minqat.runtime.backend import ALIGNMENT


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def shares_input(node: Node) -> bool:
    """Whether the node's output is its input's memory, with nothing to run."""
    return node.op.builtin is not None


class _Heap:
    """The free gaps of a block that grows as it must. They are kept sorted, so that a deep model plans quickly."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._by_start: list[tuple[int, int]] = []  # (start, stop), with neighbours joined
        self._by_size: list[tuple[int, int]] = []  # (size, start)
        self._freed: deque[tuple[int, int]] = deque(maxlen=8)

    def take(self, size: int) -> int:
        start = self._choose(size) if size else 0
        if size and (gap := self._gap_at(start)):
            self._remove(*gap)
            self._add(gap[0], start)
            self._add(start + size, gap[1])
        self.nbytes = max(self.nbytes, start + size)
        return start

    def _choose(self, size: int) -> int:
        # A place of this size that was freed a moment ago is likely in cache. Otherwise take the best fit.
        for start, stop in reversed(self._freed):
            if stop - start == size and (gap := self._gap_at(start)) and stop <= gap[1]:
                return start
        if (best := bisect.bisect_left(self._by_size, (size, 0))) < len(self._by_size):
            return self._by_size[best][1]
        last = self._gap_at(self.nbytes - 1)
        return last[0] if last else self.nbytes

    def free(self, start: int, stop: int) -> None:
        if start == stop:
            return
        self._freed.append((start, stop))
        for gap in filter(None, (self._gap_at(start - 1), self._gap_at(stop))):
            self._remove(*gap)
            start, stop = min(start, gap[0]), max(stop, gap[1])
        self._add(start, stop)

    def _gap_at(self, offset: int) -> tuple[int, int] | None:
        index = bisect.bisect_left(self._by_start, (offset + 1, 0)) - 1
        return self._by_start[index] if index >= 0 and offset < self._by_start[index][1] else None

    def _add(self, start: int, stop: int) -> None:
        if start < stop:
            bisect.insort(self._by_start, (start, stop))
            bisect.insort(self._by_size, (stop - start, start))

    def _remove(self, start: int, stop: int) -> None:
        del self._by_start[bisect.bisect_left(self._by_start, (start, stop))]
        del self._by_size[bisect.bisect_left(self._by_size, (stop - start, start))]


class Arena:
    """The offsets of the tensors that `nodes` make, and of `inputs`. `kept` tensors outlive the nodes.

    Sharing a place forces an order on two ops. So that a GPU may run small ops together, tensors below
    `smallest_reused` bytes share with none.
    """

    def __init__(
        self, nodes: Sequence[Node], inputs: Sequence[Tensor], kept: Iterable[Tensor], smallest_reused: int = 0
    ) -> None:
        self.offsets: dict[object, int] = {}
        self._heap = _Heap(0)
        self._live: dict[object, tuple[int, int]] = {}  # (start, stop) by owner
        for node in nodes:
            for output in () if shares_input(node) or node.op.updates else node.outputs:
                if output.spec.nbytes < smallest_reused:
                    self.offsets[output.key] = self._heap.take(aligned(output.spec.nbytes))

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
                    self._heap.free(*self._live.pop(key))
        self.nbytes = self._heap.nbytes

    def _place(self, tensor: Tensor) -> None:
        if tensor.key not in self.offsets:
            size = aligned(tensor.spec.nbytes)
            start = self.offsets[tensor.key] = self._heap.take(size)
            self._live[tensor.key] = start, start + size
