"""The pass that folds batch norm, with its running statistics, into the weight and bias before it.

The folded weight is computed in the graph, so it is what gets quantized, and the norm's gain and bias still learn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.graph import Graph, replay_node
from minqat.core.rewrite import Wiring, rewrite, subgraph
from minqat.core.tape import Node, setting
from minqat.core.tensor import State, Tensor, call
from minqat.nn.functional import sqrt
from minqat.nn.images import BatchNorm


def fold_batch_norms(graph: Graph) -> Graph:
    """The same function as `graph` in eval mode, with no batch norm in it."""
    graph = subgraph(graph, lambda listener: not isinstance(listener, BatchNorm))
    wiring = Wiring(graph)
    layer_before = {norm: _layer_before(norm, wiring, graph) for norm in wiring.find("batch_norm")}
    norm_after = {layer: norm for norm, layer in layer_before.items()}

    def run(node: Node, arguments: list[Any]) -> Sequence[Tensor]:
        if node in norm_after:
            arguments[1:] = _folded(norm_after[node], *arguments[1:])
        if node not in layer_before:
            return replay_node(node, arguments)
        return arguments[:1] if layer_before[node] else [_on_its_own(node, arguments[0])]

    return rewrite(graph, run) if layer_before else graph


def _layer_before(norm: Node, wiring: Wiring, graph: Graph) -> Node | None:
    """The linear op or convolution whose outputs are a norm's channels and feed nothing else, if there is one."""
    x, channel_axis = norm[0], 1
    squeezed = wiring.match(x, "transpose", "reshape")  # a sequence was an image of one row
    if moves := squeezed if squeezed and squeezed[1][0].shape[:2] == x.shape[:2] else wiring.match(x, "transpose"):
        x, channel_axis = moves[0][0], moves[0].attrs["axes"][channel_axis]  # outputs on their way to channels first
    convolution = wiring.match(x, "conv") or wiring.match(x, "grouped_conv")
    chain = convolution or wiring.match(x, "linear") or wiring.match(x, "grouped_linear", "reshape")
    if not chain or channel_axis != x.ndim - 1:
        return None
    layer = chain[0]
    rows = layer.outputs[0].shape[: 1 - layer[1].ndim]
    return layer if (convolution or rows == x.shape[:-1]) and not graph.is_batched(layer[1]) else None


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
