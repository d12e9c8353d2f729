"""Capture a function, and know when its graphs no longer describe it."""

from __future__ import annotations

import logging
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

from minqat.core.device import Buffer, Device
from minqat.core.errors import MinqatError
from minqat.core.graph import Graph, capture
from minqat.core.op import Spec
from minqat.core.tensor import Tensor
from minqat.runtime.agreement import disagreement
from minqat.runtime.guards import Guards

log = logging.getLogger("minqat")

_WAY_OUT = "A graph is captured once and replayed, so make such values outside, and pass them in as an input."


class Tracer:
    """A `fixed` function is minqat's own, and is known to read nothing that changes."""

    def __init__(self, function: Callable[..., Any], fixed: bool = False) -> None:
        self.function, self._fixed = function, fixed
        self._guards: Guards | None = None
        self._leaves: dict[object, tuple[Tensor, Buffer, bool]] = {}  # by key: with its memory, and if it learns

    def capture(self, specs: Sequence[Spec], device: Device) -> Graph:
        """The first time, the function runs twice, to find out whether it does the same each time."""
        graph = capture(self.function, specs, device)
        if self._fixed:
            return graph
        if self._guards is None:
            self._guards = guards_for(self.function, graph)
            graph = captured_again(self.function, graph, self._guards)
        if self._guards.broken():  # by the function itself
            self._guards = guards_for(self.function, graph)
        kept = [leaf for leaf in graph.leaves() if leaf.created < graph.began]
        self._leaves.update((leaf.key, (leaf, leaf.data, leaf.requires_grad)) for leaf in kept)
        return graph

    def tensors_changed(self) -> bool:
        """Whether a weight has been frozen, thawed, or moved to other memory."""
        return any(
            leaf.data is not data or leaf.requires_grad != learns for leaf, data, learns in self._leaves.values()
        )

    def changed(self) -> str | None:
        """The name of something that the function may read, and that is not as it was."""
        guard = self._guards and self._guards.broken()
        return (guard.label or "the model") if guard else None

    def still_gives(self, graph: Graph) -> bool:
        """After a change: whether it left this graph as it was, as most changes do."""
        return disagreement(graph, self.capture([x.spec for x in graph.inputs], graph.inputs[0].device)) is None


def guards_for(root: object, graph: Graph) -> Guards:
    """On all that `root` can read, given the graph that it has just recorded."""
    leaves = graph.leaves()
    constant_bytes = sum(leaf.spec.nbytes for leaf in leaves if leaf.created > graph.began)
    # A function that calls train() puts back a switch that others have changed, and a replay would not.
    return Guards(root, constant_bytes, [leaf for leaf in leaves if leaf.created < graph.began < leaf.changed])


def captured_again(function: Callable[..., Any], first: Graph, guards: Guards) -> Graph:
    """Refuse a function with an input that no graph can follow, such as noise from NumPy or the time of day."""
    generators = {name: each for name, each in guards.generators.items() if not isinstance(each, random.SystemRandom)}
    before = {name: pickle.dumps(generator) for name, generator in generators.items()}
    second = capture(function, [x.spec for x in first.inputs], first.inputs[0].device)
    for name, generator in generators.items():
        if pickle.dumps(generator) != before[name]:  # which a coin that fell the same way twice would hide
            raise MinqatError(f"The function draws random numbers from {name}, and would never draw again. {_WAY_OUT}")
    if where := disagreement(first, second):
        raise MinqatError(
            f"The function does something else each time that it runs, first at {where}. Does it draw random numbers, "
            f"count its calls, or build a layer? {_WAY_OUT}"
        )
    guard = guards.broken()
    if guard and guard.is_setting:
        log.warning("The function changes %s, but runs only when it is captured, and not at each call.", guard.label)
    return second
