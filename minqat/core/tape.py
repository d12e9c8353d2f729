"""The tape. Each call of an op leaves a node, and a result points to the node that made it."""

from __future__ import annotations

import copy
import itertools
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minqat.core.graph import Graph
    from minqat.core.op import Op
    from minqat.core.tensor import Tensor
    from minqat.runtime.recompute import Segment

tick = itertools.count(1).__next__  # the clock that puts calls, and changes in place, in order


@dataclass(eq=False, repr=False)
class Node:
    """One call of an op. It is data and holds no closure, so a tape can be printed, rewritten and replayed."""

    op: Op
    inputs: tuple[Tensor | None, ...]
    attrs: Mapping[str, Any]
    outputs: tuple[Tensor, ...]
    name: str  # the path of the module that made the call, then the op: "encoder.0.linear"
    clock: int = field(default_factory=tick)
    tracked: bool = field(default_factory=lambda: context.gradients)  # false under `no_grad`
    segment: Segment | None = field(default_factory=lambda: context.segment)

    def __getitem__(self, index: int) -> Tensor:
        """An input that is known to be present."""
        tensor = self.inputs[index]
        assert tensor is not None
        return tensor

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [tensor for tensor in self.inputs if tensor is not None]

    def wants(self, index: int) -> bool:
        """Whether an input needs its gradient."""
        tensor = self.inputs[index]
        return tensor is not None and tensor.requires_grad

    @property
    def is_differentiable(self) -> bool:
        """Whether the backward pass will come through here."""
        return self.tracked and self.op.gradient is not None and any(map(self.wants, range(len(self.inputs))))

    def keep_outputs(self) -> None:
        """Hold twins of the outputs, which will not point back here. With no cycle, a tape is freed at once."""
        self.outputs = tuple(map(copy.copy, self.outputs))

    def __repr__(self) -> str:
        return f"Node({self.name})"


class _Context(threading.local):
    """What the ops of this thread are being called under."""

    gradients = True  # whether results are linked to their nodes
    scope = ""  # the path of the running module
    paths: Mapping[int, str] | None = None  # the path of each module under the outermost one, by id
    graph: Graph | None = None  # while this is set, ops are only written into it: see core/graph.py
    segment: Segment | None = None  # the running `checkpoint` call: see runtime/recompute.py


context: _Context = _Context()


@contextmanager
def setting(**values: Any) -> Iterator[None]:
    """Change this thread's context for the length of a `with` block."""
    before = {name: getattr(context, name) for name in values}
    try:
        vars(context).update(values)
        yield
    finally:
        vars(context).update(before)


def no_grad() -> AbstractContextManager[None]:
    """Inside `with no_grad():`, ops record nothing for the backward pass."""
    return setting(gradients=False)
