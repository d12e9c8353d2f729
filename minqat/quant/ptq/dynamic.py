"""Dynamic quantization: weights are stored as integers, and activations are quantized at each call."""

from __future__ import annotations

import copy
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.device import CPU, Device
from minqat.core.errors import MinqatError, suggest
from minqat.core.graph import Graph, capture, replay_node
from minqat.core.op import Array, Role, Spec
from minqat.core.tape import Node, no_grad, setting
from minqat.core.tensor import Tensor, call
from minqat.formats.format import IntegerFormat, find_format, flaw
from minqat.formats.tensor import Entry, QuantizedTensor, open_checkpoint, shelve, write_checkpoint
from minqat.io import safetensors
from minqat.io.files import PathLike, replacing
from minqat.nn.functional import concat, sigmoid, tanh
from minqat.nn.module import Module
from minqat.quant.observers import real_array
from minqat.quant.prepare import Batch, Prepared, prepare, require_like_example
from minqat.quant.quantize import quantize
from minqat.quant.recipe import Recipe, matches
from minqat.runtime.plan import Plan

_PRODUCTS = ("linear", "grouped_linear", "lstm")


class DynamicModel:
    """Call it on arrays that have a batch axis. A sample's codes do not depend on the rest of its batch.

    `weights` holds the quantized matrices by name, and `constants` all that stays float32.
    """

    def __init__(
        self, graph: Graph, weights: dict[str, QuantizedTensor], constants: dict[str, Tensor], threads: int | None
    ) -> None:
        self.graph, self.weights, self.constants, self._threads = graph, weights, constants, threads
        self._plan = self._new_plan()

    def _new_plan(self) -> Plan:
        return Plan(self.graph, self.graph.inputs[0].device, threads=self._threads)

    @property
    def nbytes(self) -> int:
        return sum(w.nbytes for w in self.weights.values()) + sum(c.spec.nbytes for c in self.constants.values())

    def __call__(self, *inputs: ArrayLike) -> Any:
        """One float32 array, or a tuple of them if the model has several outputs."""
        arrays = [np.asarray(x) for x in inputs]
        require_like_example(self.graph, arrays)
        for index, (array, example) in enumerate(zip(arrays, self.graph.inputs)):
            if reason := flaw(real_array(array)):
                raise MinqatError(f"Input {index}: {reason}")
            arrays[index] = array.astype(np.float32, copy=False) if example.dtype.kind == "f" else array
        result = self._plan(*arrays)
        if any(np.isnan(y).any() for y in (result if isinstance(result, tuple) else [result])):
            raise MinqatError("The result holds NaN: a category index is out of range, or a value left float32's.")
        return result

    def save_state(self, path: PathLike) -> None:
        """Write the weights, still quantized, and the constants as a safetensors checkpoint."""
        scratch = io.BytesIO()
        entries = {name: shelve(weight, scratch) for name, weight in self.weights.items()}
        entries |= {name: Entry({"data": safetensors.append(scratch, c.numpy())}) for name, c in self.constants.items()}
        with replacing(path) as file:
            write_checkpoint(file, entries, {})

    def load_state(self, path: PathLike) -> None:
        """Load all that `save_state` wrote for the same architecture and options or, if it does not fit, none."""
        with open_checkpoint(path) as (entries, _):
            saved: dict[str, Any] = {
                name: entry.quantized(name) if entry.description else entry.parts["data"].read()
                for name, entry in entries.items()
            }
        own: dict[str, Any] = {**self.weights, **{name: constant.numpy() for name, constant in self.constants.items()}}
        for name in sorted(own.keys() | saved.keys()):
            if (found := _outline(saved.get(name))) != (wanted := _outline(own.get(name))):
                raise MinqatError(f"{name} is {found} in {path}, but {wanted} in this model.")
        names = {weight: name for name, weight in self.weights.items()}
        for node in self.graph.nodes:
            if node.op.name == "dynamic_linear":
                node.attrs = {**node.attrs, "weight": saved[names[node.attrs["weight"]]]}
        for name, constant in self.constants.items():
            constant.assign(saved[name])
        self.weights, self._plan = {name: saved[name] for name in self.weights}, self._new_plan()


def _outline(value: QuantizedTensor | Array | None) -> str:
    return (
        "absent" if value is None else f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else repr(value)
    )


