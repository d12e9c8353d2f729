"""The tape: one node for each op call, and the switches that say what is being recorded."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minqat.core.graph import Graph
    from minqat.core.op import Op
    from minqat.core.tensor import Tensor
    from minqat.runtime.recompute import Segment


@dataclass(eq=False, repr=False)
class Node:
    """One call of an op. It is data, so a tape can be printed, rewritten and replayed."""

    op: Op
    inputs: tuple[Tensor | None, ...]
    attrs: Mapping[str, Any]
    outputs: tuple[Tensor, ...]
    name: str
    clock: int = 0  # when it ran, to catch an input that is changed before the backward pass
    tracked: bool = True  # false under `no_grad`, which a replay of the node must respect
    segment: Segment | None = None  # the `checkpoint` call that it ran in

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [tensor for tensor in self.inputs if tensor is not None]

    def wants(self, index: int) -> bool:
        """Whether an input needs its gradient."""
        tensor = self.inputs[index]
        return tensor is not None and tensor.requires_grad

    def __getitem__(self, index: int) -> Tensor:
        """An input that is known to be present."""
        tensor = self.inputs[index]
        assert tensor is not None
        return tensor

    def __repr__(self) -> str:
        return f"Node({self.name})"


class _Context(threading.local):
    gradients = True  # whether nodes are linked to their results
    graph: Graph | None = None  # the graph being captured
    scope = ""  # the path of the running module
    paths: Mapping[int, str] | None = None  # the path of each module under the outermost one, by id
    segment: Segment | None = None  # the running `checkpoint` call


context = _Context()


@contextmanager
def setting(**values: Any) -> Iterator[None]:
    """Change this thread's context for the length of a `with` block."""
    before = {name: getattr(context, name) for name in values}
    vars(context).update(values)
    try:
        yield
    finally:
        vars(context).update(before)


def no_grad() -> AbstractContextManager[None]:
    """Inside `with no_grad():`, ops record nothing for the backward pass."""
    return setting(gradients=False)
