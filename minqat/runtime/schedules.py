"""The schedules that a plan keeps, one for each shape that it has met, and the memory that they share."""

from __future__ import annotations

from minqat.core.device import Buffer
from minqat.runtime.backend import Backend
from minqat.runtime.layout import Layout
from minqat.runtime.ranks import Ranks
from minqat.runtime.schedule import Schedule

_ALWAYS_KEPT = 8
_KEPT_BYTES = 512 << 20  # that more schedules may hold besides their arena
_NODE_BYTES = 4096  # about what Python needs for a node


class Schedules:
    """Calls take turns, and leave nothing in their arena. So one block serves all, and keeping many is cheap."""

    def __init__(self, max_memory: int | None) -> None:
        self._max_memory = max_memory
        self._block: Buffer | None = None
        self._kept: dict[object, Schedule] = {}  # the latest used is last
        self._own_bytes: dict[object, int] = {}

    def get(self, key: object) -> Schedule | None:
        if (schedule := self._kept.pop(key, None)) is not None:
            self._kept[key] = schedule
        return schedule

    def keep_only(self, key: object) -> None:
        self._kept = {key: self._kept[key]} if key in self._kept else {}

    def bind(self, key: object, layout: Layout, backend: Backend, workers: int, ranks: Ranks) -> Schedule:
        schedule = self._kept[key] = Schedule(
            layout, backend, self._room(layout.nbytes(workers), backend), workers, ranks
        )
        # A kernel's scratch is at most a rearranged copy of one weight.
        scratch = max((leaf.spec.nbytes for leaf in layout.graph.leaves()), default=0)
        self._own_bytes[key] = workers * scratch + _NODE_BYTES * len(layout.graph.nodes)
        self._own_bytes = {each: self._own_bytes[each] for each in self._kept}
        while len(self._kept) > _ALWAYS_KEPT and sum(self._own_bytes.values()) > _KEPT_BYTES:
            oldest = next(iter(self._kept))
            del self._kept[oldest], self._own_bytes[oldest]
        return schedule

    def _room(self, nbytes: int, backend: Backend) -> Buffer:
        if self._block is not None and nbytes > self._block.nbytes:
            # Earlier schedules keep the block that they have. Growing by half bounds the sum of all blocks.
            nbytes, self._block = max(nbytes, self._block.nbytes * 3 // 2), None
            if self._max_memory is not None:  # the limit is for all shapes together
                nbytes, self._kept = min(nbytes, self._max_memory), {}
        if self._block is None:
            self._block = backend.allocate(nbytes)
        return self._block
