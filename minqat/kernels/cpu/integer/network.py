"""Run an integer network from real numbers to real numbers in one call of native code.

Codes are held as narrowly as their grids allow, and the ops after a product are fused into it.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.device import NUMPY
from minqat.core.graph import Graph
from minqat.core.op import Array, Spec
from minqat.formats.qparams import QParams
from minqat.integer.network import Network
from minqat.kernels.cpu.integer.codes import BYTE, as_stored, narrowest_storage
from minqat.kernels.cpu.integer.fusion import fused
from minqat.kernels.cpu.integer.tabulation import tabulated
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Codes, Floats, Ints, Longs, convert, load, splat, store, total
from minqat.kernels.cpu.program import Program
from minqat.kernels.formulas import ZERO
from minqat.kernels.primitives import LANES, maximum, minimum, rint, where
from minqat.runtime.arena import Arena
from minqat.runtime.ranks import Ranks
from minqat.runtime.schedule import bind_memory
from minqat.runtime.threads import run_together

_MOST_SAMPLES = 256  # at a time
_CACHE_BYTES = 256 << 10  # that the values of those samples should fit in, unless the weights are larger still
_SPARE_BYTES = 1 << 16  # after the arena, so that a product that reads past its input need not copy it
_WORK_A_THREAD = 1 << 24  # products


@Kernel
def _quantize(x: Floats, grids: Floats, y: Codes, faults: Longs, rows: int, groups: int, width: int) -> None:
    """`grids` has a scale, a zero point, and the lowest and the highest code for each group."""
    poison = splat(ZERO)
    for row in range(rows * groups):
        at = 4 * (row % groups)
        scale, zero_point, low, high = grids[at], grids[at + 1], grids[at + 2], grids[at + 3]
        for i in range(0, width, LANES):
            values = load(x, row * width + i, width - i)
            poison = where(values != values, values, poison)
            codes = minimum(maximum(rint(values / scale) + zero_point, low), high)  # and NaN becomes the lowest
            store(y, row * width + i, convert(convert(codes, np.int32), y), width - i)
    faults[0] += total(poison) != ZERO


@Kernel
def _take_indices(x: Longs, limits: Longs, y: Ints, faults: Longs, batch: int, size: int) -> None:
    strays = 0
    for sample in range(batch):
        for i in range(size):
            index = x[sample * size + i]
            strays += (index < 0) | (index >= limits[i])
            y[sample * size + i] = index
    faults[0] += strays


@Kernel
def _dequantize(x: Codes, grids: Floats, y: Floats, rows: int, groups: int, width: int) -> None:
    for row in range(rows * groups):
        scale, zero_point = grids[4 * (row % groups)], grids[4 * (row % groups) + 1]
        for i in range(0, width, LANES):
            codes = convert(convert(load(x, row * width + i, width - i), np.int32), np.float32)
            store(y, row * width + i, (codes - zero_point) * scale, width - i)


def _by_group(grid: QParams, codes: Array) -> tuple[Array, tuple[int, int, int]]:
    """The grids of `_quantize`, and the array's rows, groups and width."""
    stored, width = as_stored(grid, codes), codes.shape[-1] if grid.groups > 1 else codes.size
    fields = np.column_stack(np.broadcast_arrays(stored.scale, stored.zero_point, stored.lows, stored.qmax))
    return np.array(fields, np.float32, order="C"), (codes.size // (grid.groups * width), grid.groups, width)


def _stored_graph(network: Network, batch: int) -> Graph:
    """The network's graph, with each tensor in the dtype that it is stored in, and with its ops fused."""
    graph, values = network.graph(batch)
    grids = [grid for _, grid in network.values()]
    graph, dtypes = tabulated(graph), dict[object, Any]()  # by key, of all but indices
    leaves = [(value, grid) for value, grid in zip(values, grids) if value.data is not None]
    for tensor, grid in (*zip(graph.inputs, grids), *leaves):
        if grid:
            dtypes[tensor.key] = narrowest_storage(grid)
            if tensor.data is not None and dtypes[tensor.key] == BYTE:
                tensor.data = np.array(tensor.data - grid.qmin, BYTE, order="C")
    for node in graph.nodes:
        for output, name in zip(node.outputs, ("out", "cell_grid")):
            dtypes[output.key] = narrowest_storage(node.attrs[name]) if name in node.attrs else dtypes.get(node[0].key)
    for tensor in (
        *graph.inputs,
        *graph.outputs,
        *(t for node in graph.nodes for t in (*node.operands, *node.outputs)),
    ):
        tensor.spec = Spec(tensor.shape, dtypes.get(tensor.key) or tensor.dtype)
    return fused(graph)


class _Instance:
    """The network bound to memory of its own, for one size of batch."""

    def __init__(self, runner: NetworkRunner, batch: int) -> None:
        network, memory = runner.network, NUMPY.memory
        graph, program = _stored_graph(network, batch), Program(runner.threads, runner.prepared)
        arena, grids = Arena(graph.nodes, graph.inputs, graph.outputs), [grid for _, grid in network.values()]
        block = memory.allocate(arena.nbytes + _SPARE_BYTES)
        buffers = {tensor.key: memory.view(block, tensor.spec, arena.offsets[tensor.key]) for tensor in graph.inputs}
        self.faults = np.zeros(1, np.int64)
        self.inputs = [np.zeros(t.shape, np.float32 if grid else np.int64) for t, grid in zip(graph.inputs, grids)]
        self.outputs = [np.zeros(tensor.shape, np.float32) for tensor in graph.outputs]
        for index, (given, codes, grid) in enumerate(zip(self.inputs, buffers.values(), grids)):
            if grid:
                fields, sizes = _by_group(grid, codes)
                program.add(_quantize, given, fields, codes, self.faults, *sizes)
            else:
                limits = np.ascontiguousarray(runner.limits[index], np.int64)
                program.add(_take_indices, given, limits, codes, self.faults, batch, limits.size)
        for call in bind_memory(graph.nodes, arena, block, buffers, memory):
            program.launch(call)
        for index, tensor, result in zip(network.outputs, graph.outputs, self.outputs):
            codes, grid = buffers[tensor.key] if tensor.data is None else tensor.data, grids[index]
            assert grid is not None
            fields, sizes = _by_group(grid, codes)
            program.add(_dequantize, codes, fields, result, *sizes)
        self.run, self.run_alone = program.link(), program.link(helped=False)


class NetworkRunner:
    """Calls from several threads each take an instance of their own, and share the packed weights."""

    def __init__(self, network: Network, limits: dict[int, Array], threads: int | None) -> None:
        self.network, self.limits, self.threads = network, limits, threads or Ranks().threads()
        self.prepared: dict[object, Any] = {}
        self._idle: dict[int, list[_Instance]] = defaultdict(list)  # by the size of their batch
        self._ports = [(each.shape, "biuf" if each.grid else "biu") for each in network.inputs]
        graph = _stored_graph(network, 1)
        self._shapes = [tensor.shape[1:] for tensor in graph.outputs]
        products = [(node, node.attrs["weight"]) for node in graph.nodes if node.op.name in ("int_linear", "int_conv")]
        self._work = sum(node.outputs[0].size * weight.shape[-1] for node, weight in products)
        self._work += 32 * sum(node.outputs[0].size for node in graph.nodes)
        room = max(_CACHE_BYTES, sum(weight.size for _, weight in products) // 2)
        sample_bytes = Arena(graph.nodes, graph.inputs, graph.outputs).nbytes
        self._piece = 1 << (min(max(room // sample_bytes, 1), _MOST_SAMPLES).bit_length() - 1)

    def __call__(self, arrays: Sequence[Any]) -> list[Array] | None:
        """The outputs, or None unless the inputs are arrays of the right shapes and kinds, with valid values."""
        if len(arrays) != len(self._ports):
            return None
        for array, (shape, kinds) in zip(arrays, self._ports):
            if type(array) is not np.ndarray or array.dtype.kind not in kinds or not array.ndim:
                return None
            if array.shape[1:] != shape or len(array) != len(arrays[0]):
                return None
        batch = len(arrays[0])
        is_one_piece = batch <= self._piece and batch.bit_count() == 1
        if is_one_piece and (batch == 1 or self.threads == 1):
            return self._run(arrays, helped=True)
        return self._in_pieces(arrays)

    def _run(self, arrays: Sequence[Array], helped: bool) -> list[Array] | None:
        idle = self._idle[len(arrays[0])]
        try:
            instance = idle.pop()
        except IndexError:
            instance = None
        instance = instance or _Instance(self, len(arrays[0]))
        for buffer, array in zip(instance.inputs, arrays):
            if array.dtype is buffer.dtype:
                buffer[...] = array
            else:
                with np.errstate(over="ignore"):
                    buffer[...] = array
        (instance.run if helped else instance.run_alone)()
        outputs = None if instance.faults[0] else [output.copy() for output in instance.outputs]
        instance.faults[0] = 0
        idle.append(instance)  # not after an interruption, when helpers may still be at work on it
        return outputs

    def _in_pieces(self, arrays: Sequence[Array]) -> list[Array] | None:
        """Pieces are powers of two, so that a server's batches of every size need few instances."""
        batch = len(arrays[0])
        workers = max(1, min(self.threads, batch, batch * self._work // _WORK_A_THREAD))
        outputs, refused = [np.empty((batch, *shape), np.float32) for shape in self._shapes], list[slice]()

        def run_share(start: int, stop: int) -> None:
            while start < stop and not refused:
                piece = slice(start, start + min(self._piece, 1 << (stop - start).bit_length() - 1))
                if (results := self._run([array[piece] for array in arrays], helped=workers == 1)) is None:
                    refused.append(piece)
                for output, result in zip(outputs, results or ()):
                    output[piece] = result
                start = piece.stop

        edges = [batch * worker // workers for worker in range(workers + 1)]
        run_together(*[functools.partial(run_share, *share) for share in itertools.pairwise(edges)])
        return None if refused else outputs
