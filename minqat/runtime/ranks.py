"""The processes that share a batch: the ranks of an MPI job, or this process alone."""

from __future__ import annotations

import functools
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array

Value = TypeVar("Value")
_PATIENCE = 5.0  # seconds that a failed rank waits for the others to fail too


def launched() -> int:
    """How many processes the `mpiexec` of MPICH or of Open MPI started, or 1."""
    return int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)


class Ranks:
    """One process alone. In a job, every rank must make the same calls in the same order."""

    rank, size = 0, 1
    _on_this_machine = 1

    def threads(self) -> int:
        """This process's share of the cores."""
        cores = os.cpu_count() or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
        return max(1, min(allowed, cores // self._on_this_machine))

    def share(self, array: Array) -> Array:
        """This rank's samples of a batch."""
        if len(array) % self.size:
            raise MinqatError(
                f"A batch of {len(array)} cannot be shared equally among {self.size} ranks. "
                f"Choose a multiple, such as {-(-len(array) // self.size) * self.size}."
            )
        return array.reshape(self.size, len(array) // self.size, *array.shape[1:])[self.rank]

    def all_reduce(self, total: Array, how: str) -> Array:
        """The ranks' arrays, combined by "add" or "maximum", with the same bits on each."""
        return total

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value."""
        return [value]

    def on_first(self, function: Callable[[], Value]) -> Value:
        """Call the function on rank 0 alone. Every rank gets its result, or its refusal."""
        return function()

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that no rank is left waiting in when another fails. In it, rank 0 speaks for all."""
        yield


class _MpiRanks(Ranks):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError):  # the latter when mpi4py finds no MPI library
            raise MinqatError(
                "Training on several ranks needs mpi4py and an MPI library. Install them with: "
                "pip install 'minqat[mpi]' mpich"
            ) from None
        self._world, self._failures = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        self._abort = MPI.COMM_WORLD.Abort
        self.rank, self.size = self._world.rank, self._world.size
        if self.size < launched():  # each would think itself rank 0
            raise MinqatError("This mpiexec belongs to another MPI library than the one mpi4py loaded. Use that one's.")
        self._on_this_machine = self._world.Split_type(MPI.COMM_TYPE_SHARED).size

    def all_reduce(self, total: Array, how: str) -> Array:
        if how == "maximum":  # MPI's own may drop a NaN
            return np.max(self.gather(total), 0)
        # Allreduce does not promise every rank the same rounding.
        pooled = np.empty_like(total)
        self._world.Reduce(total, pooled)
        self._world.Bcast(pooled)
        return pooled

    def gather(self, value: Value) -> list[Value]:
        return self._world.allgather(value)

    def on_first(self, function: Callable[[], Value]) -> Value:
        try:
            result = function() if self.rank == 0 else None
        except MinqatError as error:
            self._world.bcast(error)
            raise
        if isinstance(shared := self._world.bcast(result), MinqatError):
            raise shared
        return shared

    @contextmanager
    def together(self) -> Iterator[None]:
        def speaks(_: logging.LogRecord) -> bool:
            return self.rank == 0

        (log := logging.getLogger("minqat")).addFilter(speaks)
        try:
            yield
            self._world.Barrier()
        except BaseException as error:
            if not self._all_have_failed():
                known = isinstance(error, MinqatError)
                cause = str(error) if known else traceback.format_exc()
                print(f"Error on rank {self.rank}, which ends the job: {cause}", file=sys.stderr, flush=True)
                time.sleep(0.2)  # an abort can overtake the message on its way through mpiexec
                self._abort(2 if known else 1)
            raise
        finally:
            log.removeFilter(speaks)

    def _all_have_failed(self) -> bool:
        """As they do on a bad flag or a signal. Each may then raise, because none is waiting for another."""
        arrived, deadline = self._failures.Ibarrier(), time.monotonic() + _PATIENCE
        while not arrived.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True


@functools.cache
def join(mpi: bool) -> Ranks:
    return _MpiRanks() if mpi else Ranks()
