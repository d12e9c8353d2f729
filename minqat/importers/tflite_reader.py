"""Reading a TFLite file. An op's options become its attrs, under the schema's names."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.importers.foreign import MAX_NODES, ForeignGraph, ForeignNode, Names, Port, Quantization, blaming
from minqat.ops.common import require

_MAX_LIST = 1024  # of a tensor's axes, or an op's inputs
_MAX_NAME = 1 << 16


def _members(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


_TYPES = {number: name.lower() for number, name in _members(tflite.TensorType).items()}
_OPTIONS = _members(tflite.BuiltinOptions)
_ENUMERATIONS = {
    "padding": _members(tflite.Padding),
    "fused_activation_function": _members(tflite.ActivationFunctionType),
    "mode": _members(tflite.MirrorPadMode),
}
_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")


def read_tflite(path: Path) -> ForeignGraph:
    try:
        graph = _Reader(path.read_bytes()).graph
    except struct.error:
        raise MinqatError("It is cut short or damaged.") from None
    graph.check()
    return graph


def _listed(item: Callable[[int], Any], length: int, limit: int = _MAX_LIST) -> list[Any]:
    require(length <= limit, f"It is damaged: a list in it has {length:,} entries.")
    return [item(index) for index in range(length)]


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content, self._model = content, tflite.Model.GetRootAs(content)
        require(self._model.SubgraphsLength(), "It holds no graph.")
        main, names = self._model.Subgraphs(0), Names()
        self._tensors = _listed(main.Tensors, main.TensorsLength(), MAX_NODES)
        self._names = [names.unique(_text(each.Name()) or f"tensor_{at}") for at, each in enumerate(self._tensors)]
        self._codes = _listed(self._model.OperatorCodes, self._model.OperatorCodesLength())
        self.graph = ForeignGraph(stored_bytes=len(content))

        for name, tensor in zip(self._names, self._tensors):
            with blaming(f"Tensor {name!r:.80}"):
                self._tensor(name, tensor)
        self.graph.inputs = [self._port(index) for index in _listed(main.Inputs, main.InputsLength())]
        self.graph.outputs = list(self._named(main.Outputs, main.OutputsLength()))
        self.graph.nodes = [self._node(each) for each in _listed(main.Operators, main.OperatorsLength(), MAX_NODES)]

    def _named(self, item: Callable[[int], int], length: int) -> tuple[str, ...]:
        return tuple(self._names[index] if index >= 0 else "" for index in _listed(item, length))

    def _port(self, index: int) -> Port:
        tensor = self._tensors[index]
        shape = _listed(tensor.Shape, tensor.ShapeLength())
        for axis, size in enumerate(_listed(tensor.ShapeSignature, tensor.ShapeSignatureLength())):
            if axis and size < 0:  # converters fix the batch inside the graph even where they leave it open here
                shape[axis] = None
        require(all(size is None or size > 0 for size in shape), f"An input cannot have shape {shape}.")
        return Port(self._names[index], _dtype(tensor), tuple(shape))

    def _tensor(self, name: str, tensor: Any) -> None:
        shape, data = _listed(tensor.Shape, tensor.ShapeLength()), self._buffer(tensor.Buffer())
        require(min(shape, default=0) >= 0, "It has a negative size.")
        is_int4 = _TYPES.get(tensor.Type()) == "int4"
        if data.size:
            require(tensor.Sparsity() is None, "Sparse weights are not supported.")
            if is_int4:  # two to a byte, the low one first
                data = (np.stack([data << 4, data], 1).view(np.int8) >> 4).ravel()[: np.prod(shape)]
            self.graph.constants[name] = data.view(np.int8 if is_int4 else _dtype(tensor)).reshape(shape)
        elif tensor.IsVariable() or 0 in shape:  # a recurrent state, which starts from zero
            self.graph.constants[name] = np.broadcast_to(np.float32(0), shape)
            return
        grid = tensor.Quantization()
        if grid is not None and grid.ScaleLength() and "int" in _TYPES[tensor.Type()]:
            limits = (-8, 7) if is_int4 else (np.iinfo(_dtype(tensor)).min, np.iinfo(_dtype(tensor)).max)
            scale, zero_point = np.broadcast_arrays(grid.ScaleAsNumpy(), np.int64(grid.ZeroPointAsNumpy()))
            axis = grid.QuantizedDimension() if len(shape) > 1 else 0  # older files give a bias its weight's axis
            self.graph.quantization[name] = Quantization(scale, zero_point, axis, *limits)

    def _buffer(self, index: int) -> Array:
        require(index < max(self._model.BuffersLength(), 1), "Its buffer is missing.")
        buffer = self._model.Buffers(index) if index else None
        if buffer is not None and buffer.Offset() > 1:  # a large model keeps its data after the tables
            return np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer is not None and buffer.DataLength() else np.zeros(0, np.uint8)

    def _node(self, operator: Any) -> ForeignNode:
        code = self._codes[operator.OpcodeIndex()]
        op = tflite.BUILTIN_OPCODE2NAME.get(code.BuiltinCode(), f"BUILTIN_{code.BuiltinCode()}")
        inputs = self._named(operator.Inputs, operator.InputsLength())
        outputs, attrs = self._named(operator.Outputs, operator.OutputsLength()), _options(operator)
        if op == "CAST":
            attrs = {"to": _dtype(self._tensors[operator.Outputs(0)]).name}
        op = "TFLITE_" * (op in ("LSTM", "RNN")) + op  # single steps, unlike ONNX's ops of these names
        op = f"CUSTOM {_text(code.CustomCode())}" if op == "CUSTOM" else op
        return ForeignNode(outputs[0] if outputs else op, op, inputs, outputs, attrs)


def _text(stored: bytes | None) -> str:
    require(len(stored or b"") <= _MAX_NAME, "It is damaged: a name in it has no end.")
    return (stored or b"").decode(errors="replace")


def _dtype(tensor: Any) -> np.dtype[Any]:
    name = _TYPES.get(tensor.Type(), "an unknown type")
    require(_NUMERIC.fullmatch(name), f"Tensors of {name} are not supported.")
    return np.dtype(name)


def _options(operator: Any) -> dict[str, Any]:
    table, kind = operator.BuiltinOptions(), _OPTIONS.get(operator.BuiltinOptionsType(), "NONE")
    if table is None or kind == "NONE":
        return {}
    options = getattr(tflite, kind)()
    options.Init(table.Bytes, table.Pos)
    attrs = {}
    for field in vars(type(options)):
        if not re.search(r"^(_|GetRootAs|Init$)|(BufferHasIdentifier|AsNumpy|Length|IsNone)$", field):
            read, length = getattr(options, field), getattr(options, f"{field}Length", None)
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", field).lower()
            value = tuple(_listed(read, length())) if length else read()
            attrs[name] = _ENUMERATIONS.get(name, {}).get(value, value)
    return attrs
