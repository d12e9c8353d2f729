"""The pass that folds batch norm, with its running statistics, into the weight and bias before it.

The folded weight is computed in the graph, so it is what gets quantized, and the norm's gain and bias still learn.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.device import Device
from minqat.core.graph import Graph, capture, replay_node
from minqat.core.tape import Node, setting
from minqat.core.tensor import State, Tensor, call
from minqat.nn.functional import sqrt
from minqat.nn.images import BatchNorm


def fold_batch_norms(graph: Graph, device: Device) -> Graph:
    """The same function as `graph` in eval mode, with no batch norm in it."""
    if not any(node.op.name == "batch_norm" for node in graph.nodes):
        return graph
    graph = copy.copy(graph)
    graph.reports = [report for report in graph.reports if not isinstance(report.listener, BatchNorm)]
    layer_before = _layers_before_norms(graph)
    norm_after = {layer: norm for norm, layer in layer_before.items()}

    def run(node: Node, arguments: list[Any]) -> Sequence[Tensor]:
        if node in norm_after:
            arguments[1:] = _folded(norm_after[node], *arguments[1:])
        if node.op.name != "batch_norm":
            return replay_node(node, arguments)
        return arguments[:1] if node in layer_before else [_on_its_own(node, arguments[0])]

    return capture(lambda *inputs: graph.interpret(inputs, run), [x.spec for x in graph.inputs], device)


def _layers_before_norms(graph: Graph) -> dict[Node, Node]:
    """For each norm that has one: the linear op whose outputs are its channels, and feed nothing else."""
    nodes = graph.needed()
    uses = Counter(tensor.key for tensor in (*graph.results(), *(t for node in nodes for t in node.operands)))
    makers = {node.outputs[0].key: node for node in nodes if uses[node.outputs[0].key] == 1}
    found = {}
    for norm in (node for node in nodes if node.op.name == "batch_norm"):
        x, axis, wanted = norm[0], 1, "linear"
        if (maker := makers.get(x.key)) and maker.op.name == "transpose":
            x, axis = maker[0], maker.attrs["axes"][axis]
        if axis != x.ndim - 1:
            continue
        if (maker := makers.get(x.key)) and maker.op.name == "reshape" and maker[0].shape[:-2] == x.shape[:-1]:
            x, wanted = maker[0], "grouped_linear"
        if (maker := makers.get(x.key)) and maker.op.name == wanted and not graph.is_batched(maker[1]):
            found[norm] = maker
    return found


def _folded(norm: Node, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    with setting(scope=norm.name):
        shape, (mean, variance) = weight.shape[:-1], (norm[3][row] for row in range(2))
        factor = (norm[1] / sqrt(variance + norm.attrs["epsilon"])).reshape(shape)
        centred = -mean.reshape(shape) if bias is None else bias - mean.reshape(shape)
        return weight * factor[..., None], centred * factor + norm[2].reshape(shape)


def _on_its_own(norm: Node, x: Tensor) -> Tensor:
    """A linear op with one weight for each channel. That weight has a scale to itself, so it loses nothing."""
    weight, bias = _folded(norm, State(np.ones((x.shape[1], 1, 1))), None)
    with setting(scope=norm.name.rpartition(".")[0]):
        channels_last = x.transpose(0, *range(2, x.ndim), 1)
        y = call("grouped_linear", channels_last[..., None], weight, bias).reshape(channels_last.shape)
        return y.transpose(0, -1, *range(1, x.ndim - 1))
