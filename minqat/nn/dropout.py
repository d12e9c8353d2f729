"""Dropout, whose masks are a function of a seed and a count, so that a graph can replay them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.core.reports import MICRO_BATCH, Seed, Summaries, report
from minqat.core.tape import Node, context
from minqat.core.tensor import State, Tensor, call
from minqat.nn.module import Module
from minqat.nn.random import generator


class _Stream(Seed):
    """(seed, draws so far). Eager code adds each draw at once, and a graph adds all of its draws after a replay."""

    listening = False  # it reports only to have its draws counted
    advancing = True

    def update(self, calls: Sequence[Summaries]) -> None:
        self.data[1:] += self.advancing * len(calls)

    def pending_draws(self) -> int:
        """Those that the graph being captured has made, and that `data` will not hold yet when it is replayed."""
        return context.graph.report_counts[id(self)] if context.graph else 0


class Dropout(Module):
    def __init__(self, rate: float = 0.5) -> None:
        if not 0 <= rate < 1:
            raise MinqatError(f"The dropout rate must be at least 0 and below 1, not {rate}.")
        self._rate, self._live_rate = rate, State(rate)
        self._stream = _Stream([int(generator().integers(2**31)), 0], np.int32)

    def forward(self, x: Tensor) -> Tensor:
        if not self._rate:
            return x
        y = call("dropout", x, self._live_rate, self._stream, MICRO_BATCH, draw=self._stream.pending_draws())
        report(self._stream)
        return y

    def _set_switches(self) -> None:
        self._live_rate.switch(self._rate if self.training else 0)
        self._stream.advancing = self.training

    def _extra_state(self) -> dict[str, Array]:
        return {"stream": self._stream.data}

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        self._stream.assign(state["stream"])


def with_new_mask(node: Node) -> Node:
    """A graph's node, to be replayed into another graph. That may have replayed it before, with the mask it names."""
    streams = [tensor for tensor in node.inputs if isinstance(tensor, _Stream)]
    if not streams:
        return node
    return dataclasses.replace(node, attrs={"draw": node.attrs["draw"] + streams[0].pending_draws()})
