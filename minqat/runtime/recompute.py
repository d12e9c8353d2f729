"""Gradient checkpointing: forget the tensors inside a stretch of the tape, and compute them again on the way back.

What runs again is the tape, not the Python that made it. So dropout draws the same masks, quantizers round on the
same grids, and no observer sees a batch twice.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from minqat.core.graph import replay_node
from minqat.core.tape import Node, setting
from minqat.core.tensor import Tensor

Result = TypeVar("Result")


class Segment:
    """Marks the nodes of one `checkpoint` call."""

    def recompute(self, nodes: Sequence[Node]) -> dict[Node, Node]:
        """For each of this segment's nodes, given latest first, a twin that has the forgotten values."""
        values: dict[object, Tensor] = {}
        twins = {}
        for node in reversed(nodes):
            inputs = tuple(None if tensor is None else values.get(tensor.key, tensor) for tensor in node.inputs)
            outputs = replay_node(node, inputs)
            for forgotten, output in zip(node.outputs[: node.op.results], outputs):
                values[forgotten.key], output.requires_grad = output, True
            twins[node] = dataclasses.replace(node, inputs=inputs, outputs=outputs)
        return twins


def checkpoint(function: Callable[..., Result], *inputs: Any, **options: Any) -> Result:
    """`function(*inputs, **options)`, keeping for the backward pass only what goes into it.

    The gradients have the same bits. It costs one more forward pass of the function's ops, in eager code, in a
    `TrainStep` and after `prepare`. An inner `checkpoint` cuts its ops out of an outer one.
    """
    with setting(segment=Segment()):
        return function(*inputs, **options)
