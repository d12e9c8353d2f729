"""The `cpu` device: Numba kernels, replayed from a table of their addresses and arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from minqat.core.graph import Graph
from minqat.core.op import Array
from minqat.integer.network import Network
from minqat.kernels.cpu import (
    attention,
    batch_norm,
    conv,
    dense,
    dynamic,
    elementwise,
    formats,
    fusion,
    gru,
    integer,
    lstm,
    movement,
    normalize,
    pooling,
    ranges,
    rounding,
    take,
    training,
)
from minqat.kernels.cpu.integer.network import NetworkRunner
from minqat.kernels.cpu.program import Program
from minqat.runtime.backend import Backend, Call, NativeRunner
from minqat.runtime.ranks import Ranks
from minqat.runtime.threads import run_together
from minqat.runtime.transposes import without_transposes

__all__ = [
    "attention",
    "batch_norm",
    "conv",
    "dense",
    "dynamic",
    "elementwise",
    "formats",
    "fusion",
    "gru",
    "integer",
    "lstm",
    "movement",
    "normalize",
    "pooling",
    "ranges",
    "rounding",
    "take",
    "training",
]

_WORTH_THREADS = 2**21  # values


class CpuBackend(Backend):
    cache_bytes = 2 << 20  # about a core's second cache. The last level is shared, and much slower
    threaded = True

    def run(self, call: Call) -> None:
        """Threads share an eager call that is long enough to be worth waking them for."""
        if call.outputs[0].size < _WORTH_THREADS or call.op.name not in rounding.DIVISIBLE:
            return super().run(call)
        pieces = rounding.DIVISIBLE[call.op.name](call, Ranks().threads())
        return run_together(*[self.bind([piece]) for piece in pieces])

    def rearranged(self, graph: Graph) -> Graph:
        return fusion.fused(without_transposes(graph))

    def native_runner(self, network: Network, limits: dict[int, Array], threads: int | None) -> NativeRunner:
        return NetworkRunner(network, limits, threads)

    def bind(self, calls: Sequence[Call]) -> Callable[[], None]:
        program = Program()
        for call in calls:
            program.launch(call)
        return program.link()
