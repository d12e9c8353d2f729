"""What a device must be able to do, and the `numpy` device, which does it with the ops' references."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from minqat.core.device import Buffer, Device, backend
from minqat.core.errors import MinqatError
from minqat.core.graph import Graph
from minqat.core.op import Array, Op, Spec
from minqat.core.rules import Builtin
from minqat.core.storage import upload
from minqat.core.tape import Node
from minqat.core.tensor import State

if TYPE_CHECKING:
    from minqat.integer.network import Network

# From an integer model's inputs to its outputs, or to None if they need converting or are not valid.
NativeRunner: TypeAlias = Callable[[Sequence[Any]], list[Array] | None]
ALIGNMENT = 64
_LARGE, _HEADROOM = 16 << 20, 64 << 20


class Call(NamedTuple):
    """An op with its buffers. A `State` input is a NumPy array on every device."""

    op: Op
    inputs: Sequence[Buffer | None]
    outputs: Sequence[Buffer]
    attrs: Mapping[str, Any]


def is_vacuous(node: Node) -> bool:
    """Whether it has nothing to work on, as with a batch of no rows. No kernel need cope with that.

    Its outputs are then empty too, or are sums over nothing, which are zero. Only a move can join nothing to something.
    """
    moves = node.op.role is not None and node.op.role.kind == "moves"
    return not node.outputs[0].size or (not moves and any(not tensor.size for tensor in node.operands))


class Backend:
    """The `numpy` device, which runs the references. Other devices override what they do differently."""

    cache_bytes: int | None = None  # the working set that a micro-batch should aim for, if any
    threaded = False  # whether micro-batches gain from running on several threads
    smallest_reused = 0  # a tensor of fewer bytes keeps its place in an arena to itself
    use_graphs = True
    use_tensor_cores = False

    def __init__(self, device: Device) -> None:
        self.device = device

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes > _LARGE:  # fail here, where a plan recovers, and not later in the compiler, where nothing does
            np.empty(nbytes + _HEADROOM, np.uint8)
        block = np.empty(nbytes + ALIGNMENT, np.uint8)
        return block[-block.ctypes.data % ALIGNMENT :][:nbytes]

    def view(self, buffer: Buffer, spec: Spec, offset: int = 0) -> Buffer:
        """The bytes of `buffer` from `offset` on, seen as another array."""
        return np.ndarray(spec.shape, spec.dtype, buffer, offset)

    def write(self, buffer: Buffer, values: Array) -> None:
        np.copyto(buffer, values, casting="unsafe")

    def read(self, buffer: Buffer) -> Array:
        return np.array(buffer)

    def reader(self, buffers: Sequence[Buffer]) -> Callable[[], Sequence[Array]]:
        """A function that reads all these buffers."""
        return lambda: [self.read(buffer) for buffer in buffers]

    def empty(self, spec: Spec) -> Buffer:
        return self.view(self.allocate(spec.nbytes), spec)

    def execute(self, node: Node) -> None:
        """Give a node's outputs their values now, and keep what its gradient will need."""
        if any(tensor.data is None for tensor in node.operands):
            raise MinqatError(f"{node.name}: An input comes from a captured graph, and has no values.")
        result = node.outputs[0]
        if node.op.builtin is Builtin.TRANSFER:
            result.data = upload(node[0].numpy(), result.device)[0]
        elif node.op.builtin is not None:
            result.data = self.view(node[0].data, result.spec)
        else:
            self._compute(node)
        if node.is_differentiable:
            # A switch or a grid may change before the backward pass, so the tape keeps them as they are now.
            node.inputs = tuple(State(t.data, t.dtype) if isinstance(t, State) else t for t in node.inputs)
            node.keep_outputs()
            if node.segment is not None:
                node.segment.forget(node)

    def _compute(self, node: Node) -> None:
        for output, index in itertools.zip_longest(node.outputs, node.op.updates):
            output.data = self.empty(output.spec) if index is None else node[index].data
        outputs = [output.data for output in node.outputs]
        if is_vacuous(node):
            for output in outputs:
                self.write(output, np.zeros(()))
        else:
            inputs = [None if tensor is None else tensor.data for tensor in node.inputs]
            backend(node.outputs[0].device).run(Call(node.op, inputs, outputs, node.attrs))
        for index in node.op.updates:
            node[index].touch()

    def run(self, call: Call) -> None:
        """Make one call now, for eager code."""
        self.bind([call])()

    def rearranged(self, graph: Graph) -> Graph:
        """A plan's whole graph, backward pass included, as this device runs it best."""
        return graph

    def native_runner(self, network: Network, limits: dict[int, Array], threads: int | None) -> NativeRunner | None:
        """A faster way to run a whole integer network than as a plan, if this device has one."""
        return None

    def bind(self, calls: Sequence[Call]) -> Callable[[], None]:
        """A function that makes these calls in order, on whatever the buffers then hold."""

        def run() -> None:
            with np.errstate(all="ignore"):  # for the casts, too
                for op, inputs, outputs, attrs in calls:
                    try:
                        results = op.evaluate(*inputs, **attrs)
                    except MemoryError:
                        if op.updates:  # a plan must not try again: some weights have taken the step already
                            raise MinqatError("Out of memory in the middle of updating the weights.") from None
                        raise
                    for output, result in zip(outputs, results):
                        self.write(output, result)

        return run
