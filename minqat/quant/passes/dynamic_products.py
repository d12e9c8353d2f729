"""The pass of dynamic quantization: it stores weights as integers, and turns their products into integer ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minqat.core.device import Device
from minqat.core.errors import MinqatError
from minqat.core.graph import Graph, replay_node
from minqat.core.nesting import flatten, nest
from minqat.core.op import Array
from minqat.core.rewrite import constant_values
from minqat.core.rules import Role
from minqat.core.tape import Node, setting
from minqat.core.tensor import Tensor, call
from minqat.formats.tensor import QuantizedTensor
from minqat.nn.functional import concat, sigmoid, tanh
from minqat.ops.windows import Window
from minqat.quant.quantize import quantize
from minqat.quant.recipe import matches


class DynamicProducts:
    """Walks the float graph under capture. The new graph shares no tensor with it, so the float weights can go."""

    def __init__(self, graph: Graph, format: str, per_tensor: bool, keep: Sequence[str], device: Device) -> None:
        self.graph, self.format, self.per_tensor, self.keep, self.device = graph, format, per_tensor, keep, device
        self.weights: dict[str, QuantizedTensor] = {}
        self.constants: dict[str, Tensor] = {}
        self.names: list[str] = []  # of all the weights that could be quantized
        self._first_names: dict[tuple[object, bool], str] = {}  # so that a tensor used twice is stored once
        self._known = constant_values(graph)  # with what is computed without the inputs, such as a folded weight

    def __call__(self, *inputs: Tensor) -> Any:
        outputs, nesting = flatten(self.graph.interpret(inputs, self._run))
        return nest([self._held(y, f"output.{index}") for index, y in enumerate(outputs)], nesting)

    def _values(self, tensor: Tensor) -> Array:
        values = self._known[tensor.key]
        return values.astype(np.float32) if values.dtype.kind == "f" else values

    def _held(self, tensor: Tensor, name: str) -> Tensor:
        if tensor.key not in self._known:
            return tensor
        if (name := self._first_names.setdefault((tensor.key, False), name)) not in self.constants:
            self.constants[name] = Tensor(self._values(tensor), device=self.device)
        return self.constants[name]

    def _quantized(self, tensor: Tensor, name: str) -> QuantizedTensor:
        if (name := self._first_names.setdefault((tensor.key, True), name)) not in self.weights:
            rows = self._values(tensor).reshape(math.prod(tensor.shape[:-1]), -1)
            try:
                self.weights[name] = quantize(rows, format=self.format, axis=None if self.per_tensor else 0)
            except MinqatError as error:
                raise MinqatError(f"{name}: {error}") from None
        return self.weights[name]

    def _run(self, node: Node, arguments: list[Any]) -> Sequence[Tensor]:
        role = node.op.role or Role()
        if not self.graph.is_batched(node.outputs[0]):
            return node.outputs
        if role.kind == "vanishes":
            return arguments[:1]
        labels = {role.weight: "weight", role.bias: "bias"}
        names = [f"{node.name}.{labels.get(index, f'constant_{index}')}" for index in range(len(arguments))]
        weight = None
        if node.op.name in _PRODUCTS and role.weight is not None and arguments[role.weight].key in self._known:
            self.names.append(name := names[role.weight])
            if not any(matches(name, pattern) for pattern in self.keep):
                weight, arguments[role.weight] = self._quantized(arguments[role.weight], name), None
        arguments = [None if tensor is None else self._held(tensor, name) for tensor, name in zip(arguments, names)]
        if weight is None:
            return replay_node(node, arguments)
        with setting(scope=node.name.rpartition(".")[0]):
            return _PRODUCTS[node.op.name](node, weight, *arguments)


def _linear(node: Node, weight: QuantizedTensor, x: Tensor, _: None, bias: Tensor | None) -> list[Tensor]:
    return [call("dynamic_linear", x, bias, weight=weight, groups=len(node[1]) if node[1].ndim == 3 else None)]


def _conv(node: Node, weight: QuantizedTensor, x: Tensor, _: None, bias: Tensor | None) -> list[Tensor]:
    """A linear op on the windows, laid out as rows."""
    window, pixels = Window(**node.attrs), x.reshape(len(x), -1, x.shape[3])
    taps = call("take", pixels, axis=1, indices=window.sources(x.shape).ravel())
    rows = taps.reshape(len(x), -1, window.taps, x.shape[3]).transpose()
    rows = rows.reshape(len(x), -1, *node[1].shape[:-2], node[1].shape[-1])
    return [_linear(node, weight, rows, None, bias)[0].reshape(len(x), *node.outputs[0].shape[1:])]


def _unrolled_gru(
    node: Node, weight: QuantizedTensor, projected: Tensor, hidden: Tensor | None, _: None, bias: Tensor, *__: None
) -> list[Tensor]:
    hiddens, width = [], weight.shape[1]
    hidden = projected[:, 0, :width] * 0 if hidden is None else hidden
    for step in range(projected.shape[1]):
        given, recurrent = projected[:, step], call("dynamic_linear", hidden, None, weight=weight, groups=None)
        gates = sigmoid(given[:, :-width] + recurrent[:, :-width])  # reset, then update
        candidate = tanh(given[:, -width:] + gates[:, :width] * (recurrent[:, -width:] + bias))
        hidden = candidate + gates[:, width:] * (hidden - candidate)
        hiddens.append(hidden[:, None])
    return [concat(hiddens, axis=1)]


def _unrolled_lstm(
    node: Node, weight: QuantizedTensor, projected: Tensor, hidden: Tensor | None, cell: Tensor | None, *_: None
) -> list[Tensor]:
    """The `lstm` op as small ops, so that each step's hidden state can be quantized on its own range."""
    hiddens, width = [], weight.shape[1]
    for step in range(projected.shape[1]):
        gates = projected[:, step]
        if hidden is not None:
            gates = gates + call("dynamic_linear", hidden, None, weight=weight, groups=None)
        input_gate, forget_gate, candidate, output_gate = (
            gates[:, at : at + width] for at in range(0, 4 * width, width)
        )
        from_candidate = sigmoid(input_gate) * tanh(candidate)
        cell = from_candidate if cell is None else sigmoid(forget_gate) * cell + from_candidate
        hidden = sigmoid(output_gate) * tanh(cell)
        hiddens.append(hidden[:, None])
    assert cell is not None
    return [concat(hiddens, axis=1), cell]


# How each op that multiplies by its weight is done with one of integers.
_PRODUCTS: dict[str, Callable[..., list[Tensor]]] = {
    "linear": _linear,
    "grouped_linear": _linear,
    "conv": _conv,
    "grouped_conv": _conv,
    "lstm": _unrolled_lstm,
    "gru": _unrolled_gru,
}
