"""Plans: capture a function once for each shape, then replay it with no Python between the kernels."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.device import CPU, Device, backend
from minqat.core.errors import MinqatError
from minqat.core.graph import Graph, capture
from minqat.core.op import Array, Spec
from minqat.core.tape import Node
from minqat.core.tensor import held_as
from minqat.runtime.batch_axis import mixing_node
from minqat.runtime.memory import Split, parse_bytes, spelled
from minqat.runtime.ranks import join
from minqat.runtime.schedule import Layout, Schedule

_KEPT_SCHEDULES = 8  # each holds an arena
_WORK_PER_WEIGHT = 8  # each micro-batch reads all the weights, so its own tensors should be this many times theirs
_RETRYING = "Out of memory on %s. The batch of %d now runs %d at a time (threads: %d). Only rounding changes."

log = logging.getLogger("minqat.memory")  # a logger of its own, because every rank speaks for itself


def _as_batch(batch: Sequence[ArrayLike]) -> list[Array]:
    arrays = [np.asarray(array) for array in batch]
    if not arrays or not all(array.ndim and len(array) == len(arrays[0]) > 0 for array in arrays):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise MinqatError(f"Inputs must share a batch axis that is not empty, but their shapes are {shapes}.")
    return arrays


class Plan:
    """A function of a batch, replayed over equal micro-batches: NumPy in, NumPy out.

    Every input and output has the batch on axis 0. `micro_batch` is an upper limit, and by default is
    chosen to fit the cache; a function that mixes samples is not split.
    `threads` defaults to all cores. Calls from several threads take turns.

    Micro-batches are made smaller until the plan's memory is within `max_memory`, such as "2GB", and again if an
    allocation fails. With `mpi`, every rank is given the whole batch, runs its share, and returns that share's outputs.
    """

    split: Split | None = None  # that of the latest call
    _returns_mean = False

    def __init__(
        self,
        function: Callable[..., Any],
        device: str | Device | None = None,
        *,
        micro_batch: int | None = None,
        threads: int | None = None,
        max_memory: int | str | None = None,
        mpi: bool = False,
    ) -> None:
        for name, value in (("micro_batch", micro_batch), ("threads", threads)):
            if value is not None and value < 1:
                raise MinqatError(f"{name} must be at least 1, not {value}.")
        self._function, self._device, self._ranks = function, device, join(mpi)
        self._micro_batch, self._threads = micro_batch, threads or self._ranks.threads()
        self._max_memory = None if max_memory is None else parse_bytes(max_memory)
        self._splits: dict[tuple[Spec, ...], Split] = {}
        self._schedules: dict[tuple[Spec, ...], Schedule] = {}
        self._lock = threading.Lock()

    @property
    def device(self) -> Device:
        """The given device, or else that of the module being replayed."""
        return Device.parse(self._device or getattr(self._function, "device", CPU))

    def __call__(self, *batch: ArrayLike) -> Any:
        arrays = _as_batch(batch)
        with self._lock:
            schedule, outputs = self._run([self._ranks.share(array) for array in arrays])
            self._check(arrays, outputs)
            schedule.deliver_reports()
        return tuple(outputs) if schedule.graph.returns_tuple else outputs[0]

    def nbytes(self, *batch: ArrayLike) -> int:
        """The working memory that a call on this batch would take. Nothing is allocated."""
        specs = tuple(self._spec(self._ranks.share(array)) for array in _as_batch(batch))
        return self._nbytes(specs, self._split_for(specs))

    def release(self) -> None:
        """Give the memory back. The next call takes it again, with the same split."""
        self._schedules.clear()

    def _check(self, batch: Sequence[Array], outputs: Sequence[Array]) -> None:
        """A subclass may refuse a step here, before any observer has learned from it."""

    def _run(self, arrays: Sequence[Array]) -> tuple[Schedule, list[Array]]:
        """A step that runs out of memory has changed nothing, so it can be tried again in smaller pieces."""
        specs = tuple(self._spec(array) for array in arrays)
        if specs in self._schedules and self._schedules[specs].is_stale():  # perhaps on another device now
            del self._schedules[specs], self._splits[specs]
        while True:
            self.split, schedule = self._split_for(specs), None
            try:
                schedule = self._schedule(specs, self.split)
                return schedule, schedule.run(arrays)
            except MemoryError:
                if schedule is not None and self._ranks.size > 1:
                    raise  # the other ranks may have had this one's share already
            schedule = None
            self.release()
            self._splits[specs] = self._smaller(specs, self.split, "which could not be allocated")
            log.warning(_RETRYING, self.device, len(arrays[0]) * self._ranks.size, *self._splits[specs])

    def _schedule(self, specs: tuple[Spec, ...], split: Split) -> Schedule:
        schedule = self._schedules.pop(specs, None)
        if schedule is None:
            if self._max_memory is not None:
                self.release()  # the limit is for all shapes together
            count = specs[0].shape[0] // split.micro_batch
            graph = self._capture(specs, count)
            schedule = Schedule(graph, backend(self.device), count, min(split.threads, count), self._ranks)
        self._schedules[specs] = schedule
        if len(self._schedules) > _KEPT_SCHEDULES:
            del self._schedules[next(iter(self._schedules))]
        return schedule

    def _split_for(self, specs: tuple[Spec, ...]) -> Split:
        """At first the fastest one, or else the largest within `max_memory`."""
        if specs in self._splits:
            return self._splits[specs]
        threads = self._threads if backend(self.device).threaded else 1
        if self._ranks.size > 1 and (mixer := self._mixer(specs)):
            raise MinqatError(f"{mixer.name} mixes samples, so the batch cannot be shared among ranks.")
        split = Split(self._choose_micro_batch(specs, threads), threads)
        while self._max_memory is not None and self._nbytes(specs, split) > self._max_memory:
            split = self._smaller(specs, split, f"but max_memory is {spelled(self._max_memory)}")
        return self._splits.setdefault(specs, split)

    def _smaller(self, specs: Sequence[Spec], split: Split, obstacle: str) -> Split:
        smaller = split.smaller(specs[0].shape[0])
        mixer = smaller and self._mixer(specs)
        if smaller is None or mixer is not None:
            what = f"{mixer.name} mixes samples, and the whole batch" if mixer else "One sample at a time"
            needed = spelled(self._nbytes(specs, split))
            raise MinqatError(
                f"{what} needs {needed} on {self.device}, {obstacle}. Allow more, or use a smaller model."
            )
        return smaller

    def _mixer(self, specs: Sequence[Spec]) -> Node | None:
        whole = [Spec((spec.shape[0] * self._ranks.size, *spec.shape[1:]), spec.dtype) for spec in specs]
        return mixing_node(capture(self._function, whole, self.device), self._returns_mean)

    def _nbytes(self, specs: Sequence[Spec], split: Split) -> int:
        count = specs[0].shape[0] // split.micro_batch
        layout = Layout(self._capture(specs, count), count * self._ranks.size > 1, backend(self.device).smallest_reused)
        return layout.nbytes(min(split.threads, count))

    def _spec(self, array: Array) -> Spec:
        return Spec(array.shape, held_as(array, self.device))

    def _capture(self, specs: Sequence[Spec], count: int) -> Graph:
        """The graph of one of this rank's `count` micro-batches."""
        pieces = [Spec((spec.shape[0] // count, *spec.shape[1:]), spec.dtype) for spec in specs]
        return capture(lambda *inputs: self._trace(inputs, count * self._ranks.size), pieces, self.device)

    def _trace(self, inputs: Sequence[Any], count: int) -> Any:
        return self._function(*inputs)

    def _choose_micro_batch(self, specs: Sequence[Spec], threads: int) -> int:
        batch, cache_bytes = specs[0].shape[0], backend(self.device).cache_bytes
        divisors = [size for size in range(1, batch + 1) if batch % size == 0]
        if batch == 1 or (self._micro_batch is None and cache_bytes is None):
            return batch
        mixer = self._mixer(specs)
        if self._micro_batch is not None:
            if mixer is not None and self._micro_batch < batch:
                raise MinqatError(f"{mixer.name} mixes samples, so the batch cannot be split into micro-batches.")
            return max(size for size in divisors if size <= self._micro_batch)
        assert cache_bytes is not None
        graph = self._capture(specs, 1)
        whole = Layout(graph, split=False).private.nbytes
        if mixer is not None or whole <= cache_bytes // 8:  # the latter is too little work to wake a thread for
            return batch
        weights = sum(
            {
                t.key: t.spec.nbytes
                for node in graph.nodes
                for t in node.operands
                if t.requires_grad and t.node is None
            }.values()
        )
        ideal = min(batch * max(cache_bytes, _WORK_PER_WEIGHT * weights) / whole, batch / threads)
        return min(divisors, key=lambda size: abs(math.log(size / ideal)))
