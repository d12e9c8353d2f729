"""Whether two captures of a function recorded the same thing."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from minqat.core.graph import Graph
from minqat.core.op import Array
from minqat.core.reports import Seed
from minqat.core.tape import Node
from minqat.core.tensor import Tensor

RESULT = "the result"


def same_values(ours: Array, theirs: Array) -> bool:
    return ours.shape == theirs.shape and ours.tobytes() == theirs.tobytes()


def disagreement(
    first: Graph, second: Graph, constants_agree: Callable[[Array, Array], bool] = same_values
) -> str | None:
    """The name of the first node at which the graphs differ, if they do. Their shapes may differ.

    A weight must be the very same tensor in both. A constant that each capture made for itself must agree in value.
    """
    twins = {ours.key: theirs.key for ours, theirs in zip(first.inputs, second.inputs)}

    def same_tensor(ours: Tensor | None, theirs: Tensor | None) -> bool:
        if ours is None or theirs is None:
            return ours is theirs
        if ours.data is None or theirs.data is None or ours.key == theirs.key:
            return twins.get(ours.key, ours.key) == theirs.key
        if ours.created < first.began or theirs.created < second.began or ours.dtype != theirs.dtype:
            return False
        values = [tensor.device.memory.read(tensor.data) for tensor in (ours, theirs)]
        return isinstance(ours, Seed) or constants_agree(*values)

    for ours, theirs in itertools.zip_longest(first.needed(), second.needed()):
        if not (ours and theirs and _same_call(ours, theirs) and all(map(same_tensor, ours.inputs, theirs.inputs))):
            return (ours or theirs).name
        twins.update((our.key, their.key) for our, their in zip(ours.outputs, theirs.outputs))
    outlines = [(graph.output_nesting, [type(each.listener) for each in graph.reports]) for graph in (first, second)]
    return None if outlines[0] == outlines[1] and all(map(same_tensor, first.results(), second.results())) else RESULT


def _same_call(ours: Node, theirs: Node) -> bool:
    outlines = [(n.op.name, len(n.inputs), n.tracked, n.segment is None, n.attrs.keys()) for n in (ours, theirs)]
    return outlines[0] == outlines[1] and all(_same_attr(ours.attrs[name], theirs.attrs[name]) for name in ours.attrs)


def _same_attr(ours: Any, theirs: Any) -> bool:
    return ours is theirs or (np.array_equal(ours, theirs) if isinstance(ours, np.ndarray) else ours == theirs)
