"""Turn a graph of one micro-batch into kernel calls that process a whole batch.

The nodes fall into three phases. Those that do not depend on the batch run once, *before*: quantizing the
weights. The *body* runs for each micro-batch, on one of several workers. A `all_reduce` node adds up, or takes
the maximum of, what the micro-batches give it, and whatever uses its result runs once, *after*.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from minqat.core.device import Backend, Buffer, Call
from minqat.core.errors import MinqatError
from minqat.core.graph import MICRO_BATCH, Graph
from minqat.core.op import OPS, Array, Spec
from minqat.core.tape import Node
from minqat.core.tensor import Tensor
from minqat.runtime.arena import Arena, aligned, shares_input
from minqat.runtime.ranks import Ranks

Buffers = dict[object, Buffer]
_POOL_START = {"add": 0.0, "maximum": -np.inf}


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="minqat")


def submit(function: Callable[..., None], *arguments: object) -> Future[None]:
    try:
        return _threads(os.getpid()).submit(function, *arguments)
    except RuntimeError as error:  # there is no room for another thread's stack
        raise MemoryError(error) from None


class Layout:
    """The phases and the memory of a graph, known before anything is allocated."""

    def __init__(self, graph: Graph, split: bool, smallest_reused: int = 0) -> None:
        self.before: list[Node] = []
        self.body: list[Node] = []
        self.after: list[Node] = []
        pooled: set[object] = set()
        for node in graph.needed():
            follows_pool = any(tensor.key in pooled for tensor in node.operands)
            batched = any(graph.is_batched(tensor) for tensor in node.operands)
            if split and follows_pool and batched:
                raise MinqatError(f"{node.name} needs the whole batch at once, so it cannot be split.")
            if follows_pool or (batched and node.op.name == "all_reduce"):
                pooled.update(output.key for output in node.outputs)
            phase = self.body if batched or not split else self.after if follows_pool else self.before
            (self.after if split and node.op.updates else phase).append(node)
        self.body = _pooling_early(self.body) if split else self.body
        self.pools = [node for node in self.body if split and node.op.name == "all_reduce"]
        read_by_body = [tensor for node in self.body for tensor in node.operands]
        self.shared = Arena(self.before + self.after, [], read_by_body + graph.results(), smallest_reused)
        # Pooling copies a tensor out at once, so its place in the arena is not kept.
        totals = {node.outputs[0].key for node in self.pools}
        kept = [tensor for tensor in graph.results() if tensor.key not in totals]
        self.private = Arena(self.body, graph.inputs, kept, smallest_reused)
        self.pool_bytes = sum(aligned(node[0].spec.nbytes) for node in self.pools)

    def nbytes(self, workers: int) -> int:
        return self.shared.nbytes + workers * (self.private.nbytes + self.pool_bytes)


def _pooling_early(nodes: Sequence[Node]) -> list[Node]:
    """Each `all_reduce` straight after the node that feeds it, while that tensor is still in cache."""
    made = {output.key: position for position, node in enumerate(nodes) for output in node.outputs}
    return sorted(
        nodes, key=lambda node: made.get((node[0] if node.op.name == "all_reduce" else node.outputs[0]).key, -1)
    )


def _bind_memory(nodes: Sequence[Node], arena: Arena, block: Buffer, buffers: Buffers, backend: Backend) -> list[Call]:
    """The calls for these nodes, adding their outputs to `buffers` on the way."""
    calls = []
    for node in nodes:
        inputs = [None if t is None else buffers.get(t.key, t.data) for t in node.inputs]
        first = node.outputs[0]
        if node.op.name == "all_reduce" and first.key in buffers:
            total = buffers[first.key]
            calls.append(Call(OPS[node.attrs["how"]], [total, inputs[0]], [total], {}))
        elif shares_input(node):
            buffers[first.key] = backend.view(inputs[0], first.spec)
        else:
            outputs = [inputs[index] for index in node.op.updates] or [
                backend.view(block, output.spec, arena.offsets[output.key]) for output in node.outputs
            ]
            buffers.update(zip([output.key for output in node.outputs], outputs))
            calls.append(Call(node.op, inputs, outputs, node.attrs))
    return calls


class _Worker:
    """Runs its share of the micro-batches, in order, in memory of its own."""

    def __init__(self, graph: Graph, layout: Layout, shared: Buffers, backend: Backend) -> None:
        self.backend = backend
        self.number = np.zeros(1, np.int32)
        self.buffers = {**shared, MICRO_BATCH.key: self.number}
        block = backend.allocate(layout.private.nbytes)
        self.inputs = [backend.view(block, t.spec, layout.private.offsets[t.key]) for t in graph.inputs]
        self.buffers.update(zip([tensor.key for tensor in graph.inputs], self.inputs))

        # Totals of one kind lie side by side, so that one call resets or combines them all.
        self.totals: dict[tuple[str, np.dtype], Buffer] = {}
        for how, dtype in dict.fromkeys((node.attrs["how"], node[0].dtype) for node in layout.pools):
            members = [n.outputs[0] for n in layout.pools if (n.attrs["how"], n[0].dtype) == (how, dtype)]
            offsets = np.cumsum([0] + [aligned(total.spec.nbytes) for total in members]).tolist()
            whole = self.totals[how, dtype] = backend.empty(Spec((offsets[-1] // dtype.itemsize,), dtype))
            self.buffers.update((t.key, backend.view(whole, t.spec, at)) for t, at in zip(members, offsets))
        self.body = backend.bind(_bind_memory(layout.body, layout.private, block, self.buffers, backend))

    def run(self, numbers: range, batch: Sequence[Array], gathered: dict[object, Array], first: int) -> None:
        for (how, _), total in self.totals.items():
            self.backend.write(total, np.array(_POOL_START[how]))
        for number in numbers:
            for buffer, array in zip(self.inputs, batch):
                self.backend.write(buffer, array[number])
            self.number[0] = first + number
            self.body()
            for key, output in gathered.items():
                output[number] = self.backend.read(self.buffers[key])


class Schedule:
    """A graph bound to memory and kernels, for `count` micro-batches on `workers` threads of each rank."""

    def __init__(self, graph: Graph, backend: Backend, count: int, workers: int, ranks: Ranks) -> None:
        self.graph, self.backend, self.count, self._ranks = graph, backend, count, ranks
        layout = Layout(graph, count * ranks.size > 1, backend.smallest_reused)
        self.nbytes = layout.nbytes(workers)
        block = backend.allocate(layout.shared.nbytes)
        shared: Buffers = {}
        self._before = backend.bind(_bind_memory(layout.before, layout.shared, block, shared, backend))
        self._workers = [_Worker(graph, layout, shared, backend) for _ in range(workers)]
        first, *others = self._workers
        self._buffers = first.buffers
        # Always in the workers' order, so that the same split gives the same bits.
        combine = [
            Call(OPS[kind[0]], [total, other.totals[kind]], [total], {})
            for other in others
            for kind, total in first.totals.items()
        ]
        after = _bind_memory(layout.after, layout.shared, block, self._buffers, backend)
        self._combine = backend.bind(combine) if ranks.size > 1 else None  # the ranks' totals meet after this
        self._after = backend.bind(after if self._combine else combine + after)
        self._summaries = [t.key for _, summaries in graph.reports for t in summaries if t.key in self._buffers]
        self._read_summaries = backend.reader([self._buffers[key] for key in self._summaries])
        nodes = graph.needed()
        self._updated = [node[index] for node in nodes for index in node.op.updates]
        made = {output.key for node in nodes for output in node.outputs} | graph.batched
        self._held = [(t, t.data) for node in nodes for t in node.operands if t.key not in made]

    def is_stale(self) -> bool:
        """Whether a parameter has moved to other memory since the calls were bound."""
        return any(tensor.data is not data for tensor, data in self._held)

    def run(self, batch: Sequence[Array]) -> list[Array]:
        """The graph's outputs for a whole batch. Listeners are not yet updated: see `deliver_reports`."""
        graph, workers = self.graph, self._workers
        pieces = [array.reshape(self.count, *tensor.shape) for array, tensor in zip(batch, graph.inputs)]
        gathered = {t.key: np.empty((self.count, *t.shape), t.dtype) for t in graph.outputs if graph.is_batched(t)}
        self._before()
        shares = [range(index, self.count, len(workers)) for index in range(len(workers))]
        first, running = self._ranks.rank * self.count, []
        try:
            for worker, share in zip(workers[1:], shares[1:]):
                running.append(submit(worker.run, share, pieces, gathered, first))
            workers[0].run(shares[0], pieces, gathered, first)
        finally:
            wait(running)  # even on Ctrl-C: the others write into memory that a later call reuses
        for future in running:
            future.result()
        if self._combine:
            self._combine()
            for (how, _), total in workers[0].totals.items():
                self.backend.write(total, self._ranks.all_reduce(self.backend.read(total), how))
        self._after()
        for tensor in self._updated:
            tensor.touch()
        return [
            gathered[t.key].reshape((-1, *t.shape[1:]) if t.ndim else ()) if t.key in gathered else self._read(t)
            for t in graph.outputs
        ]

    def deliver_reports(self) -> None:
        values = functools.cache(lambda: dict(zip(self._summaries, self._read_summaries())))
        for listener, summaries in self.graph.reports:
            wanted = summaries if listener.listening else ()
            listener.update(*[values()[t.key] if t.key in self._buffers else t.numpy() for t in wanted])

    def _read(self, tensor: Tensor) -> Array:
        return self.backend.read(self._buffers[tensor.key]) if tensor.key in self._buffers else tensor.numpy()
