"""Graphs: the flat list of nodes that a function records when it runs on tensors with no values."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

from minqat.core.device import Device
from minqat.core.errors import MinqatError
from minqat.core.nesting import Nesting, flatten, nest
from minqat.core.op import Spec
from minqat.core.reports import MICRO_BATCH, Report, report
from minqat.core.rules import Builtin
from minqat.core.tape import Node, context, setting, tick
from minqat.core.tensor import Tensor, call_all

Value = TypeVar("Value")


class KeptTensorError(MinqatError):
    tensor: Tensor


class Graph:
    """A function of tensors, as data. Calling it runs its ops again, at any batch size."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.nodes: list[Node] = []
        self.inputs = tuple(inputs)
        self.outputs: tuple[Tensor, ...] = ()
        self.output_nesting: Nesting = None
        self.reports: list[Report] = []
        self.report_counts: Counter[int] = Counter()  # by the listener's id, while the graph is being captured
        self.reads: list[tuple[str, Callable[[], object]]] = []  # see `depends_on`
        self.batched = {tensor.key for tensor in (*inputs, MICRO_BATCH)}  # what depends on the batch
        self.began = tick()
        self._uses_of_name: Counter[str] = Counter()

    def execute(self, node: Node) -> None:
        """Note a call. Its outputs stay without values."""
        if node.op.builtin is Builtin.TRANSFER:
            raise MinqatError(f"{node.name}: A graph runs on one device. Move the tensor beforehand.")
        self._uses_of_name[node.name] += 1
        if (count := self._uses_of_name[node.name]) > 1:
            node.name += f"_{count}"
        if node.op.builtin is not Builtin.ALL_REDUCE and any(map(self.is_batched, node.operands)):
            self.batched.update(output.key for output in node.outputs)
        node.keep_outputs()
        self.nodes.append(node)

    def is_batched(self, tensor: Tensor) -> bool:
        return tensor.key in self.batched

    def results(self) -> list[Tensor]:
        return [*self.outputs, *(summary for each in self.reports for summary in each.summaries)]

    def needed(self) -> list[Node]:
        """The nodes that a result, or an update in place, depends on."""
        wanted, nodes = {tensor.key for tensor in self.results()}, []
        for node in reversed(self.nodes):
            if node.op.updates or any(output.key in wanted for output in node.outputs):
                wanted.update(tensor.key for tensor in node.operands)
                nodes.append(node)
        return nodes[::-1]

    def leaves(self) -> list[Tensor]:
        """Each tensor with values that the graph reads: its weights, switches and constants."""
        read = (*(tensor for node in self.nodes for tensor in node.operands), *self.results())
        return list({tensor.key: tensor for tensor in read if tensor.data is not None}.values())

    def __call__(self, *inputs: Tensor) -> Any:
        return self.interpret(inputs, replay_node)

    def interpret(self, inputs: Sequence[Tensor], run: Callable[[Node, list[Any]], Iterable[Tensor]]) -> Any:
        """Call the graph on tensors, letting `run` compute each node from its arguments."""
        if len(inputs) != len(self.inputs):
            raise MinqatError(f"The model takes {len(self.inputs)} inputs, but got {len(inputs)}.")
        values = {placeholder.key: tensor for placeholder, tensor in zip(self.inputs, inputs)}

        def run_in_segment(node: Node, arguments: list[Any]) -> Iterable[Tensor]:
            with setting(segment=node.segment or context.segment):
                return run(node, arguments)

        walk(self.needed(), values, run_in_segment, keep={tensor.key for tensor in self.results()})
        for listener, summaries in self.reports:
            report(listener, *[values.get(tensor.key, tensor) for tensor in summaries])
        return nest([values.get(tensor.key, tensor) for tensor in self.outputs], self.output_nesting)

    def __copy__(self) -> Graph:
        """The same nodes, in lists that can grow apart."""
        twin = object.__new__(Graph)
        vars(twin).update((name, copy.copy(value)) for name, value in vars(self).items())
        return twin

    def __str__(self) -> str:
        labels: dict[object, str] = {}

        def label(tensor: Tensor | None) -> str:
            return "_" if tensor is None else labels.setdefault(tensor.key, f"%{len(labels)}")

        def declare(tensors: Iterable[Tensor]) -> str:
            return ", ".join(f"{label(tensor)}{list(tensor.shape)}" for tensor in tensors)

        lines = [f"inputs {declare(self.inputs)}"]
        for node in self.needed():
            arguments = [*map(label, node.inputs), *(f"{key}={value}" for key, value in node.attrs.items())]
            lines.append(f"{declare(node.outputs)} = {node.op.name}({', '.join(arguments)})  # {node.name}")
        return "\n".join([*lines, f"outputs {', '.join(map(label, self.outputs))}"])


def walk(
    nodes: Sequence[Node],
    values: dict[object, Value],
    run: Callable[[Node, list[Any]], Iterable[Value]],
    leaf: Callable[[Tensor], Any] = lambda tensor: tensor,
    keep: Collection[object] | None = None,
) -> None:
    """Add to `values`, by key, what `run` makes of each node and of the values of its inputs.

    A value is whatever the caller likes: a tensor, an array, or the number of an integer layer. `leaf` gives that of
    an input that has none. With `keep`, every other value is dropped after its last use, to save memory.
    """
    last_use = {} if keep is None else {t.key: node for node in nodes for t in (*node.outputs, *node.operands)}
    for node in nodes:
        arguments = [None if t is None else values[t.key] if t.key in values else leaf(t) for t in node.inputs]
        values.update(zip([output.key for output in node.outputs], run(node, arguments)))
        for tensor in (*node.outputs, *node.operands):
            if keep is not None and last_use[tensor.key] is node and tensor.key not in keep:
                values.pop(tensor.key, None)


def replay_node(node: Node, arguments: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """Call a node's op on other tensors, in the node's own scope."""
    with setting(scope=node.name.rpartition(".")[0], gradients=context.gradients and node.tracked):
        return call_all(node.op.name, *arguments, **node.attrs)


def capture(function: Callable[..., Any], specs: Sequence[Spec], device: Device) -> Graph:
    """Record what `function` does to tensors of these shapes. Nothing is computed or allocated."""
    graph = Graph([Tensor.wrap(None, spec, device) for spec in specs])
    with setting(graph=graph, scope="", paths=None, gradients=True, segment=None):
        result = function(*graph.inputs)
    outputs, graph.output_nesting = flatten(result)
    graph.outputs = tuple(outputs)
    if not all(isinstance(output, Tensor) for output in outputs):
        raise MinqatError(f"A captured function must return a tensor or a tuple of them, not {result!r}.")
    _require_replayable(graph)
    return graph


def _require_replayable(graph: Graph) -> None:
    made = {tensor.key for tensor in graph.inputs}
    for node in graph.nodes:
        for tensor in node.operands:
            if tensor.data is None and tensor.key not in made:
                error = KeptTensorError(
                    f"{node.name} reads a tensor that was kept from an earlier call. A captured function carries "
                    "nothing from one call to the next: return the value, and pass it in again as an input."
                )
                error.tensor = tensor
                raise error
            if tensor.changed > node.clock:
                raise MinqatError(
                    f"The function changes a weight or a switch after {node.name} has read it, as train(), eval() "
                    "and assign() do. A replay would see only the last value. Make the change outside the "
                    "function, or keep a copy of the model for each mode."
                )
        made.update(output.key for output in node.outputs)
