"""A whole training step as one plan: forward, backward, clipping and the update."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.autograd import backpropagate
from minqat.core.device import Device
from minqat.core.errors import MinqatError, NotFiniteError, require_type
from minqat.core.graph import Graph, replay_node
from minqat.core.nesting import nest
from minqat.core.op import Array
from minqat.core.reports import MICRO_BATCH
from minqat.core.rewrite import subgraph
from minqat.core.tape import Node, no_grad, setting
from minqat.core.tensor import State, Tensor, call
from minqat.nn.optim import Optimizer
from minqat.runtime.plan import Plan


class TrainStep(Plan):
    """`step(*arrays)` trains on one batch and returns its loss.

    `loss` takes the batch as tensors and returns one number. It is captured once for each shape, and followed as
    `Plan` follows a function. A mean over the samples runs on equal micro-batches, whose gradients are averaged in a
    fixed order, and any other loss runs whole. With `mpi`, they are averaged over the ranks too, and observers see the
    whole batch. A step is taken whole or not at all, so Ctrl-C waits for its end.
    """

    def __init__(
        self,
        loss: Callable[..., Tensor],
        optimizer: Optimizer,
        *,
        micro_batch: int | None = None,
        threads: int | None = None,
        max_memory: int | str | None = None,
        mpi: bool = False,
    ) -> None:
        require_type(optimizer, Optimizer, "TrainStep takes the loss function and then an optimizer")
        super().__init__(loss, micro_batch=micro_batch, threads=threads, max_memory=max_memory, mpi=mpi)
        self.optimizer = self._planned_for = optimizer

    @property
    def device(self) -> Device:
        return self.optimizer.parameters[0].device

    def __call__(self, *batch: ArrayLike) -> float:
        with self._lock:
            if self.optimizer is not self._planned_for:
                self._planned_for = self.optimizer
                self.recapture()
            self.optimizer.begin_step()
            return super().__call__(*batch)[0].item()

    def _completion(self, forward: Graph, count: int) -> Graph:
        """The graph of one of `count` micro-batches, with the backward pass and the update after it."""
        graph, gradients = _with_gradients(forward, count)
        with setting(graph=graph, scope="", segment=None):
            factor = self.optimizer.apply(gradients, graph.outputs[0])
        graph.outputs, graph.output_nesting = (graph.outputs[0], factor), (None, None)
        return graph

    def _check(self, batch: Sequence[Array], outputs: Sequence[Array]) -> None:
        loss, factor = (output.item() for output in outputs)
        if np.isfinite(loss) and not np.isnan(factor):
            return self.optimizer.end_step(factor)
        what = "A gradient is not finite" if np.isfinite(loss) else f"The loss is {loss}"
        bad = [index for index, array in enumerate(batch) if not np.isfinite(array).all()]
        cause = (
            f"Input {bad[0]} holds NaN or infinity."
            if bad
            else f"The first tensor at fault is {self._first_fault(batch)}. "
            "The learning rate may be too high, or a category or label out of range."
        )
        raise NotFiniteError(f"{what} at step {self.optimizer.steps + 1}. {cause} No weight was changed.")

    def _first_fault(self, batch: Sequence[Array]) -> str:
        """A plan has overwritten its tensors by now, so run the step again op by op, without its updates."""
        assert self.split is not None
        size = self.split.micro_batch
        count = len(batch[0]) // size
        graph, gradients = _with_gradients(self._splitter(self._specs(batch)).piece(size), count)
        graph.outputs += tuple(gradients.values())

        def run(node: Node, arguments: list[Any]) -> Sequence[Tensor]:
            for weight in node.operands:
                if weight.requires_grad and weight.node is None and not np.isfinite(weight.numpy()).all():
                    raise NotFiniteError(f"a weight of {node.name}")
            outputs = replay_node(node, [State([number], np.int32) if t is MICRO_BATCH else t for t in arguments])
            if not all(np.isfinite(output.numpy()).all() for output in outputs[: node.op.results]):
                raise NotFiniteError(f"the result of {node.name}")
            return outputs

        for number in range(count):
            inputs = [Tensor(array[number * size :][:size], device=self.device) for array in batch]
            try:
                with no_grad():
                    subgraph(graph).interpret(inputs, run)
            except NotFiniteError as fault:
                return str(fault)
        return "the joint norm of the gradients"


def _with_gradients(forward: Graph, count: int) -> tuple[Graph, dict[object, Tensor]]:
    """A graph whose output is the loss of all `count` micro-batches, and its gradients by the key of each leaf."""
    graph = copy.copy(forward)
    if graph.output_nesting is not None or graph.outputs[0].size != 1:
        returned = nest(graph.outputs, graph.output_nesting)
        raise MinqatError(f"The loss function must return one number as a tensor, not {returned!r}.")
    loss = graph.outputs[0]

    def summed(share: Tensor) -> Tensor:
        return call("all_reduce", share, how="add") if graph.is_batched(share) else share * count

    with setting(graph=graph, scope="", segment=None, gradients=False):
        # Each micro-batch goes back only as far as the tensors that all of them share, such as the quantized
        # weights. The rest of the way is walked once, with the sum.
        seed = State(np.full(loss.shape, 1 / count), loss.dtype)
        shared = backpropagate([(loss, seed)], stop_at=lambda tensor: not graph.is_batched(tensor))
        leaves = backpropagate([(tensor, summed(gradient)) for tensor, gradient in shared])
        graph.outputs = (summed(loss * seed),)
    return graph, {leaf.key: gradient for leaf, gradient in leaves}
