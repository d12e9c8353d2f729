"""The rules by which an op's record says what it does to the batch axis. `runtime/batch_axis.py` applies them.

A rule is asked only about a node of which some input depends on the batch. It may take for granted that the node
also works, with the same attrs, on a smaller batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from minqat.core.rules import BatchRule, Part
from minqat.core.tape import Node


def by_sample(*carriers: int, rank: int = 1, linear: bool = False) -> BatchRule:
    """The op treats each index of axis 0 alone, in these inputs. Its other inputs, such as weights, are shared.

    With fewer than `rank` axes, axis 0 of its first carrier would be one that it works across. If it is `linear`,
    it also passes on a mean over the batch.
    """

    def rule(node: Node, parts: Sequence[Part]) -> Part | None:
        carried = {parts[index] for index in carriers if node.inputs[index] is not None}
        if any(part is not Part.SHARED for index, part in enumerate(parts) if index not in carriers):
            return None
        if carried == {Part.ROWS} and node[carriers[0]].ndim >= rank:
            return Part.ROWS
        return Part.MEAN if linear and carried == {Part.MEAN} else None

    return rule


def unless(mixes: Callable[[Node], bool], otherwise: BatchRule) -> BatchRule:
    """For an op whose attrs can make it work across axis 0."""
    return lambda node, parts: None if Part.ROWS in parts and mixes(node) else otherwise(node, parts)


def broadcasting(*linear_in: tuple[int, ...]) -> BatchRule:
    """An op that works value by value. A mean over the batch passes through inputs in which it is linear together."""

    def rule(node: Node, parts: Sequence[Part]) -> Part | None:
        varying = {index for index, part in enumerate(parts) if part is not Part.SHARED}
        if all(parts[index] is Part.MEAN for index in varying):
            return Part.MEAN if any(varying <= set(inputs) for inputs in linear_in) else None
        result = node.outputs[0]
        for tensor, part in zip(node.operands, parts):
            spans_axis_0 = tensor.ndim == result.ndim and tensor.shape[0] > 1
            if part is not (Part.ROWS if spans_axis_0 else Part.SHARED):
                return None
        return Part.ROWS

    return rule


def spans_samples(node: Node) -> bool:
    """Whether the channels that the node's `axes` name run over axis 0, so that each sample has its own."""
    start, stop = node.attrs["axes"]
    return start == 0 < stop


def summarizing(part: Part) -> BatchRule:
    """The op reduces input 0 to a summary for each channel, and the micro-batches' summaries combine as `part`."""
    return lambda node, parts: part if by_sample(0)(node, parts) and not spans_samples(node) else None
