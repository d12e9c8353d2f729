"""The backward pass: walk the tape from the latest node to the earliest, and apply the chain rule at each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from minqat.core.errors import MinqatError
from minqat.core.tape import Node, no_grad, setting

if TYPE_CHECKING:
    from minqat.core.tensor import Tensor


def backpropagate(
    seeds: Iterable[tuple[Tensor, Tensor]], stop_at: Callable[[Tensor], bool] = lambda _: False
) -> list[tuple[Tensor, Tensor]]:
    """Carry (tensor, gradient) pairs back to the leaves, or to `stop_at`, and return the pairs there."""
    tensors: dict[object, Tensor] = {}  # by key: those that a gradient has reached
    gradients: dict[object, Tensor] = {}  # by key: the sum so far, until it is passed on

    def accumulate(tensor: Tensor, gradient: Tensor) -> None:
        # A tensor that was used several times gets the sum of what each use sends back.
        tensors[tensor.key] = tensor
        gradients[tensor.key] = gradient + gradients[tensor.key] if tensor.key in gradients else gradient

    with no_grad():  # gradient rules call ops too, and nobody will ask for the gradient of those
        for tensor, gradient in seeds:
            accumulate(tensor, gradient)
        recomputed: dict[Node, Node] = {}
        for node in _latest_first(list(tensors.values()), stop_at):
            # Every use of these results came later and has been visited, so their sums are complete.
            arriving = [gradients.pop(result.key, None) for result in node.outputs[: node.op.results]]
            if all(gradient is None for gradient in arriving):
                continue
            if any(tensor.changed > node.clock for tensor in node.operands):
                raise MinqatError(f"An input of {node.name} changed after it ran. Call backward() first.")
            with_values = node.segment.recompute(node, recomputed, stop_at) if node.segment else node
            assert node.op.gradient is not None
            with setting(scope=f"{node.name}.gradient"):
                for source, gradient_of_source in zip(node.inputs, node.op.gradient(with_values, *arriving)):
                    if source is not None and source.requires_grad and gradient_of_source is not None:
                        accumulate(source, gradient_of_source)
    return [(tensors[key], gradient) for key, gradient in gradients.items()]


def _latest_first(tensors: list[Tensor], stop_at: Callable[[Tensor], bool]) -> list[Node]:
    """The nodes behind these tensors. A node runs after its inputs exist, so time is a valid order."""
    found: set[Node] = set()
    while tensors:
        tensor = tensors.pop()
        if tensor.node is not None and tensor.node not in found and not stop_at(tensor):
            found.add(tensor.node)
            tensors += tensor.node.operands
    return sorted(found, key=lambda node: -node.clock)
