"""How a forward pass changes state on the host, such as an observer's range, in a way that a graph can replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from minqat.core.op import Array
from minqat.core.tape import context
from minqat.core.tensor import State, Tensor

Summaries: TypeAlias = Sequence[Array]  # the small results that one call reports


class Listener(Protocol):
    """Something that changes once for each step."""

    @property
    def listening(self) -> bool:
        """Whether the next update wants its summaries. Otherwise they are empty, which saves copying them."""

    def update(self, calls: Sequence[Summaries]) -> None:
        """Take in a step, which may have called the listener's module several times."""


class Report(NamedTuple):
    listener: Listener
    summaries: tuple[Tensor, ...]


def report(listener: Listener, *summaries: Tensor) -> None:
    """Update a listener now or, in a graph, after each replay. So a step sees the state it began with."""
    if context.graph is None:
        listener.update([[summary.numpy() for summary in summaries if listener.listening]])
    else:
        context.graph.reports.append(Report(listener, summaries))
        context.graph.report_counts[id(listener)] += 1


def deliver(steps: Sequence[tuple[Listener, Sequence[Summaries]]]) -> None:
    """Update listeners after a replay, each with the summaries of its calls.

    Those that share a function `take_jointly` first go to it together. It returns the ones whose summaries it has
    taken in, and their update then gets none.
    """
    together: dict[Callable[..., Sequence[Listener]], list[tuple[Listener, Sequence[Summaries]]]] = {}
    for listener, calls in steps:
        if calls[0] and (take := getattr(listener, "take_jointly", None)):
            together.setdefault(take, []).append((listener, calls))
    taken = {id(listener) for take, group in together.items() for listener in take(group)}
    for listener, calls in steps:
        listener.update([()] * len(calls) if id(listener) in taken else calls)


def depends_on(what: str, read: Callable[[], object]) -> None:
    """Say that Python has just looked at such state. A graph being captured holds only while `read` gives the same."""
    if context.graph is not None:
        context.graph.reads.append((what, read))


class Seed(State):
    """One value is as good as another, so two graphs that differ only in a seed do the same thing."""


class _MicroBatch(State):
    def __init__(self) -> None:
        super().__init__([0], np.int32)
        self.key = "micro-batch"  # the same in every copy of a graph

    def __deepcopy__(self, memo: object) -> _MicroBatch:
        return self

    def __reduce__(self) -> str:
        return "MICRO_BATCH"


# Which micro-batch of the step is running. It is 0 in eager code, and a plan puts the true one in its place.
MICRO_BATCH = _MicroBatch()
