"""Grids that came with a model that was already quantized. The `pin` op holds one, and `prepare` keeps it."""

from __future__ import annotations

import math

import numpy as np

from minqat.core.graph import Graph, replay_node
from minqat.core.rewrite import Wiring, rewrite
from minqat.core.tape import Node
from minqat.core.tensor import Tensor
from minqat.formats.codes import Codes
from minqat.ops.grid import along
from minqat.quant.weights import WeightQuantizer

PINNED_BITS = 8  # a recipe that asks for fewer takes their place


class Pin:
    """Stands where an activation's quantizer would."""

    def __init__(self, grid: Tensor) -> None:
        self.grid = grid

    def live_grid(self) -> Tensor:
        return self.grid


def without_pins(graph: Graph) -> Graph:
    """With none on its activations."""
    pins = {node for node in Wiring(graph).find("pin") if graph.is_batched(node[0])}
    if not pins:
        return graph
    return rewrite(graph, lambda node, arguments: arguments[:1] if node in pins else replay_node(node, arguments))


def pin_of(wiring: Wiring, weight: Tensor) -> Node | None:
    """The pin from which a weight comes, through nothing but moves."""
    node = wiring.producer(weight)
    while node is not None and node.op.name in ("reshape", "transpose", "slice", "take"):
        node = wiring.producer(node[0])
    return node if node is not None and node.op.name == "pin" else None


def pinned_quantizer(wiring: Wiring, weight: Tensor, channel_axes: int, bits: int) -> WeightQuantizer | None:
    """One that is frozen on the grid of a weight's pin, if it has one that an integer layer can use."""
    if (pin := pin_of(wiring, weight)) is None:
        return None
    rows, pinned = along(wiring.evaluate(pin[1]), pin[0].shape, pin.attrs["axes"]), pin.outputs[0]
    qmin, qmax, channels = int(rows.qmin.min()), int(rows.qmax.max()), math.prod(weight.shape[:channel_axes])
    codes = Codes((qmax - qmin).bit_length(), symmetric=qmin == -qmax and not rows.zero_point.any())
    # Each value's scale and zero point go through the same moves as the value.
    scale, zero_point = (
        wiring.evaluate(weight, {pinned.key: np.broadcast_to(row, pinned.shape)}).reshape(channels, -1)
        for row in (rows.scale, rows.zero_point)
    )
    by_channel = (scale == scale[:, :1]).all() and (zero_point == zero_point[:, :1]).all() and scale.all()
    if not by_channel or bits < min(codes.bits, PINNED_BITS):
        return None
    quantizer = WeightQuantizer(codes, channel_axes, channels)
    quantizer.freeze(codes.with_scale(scale[:, 0], zero_point[:, 0] + codes.qmin - qmin))
    return quantizer
