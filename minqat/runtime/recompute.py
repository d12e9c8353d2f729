"""Gradient checkpointing: forget the tensors inside a stretch of the tape, and compute them again on the way back.

What runs again is the tape, not the Python that made it. So dropout draws the same masks, quantizers round on the
same grids, and no observer sees a batch twice.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from minqat.core.graph import replay_node
from minqat.core.tape import Node, setting
from minqat.core.tensor import Tensor

Result = TypeVar("Result")


class Segment:
    """Marks the nodes of one `checkpoint` call."""

    def _made(self, tensor: Tensor | None) -> Node | None:
        """The node of this segment that made a tensor, if one did."""
        node = None if tensor is None else tensor.node
        return node if node is not None and node.segment is self else None

    def forget(self, node: Node) -> None:
        """Let go of the values that the node holds and that can be computed again."""
        node.inputs = tuple(copy.copy(tensor) if self._made(tensor) else tensor for tensor in node.inputs)
        for tensor in (*node.outputs, *filter(self._made, node.operands)):
            tensor.data = None

    def recompute(self, node: Node, twins: dict[Node, Node], stop_at: Callable[[Tensor], bool]) -> Node:
        """A twin of the node that has the forgotten values. Twins of the nodes before it wait in `twins`."""
        missing, pending = set(), [node]
        while pending:
            if (each := pending.pop()) not in twins and each not in missing:
                missing.add(each)
                pending += [maker for t in each.operands if (maker := self._made(t)) and not stop_at(t)]
        for each in sorted(missing, key=lambda each: each.clock):
            inputs = tuple(None if tensor is None else _with_values(tensor, twins) for tensor in each.inputs)
            outputs = replay_node(each, inputs)
            for result in outputs[: each.op.results]:
                result.requires_grad = True
            twins[each] = dataclasses.replace(each, inputs=inputs, outputs=outputs)
        return twins.pop(node)


def _with_values(tensor: Tensor, twins: dict[Node, Node]) -> Tensor:
    if tensor.node not in twins:
        return tensor
    return twins[tensor.node].outputs[[output.key for output in tensor.node.outputs].index(tensor.key)]


def checkpoint(function: Callable[..., Result], *inputs: Any, **options: Any) -> Result:
    """`function(*inputs, **options)`, keeping for the backward pass only what goes into it.

    The gradients have the same bits. It costs one more forward pass of the function's ops, in eager code, in a
    `TrainStep` and after `prepare`. An inner `checkpoint` cuts its ops out of an outer one.
    """
    with setting(segment=Segment()):
        return function(*inputs, **options)
