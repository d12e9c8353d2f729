"""A whole training step as one plan: forward, backward, clipping and the update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.autograd import backpropagate
from minqat.core.device import Device
from minqat.core.errors import MinqatError, NotFiniteError, require_type
from minqat.core.graph import MICRO_BATCH, capture, replay_node
from minqat.core.op import Array
from minqat.core.tape import Node, context, no_grad
from minqat.core.tensor import State, Tensor, call
from minqat.nn.optim import Optimizer
from minqat.runtime.plan import Plan


class TrainStep(Plan):
    """`step(*arrays)` trains on one batch and returns its loss.

    `loss` takes the batch as tensors and returns a mean over its samples. It is captured once for each shape
    and run on equal micro-batches, whose gradients are averaged in a fixed order. With `mpi`, they are averaged
    over the ranks too, and observers see the whole batch.
    """

    _returns_mean = True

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
        self.optimizer = optimizer

    @property
    def device(self) -> Device:
        return self.optimizer.parameters[0].device

    def __call__(self, *batch: ArrayLike) -> float:
        self.optimizer.begin_step()
        return super().__call__(*batch)[0].item()

    def _trace(self, inputs: Sequence[Any], count: int) -> tuple[Tensor, Tensor]:
        graph, loss = context.graph, self._function(*inputs)
        assert graph is not None
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise MinqatError(f"The loss function must return one number as a tensor, not {loss!r}.")

        def summed(share: Tensor) -> Tensor:
            return call("all_reduce", share, how="add") if graph.is_batched(share) else share * count

        # Each micro-batch goes back only as far as the tensors that all of them share, such as the quantized
        # weights. The rest of the way is walked once, with the sum.
        seed = State(np.full(loss.shape, 1 / count), loss.dtype)
        shared = backpropagate([(loss, seed)], stop_at=lambda tensor: not graph.is_batched(tensor))
        with no_grad():
            leaves = backpropagate([(tensor, summed(gradient)) for tensor, gradient in shared])
            mean_loss = summed(loss * seed)
        return mean_loss, self.optimizer.apply({leaf.key: gradient for leaf, gradient in leaves}, mean_loss)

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
        count = len(batch[0]) // self.split.micro_batch
        pieces = [np.split(array, count) for array in batch]
        graph = capture(lambda *inputs: self._trace(inputs, count), [self._spec(p[0]) for p in pieces], self.device)
        graph.reports = []

        def run(node: Node, arguments: list[Any]) -> Sequence[Tensor]:
            if node.op.updates or node.op.name == "clip_factor":
                return node.outputs
            for weight in node.operands:
                if weight.requires_grad and weight.node is None and not np.isfinite(weight.numpy()).all():
                    raise NotFiniteError(f"a weight of {node.name}")
            outputs = replay_node(node, [State([number], np.int32) if t is MICRO_BATCH else t for t in arguments])
            if not all(np.isfinite(output.numpy()).all() for output in outputs[: node.op.results]):
                raise NotFiniteError(f"the result of {node.name}")
            return outputs

        for number in range(count):
            try:
                with no_grad():
                    graph.interpret([Tensor(each[number], device=self.device) for each in pieces], run)
            except NotFiniteError as fault:
                return str(fault)
        return "the joint norm of the gradients"
