"""The passes that make one op of what is spelled out in several, so that it is rounded once.

Exporters write GELU, layer norm and their like in many ways. So they are known by what they compute, on values from
tiny to large, and not by a pattern for each spelling.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from minqat.core.graph import Graph, replay_node
from minqat.core.op import Array
from minqat.core.rewrite import Wiring, rewrite, subgraph
from minqat.core.tape import Node, setting
from minqat.core.tensor import State, Tensor, call
from minqat.nn.composite import log_softmax, normalize, rms_norm
from minqat.ops.elementwise import FUNCTIONS, UNARY

_MAX_NODES = 14  # in one idiom
_BY_VALUE = {"add", "subtract", "multiply", "divide", *FUNCTIONS}
_MAGNITUDES = np.array([1e-3, 1e-2, 0.1, 0.5, 1, 2, 4, 10, 100, 1000])  # of a probe's rows

Replacement: TypeAlias = Callable[[Tensor], Tensor]


def _may_be_inside(node: Node, graph: Graph, wiring: Wiring) -> bool:
    """Whether it works within a row, with no constants but fixed numbers."""
    if node.op.name == "sum":
        return node.attrs["axes"] == (node[0].ndim - 1,) and node.attrs["keepdims"] and node[0].ndim > 1
    constants = [tensor for tensor in node.operands if not graph.is_batched(tensor)]
    return node.op.name in _BY_VALUE and all(each.size == 1 and not wiring.is_learned(each) for each in constants)


def _layer_norm(x: Tensor, epsilon: float) -> Tensor:
    gain, bias = (State(np.full(x.shape[-1], value), x.dtype) for value in (1, 0))
    return call("layer_norm", x, gain, bias, epsilon=epsilon)


def _candidates(x: Array, numbers: Iterable[float], has_sums: bool) -> Iterator[tuple[Array, Replacement]]:
    """What each known function gives, and how to call it."""
    if not has_sums:
        yield from ((function(x), functools.partial(call, name)) for name, (function, _) in UNARY.items())
        return
    centred = x - x.mean(-1, keepdims=True)
    yield x / np.linalg.norm(x, axis=-1, keepdims=True), normalize
    for epsilon in [number for number in numbers if 0 < number < 1]:
        for values, function in ((centred, _layer_norm), (x, rms_norm)):
            root = np.sqrt(np.mean(values**2, -1, keepdims=True) + epsilon)
            yield values / root, functools.partial(function, epsilon=epsilon)


def _replacement(graph: Graph, wiring: Wiring, start: Tensor, end: Tensor) -> Replacement | None:
    nodes = [node for node in wiring.ancestors(end, {start.key}) if graph.is_batched(node.outputs[0])]
    if not 1 < len(nodes) <= _MAX_NODES or start.shape != end.shape:
        return None
    has_sums = any(node.op.name == "sum" for node in nodes)
    rows = np.random.default_rng(0).normal(0.3, 1, (len(_MAGNITUDES), start.shape[-1] if has_sums else 64))
    probe = (rows * _MAGNITUDES[:, None]).reshape(len(rows), *[1] * (start.ndim - 2), -1)
    given = wiring.evaluate(end, {start.key: probe.astype(start.dtype)})
    numbers = [wiring.evaluate(each).item() for node in nodes for each in node.operands if not graph.is_batched(each)]
    with np.errstate(all="ignore"):
        for wanted, replacement in _candidates(probe, numbers, has_sums):
            # Each row is held to its own size, closely enough to tell the two forms of GELU apart.
            room = 1e-5 * np.abs(wanted).max(-1, keepdims=True)
            if (np.abs(given - wanted) <= room).all():
                return replacement
    return None


def recognise_idioms(graph: Graph) -> Graph:
    wiring = Wiring(graph)
    starts: dict[object, list[Tensor]] = {}  # by key, the tensors of which each is a function, farthest first
    found: dict[Node, tuple[Tensor, Replacement]] = {}
    for node in wiring.nodes:
        end = node.outputs[0]
        if graph.is_batched(end) and _may_be_inside(node, graph, wiring):
            first, *others = [[*starts.get(x.key, ()), x] for x in node.operands if graph.is_batched(x)]
            shared = [x for x in first if all(any(x.key is y.key for y in other) for other in others)]
            starts[end.key] = shared[-_MAX_NODES:]
            for start in starts[end.key]:
                if replacement := _replacement(graph, wiring, start, end):
                    found[node] = start, replacement
                    break
    new: dict[object, Tensor] = {}

    def run(node: Node, arguments: list[Any]) -> Sequence[Tensor]:
        new.update((old.key, argument) for old, argument in zip(node.inputs, arguments) if old is not None)
        if node not in found:
            return replay_node(node, arguments)
        start, replacement = found[node]
        with setting(scope=node.name.rpartition(".")[0]):
            return [replacement(new[start.key])]

    return subgraph(rewrite(graph, run), lambda _: True) if found else graph


def with_log_softmax(graph: Graph) -> Graph:
    """A small probability has few digits in Q0.15, or none, so its logarithm comes from the scores."""
    wiring = Wiring(graph)
    softmaxes = {log: before for log in wiring.find("log") if (before := wiring.producer(log[0]))}
    softmaxes = {
        log: node for log, node in softmaxes.items() if node.op.name == "softmax" and not wiring.match(node[0], "hide")
    }
    scores: dict[Node, Tensor] = {}

    def run(node: Node, arguments: list[Any]) -> Sequence[Tensor]:
        if node.op.name == "softmax":
            scores[node] = arguments[0]
        if node not in softmaxes:
            return replay_node(node, arguments)
        with setting(scope=node.name.rpartition(".")[0]):
            return [log_softmax(scores[softmaxes[node]])]

    return rewrite(graph, run) if softmaxes else graph