class _Rewrite:
    """Walks the float graph under capture. The new graph shares no tensor with it, so the float weights can go."""

    def __init__(self, graph: Graph, format: str, per_tensor: bool, keep: Sequence[str], device: Device) -> None:
        self.graph, self.format, self.per_tensor, self.keep, self.device = graph, format, per_tensor, keep, device
        self.weights: dict[str, QuantizedTensor] = {}
        self.constants: dict[str, Tensor] = {}
        self.names: list[str] = []  # of all the weights that could be quantized
        self._first_names: dict[tuple[object, bool], str] = {}  # so that a tensor used twice is stored once
        self._known: dict[object, Tensor] = {}  # what is computed without the inputs, such as a folded weight
        with no_grad():
            for node in graph.needed():
                if not graph.is_batched(node.outputs[0]):
                    outputs = replay_node(node, [None if t is None else self._known.get(t.key, t) for t in node.inputs])
                    self._known.update(zip([output.key for output in node.outputs], outputs))

    def __call__(self, *inputs: Tensor) -> Any:
        result = self.graph.interpret(inputs, self._run)
        outputs = [
            self._held(y, f"output.{index}")
            for index, y in enumerate(result if isinstance(result, tuple) else [result])
        ]
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def _is_constant(self, tensor: Tensor) -> bool:
        return tensor.data is not None or tensor.key in self._known

    def _values(self, tensor: Tensor) -> Array:
        with setting(graph=None):
            values = self._known.get(tensor.key, tensor).numpy()
        return values.astype(np.float32) if values.dtype.kind == "f" else values

    def _held(self, tensor: Tensor, name: str) -> Tensor:
        if not self._is_constant(tensor):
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
        if node.op.name in _PRODUCTS and role.weight is not None and self._is_constant(arguments[role.weight]):
            self.names.append(name := names[role.weight])
            if not any(matches(name, pattern) for pattern in self.keep):
                weight, arguments[role.weight] = self._quantized(arguments[role.weight], name), None
        arguments = [None if tensor is None else self._held(tensor, name) for tensor, name in zip(arguments, names)]
        if weight is None:
            return replay_node(node, arguments)
        with setting(scope=node.name.rpartition(".")[0]):
            if node.op.name == "lstm":
                return _unrolled_lstm(*arguments[:3], weight=weight)
            groups = len(node[1]) if node.op.name == "grouped_linear" else None
            return [call("dynamic_linear", arguments[0], arguments[2], weight=weight, groups=groups)]


def _unrolled_lstm(
    projected: Tensor, hidden: Tensor | None, cell: Tensor | None, *, weight: QuantizedTensor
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


def quantize_dynamic(
    model: Module,
    example: Batch,
    format: str = "int8",
    *,
    per_tensor: bool = False,
    keep: str | Sequence[str] = (),
    device: str | Device = CPU,
    threads: int | None = None,
) -> DynamicModel:
    """`model` in eval mode, with integer products in its linear layers, convolutions and LSTMs. It needs no data.

    `example` is one batch, of which only the shapes and dtypes matter. Weights take any integer `format`, with a
    scale for each output unless `per_tensor`. Those that match a name or pattern in `keep` stay float.
    """
    codec, device, keep = find_format(format), Device.parse(device), [keep] if isinstance(keep, str) else keep
    if not isinstance(codec, IntegerFormat):
        raise MinqatError(f"An integer product needs an integer format, such as int8 or int4, not {codec.name}.")
    if not device.on_host:
        raise MinqatError(f"Dynamic quantization runs on cpu or numpy. For {device}, prepare and convert the model.")
    if isinstance(model, Prepared) or not isinstance(model, Module):
        raise MinqatError("quantize_dynamic takes a float module. Of a prepared model, that is its .model.")
    graph = copy.copy(prepare(model, example, Recipe(enabled=False)).graph)
    graph.reports = []
    rewrite = _Rewrite(graph, codec.name, per_tensor, keep, device)
    specs = [Spec(x.shape, np.dtype(np.float32) if x.dtype.kind == "f" else x.dtype) for x in graph.inputs]
    rewritten = capture(rewrite, specs, device)
    if not rewrite.names:
        raise MinqatError("The model has no linear layer, convolution or LSTM, so there is nothing to quantize.")
    for pattern in keep:
        if not any(matches(name, pattern) for name in rewrite.names):
            raise MinqatError(f"keep={pattern!r} matches no weight. {suggest(pattern, rewrite.names)}")
    return DynamicModel(rewritten, rewrite.weights, rewrite.constants, threads)
