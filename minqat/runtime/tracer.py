"""Capture a function, and know when its graphs no longer describe it."""

from __future__ import annotations

import copy
import logging
import pickle
import random
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minqat.core.device import Buffer, Device
from minqat.core.errors import MinqatError
from minqat.core.graph import Graph, KeptTensorError, capture
from minqat.core.op import Spec
from minqat.core.tape import setting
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
            first, graph = graph, captured_again(self.function, graph, self._guards)
            if len(graph.nodes) != len(first.nodes):  # what it cached is a tensor like any other now
                self._guards = guards_for(self.function, graph)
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
        """After a change: whether it left this graph as it was, as most changes do. If so, the guards are renewed."""
        guards = guards_for(self.function, graph)
        again = _captured_without_drawing(self.function, graph, guards)
        if disagreement(graph, again):
            return False
        self._guards = guards_for(self.function, again) if guards.broken() or again.reads else guards
        return True


def guards_for(root: object, graph: Graph) -> Guards:
    """On all that `root` can read, given the graph that it has just recorded."""
    leaves = graph.leaves()
    constant_bytes = sum(leaf.spec.nbytes for leaf in leaves if leaf.created > graph.began)
    # A function that calls train() puts back a switch that others have changed, and a replay would not.
    written = [leaf for leaf in leaves if leaf.created < graph.began < leaf.written]
    switches = [("a tensor that the function assigns to", partial(getattr, leaf, "changed")) for leaf in written]
    return Guards(root, constant_bytes, [*switches, *graph.reads])


def _capture_like(function: Callable[..., Any], graph: Graph) -> Graph:
    return capture(function, [x.spec for x in graph.inputs], graph.inputs[0].device)


def _captured_without_drawing(function: Callable[..., Any], like: Graph, guards: Guards) -> Graph:
    """A coin that fell the same way twice would leave no trace in the graph, but does in its generator."""
    suspects = {name: each for name, each in guards.generators.items() if not isinstance(each, random.SystemRandom)}

    def moved_by(action: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
        before = {name: pickle.dumps(generator) for name, generator in suspects.items()}
        return action(), {name: each for name, each in suspects.items() if pickle.dumps(each) != before[name]}

    graph, suspects = moved_by(lambda: _capture_like(function, like))
    for _ in range(3 if suspects and threading.active_count() > 1 else 0):  # a loader may be the one that draws
        suspects = moved_by(lambda: _capture_like(function, like))[1]
        by_others = moved_by(lambda: time.sleep(0.02))[1]
        suspects = {name: each for name, each in suspects.items() if name not in by_others}
    for name in suspects:
        raise MinqatError(f"The function draws random numbers from {name}, and would never draw again. {_WAY_OUT}")
    return graph


def _fill_in(tensor: Tensor, graph: Graph) -> bool:
    """Give its values to a constant that the function made in this graph and kept, as a cached table is."""
    made = any(output.key == tensor.key for node in graph.nodes for output in node.outputs)
    if not made or graph.is_batched(tensor) or tensor.requires_grad:
        return False
    recipe = copy.copy(graph)
    recipe.inputs, recipe.outputs, recipe.output_nesting, recipe.reports = (), (tensor,), None, []
    with setting(graph=None, gradients=False):
        tensor.data, tensor.node = recipe().data, None
    return True


def captured_again(function: Callable[..., Any], first: Graph, guards: Guards) -> Graph:
    """Refuse a function with an input that no graph can follow, such as noise from NumPy or the time of day."""
    filled = False
    while True:  # each round gives values to one more of the first graph's tensors
        try:
            second = _captured_without_drawing(function, first, guards)
            break
        except KeptTensorError as error:
            if not (filled := _fill_in(error.tensor, first)):
                raise
    if where := disagreement(_capture_like(function, first) if filled else first, second):
        raise MinqatError(
            f"The function does something else each time that it runs, first at {where}. Does it draw random numbers, "
            f"count its calls, or build a layer? {_WAY_OUT}"
        )
    guard = guards.broken()
    if guard and guard.is_setting:
        log.warning("The function changes %s, but runs only when it is captured, and not at each call.", guard.label)
    return second
