"""Graphs: the flat list of nodes that a function records when it runs on tensors with no values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from minqat.core.device import Device
from minqat.core.errors import MinqatError
from minqat.core.op import Array, Spec
from minqat.core.tape import Node, context, setting
from minqat.core.tensor import State, Tensor, call_all


class Listener(Protocol):
    """Something that changes once for each step, on the host: an observer's range, a dropout counter."""

    @property
    def listening(self) -> bool:
        """Whether the next update wants its summaries. Otherwise it gets none, which saves copying them."""

    def update(self, *summaries: Array) -> None: ...


class Report(NamedTuple):
    listener: Listener
    summaries: tuple[Tensor, ...]


def report(listener: Listener, *summaries: Tensor) -> None:
    """Update a listener now or, in a graph, after each replay. So a step sees the state it began with."""
    if context.graph is None:
        listener.update(*[summary.numpy() for summary in summaries if listener.listening])
    else:
        context.graph.reports.append(Report(listener, summaries))


class _MicroBatch(State):
    def __deepcopy__(self, memo: object) -> _MicroBatch:
        return self


# Which micro-batch of the step is running. It is 0 in eager code, and a plan puts the true one in its place.
MICRO_BATCH = _MicroBatch([0], np.int32)


class Graph:
    """A function of tensors, as data. Calling it runs its ops again, at any batch size."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.nodes: list[Node] = []
        self.inputs = tuple(inputs)
        self.outputs: tuple[Tensor, ...] = ()
        self.returns_tuple = False
        self.reports: list[Report] = []
        self.batched = {tensor.key for tensor in (*inputs, MICRO_BATCH)}  # what depends on the batch
        self._uses_of_name: Counter[str] = Counter()

    def record(self, node: Node) -> None:
        if node.op.name == "move":
            raise MinqatError(f"{node.name}: A graph runs on one device. Move the tensor beforehand.")
        self._uses_of_name[node.name] += 1
        if (count := self._uses_of_name[node.name]) > 1:
            node.name += f"_{count}"
        if node.op.name != "all_reduce" and any(self.is_batched(tensor) for tensor in node.operands):
            self.batched.update(output.key for output in node.outputs)
        self.nodes.append(node)

    def is_batched(self, tensor: Tensor) -> bool:
        return tensor.key in self.batched

    def needed(self, results: Iterable[Tensor] | None = None) -> list[Node]:
        """The nodes that these results, by default all of them, or an update in place depend on."""
        wanted = {tensor.key for tensor in results or self.results()}
        nodes = []
        for node in reversed(self.nodes):
            if node.op.updates or any(output.key in wanted for output in node.outputs):
                wanted.update(tensor.key for tensor in node.operands)
                nodes.append(node)
        return nodes[::-1]

    def results(self) -> list[Tensor]:
        return [*self.outputs, *(summary for each in self.reports for summary in each.summaries)]

    def __call__(self, *inputs: Tensor) -> Any:
        return self.interpret(inputs, replay_node)

    def interpret(self, inputs: Sequence[Tensor], run: Callable[[Node, list[Any]], Iterable[Tensor]]) -> Any:
        """Walk the nodes, letting `run` compute each from its arguments. A pass is a `run` under capture."""
        if len(inputs) != len(self.inputs):
            raise MinqatError(f"The model takes {len(self.inputs)} inputs, but got {len(inputs)}.")
        values = {placeholder.key: tensor for placeholder, tensor in zip(self.inputs, inputs)}

        def look_up(tensors: Iterable[Tensor | None]) -> list[Any]:
            return [None if tensor is None else values.get(tensor.key, tensor) for tensor in tensors]

        nodes, results = self.needed(), {tensor.key for tensor in self.results()}
        last_reader = {tensor.key: node for node in nodes for tensor in (*node.outputs, *node.operands)}
        for node in nodes:
            with setting(segment=node.segment or context.segment):
                values.update(zip([output.key for output in node.outputs], run(node, look_up(node.inputs))))
            for tensor in (*node.outputs, *node.operands):
                if last_reader[tensor.key] is node and tensor.key not in results:
                    values.pop(tensor.key, None)
        for listener, summaries in self.reports:
            report(listener, *look_up(summaries))
        outputs = look_up(self.outputs)
        return tuple(outputs) if self.returns_tuple else outputs[0]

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


def replay_node(node: Node, arguments: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """Call a node's op on other tensors, in the node's own scope."""
    with setting(scope=node.name.rpartition(".")[0], gradients=context.gradients and node.tracked):
        return call_all(node.op.name, *arguments, **node.attrs)


def capture(function: Callable[..., Any], specs: Sequence[Spec], device: Device) -> Graph:
    """Record what `function` does to tensors of these shapes. Nothing is computed or allocated."""
    graph = Graph([Tensor.wrap(None, spec, device) for spec in specs])
    with setting(graph=graph, scope="", paths=None, gradients=True, segment=None):
        result = function(*graph.inputs)
    graph.returns_tuple = isinstance(result, tuple | list)
    graph.outputs = tuple(result) if graph.returns_tuple else (result,)
    if not all(isinstance(output, Tensor) for output in graph.outputs):
        raise MinqatError(f"A captured function must return a tensor or a tuple of them, not {result!r}.")
    return graph
