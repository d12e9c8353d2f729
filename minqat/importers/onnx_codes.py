"""ONNX gives a grid to the nodes that make and read codes. Here it goes to the tensor, as in TFLite."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from minqat.core.op import Array
from minqat.importers.foreign import ForeignGraph, ForeignNode, Quantization, blaming
from minqat.ops.common import require

_MAX_CHANNELS = 1 << 16
# Where an op on codes has them, with their scale and zero point. -1 is its output.
_BINARY = (0, 1, 2), (3, 4, 5), (-1, 6, 7)
_UNARY = (0, 1, 2), (-1, 3, 4)
CODES: dict[str, tuple[tuple[int, int, int], ...]] = {
    "QuantizeLinear": ((-1, 1, 2),),
    "DequantizeLinear": ((0, 1, 2),),
    "QLinearConv": _BINARY,
    "QLinearMatMul": _BINARY,
    "com.microsoft.QLinearAdd": _BINARY,
    "com.microsoft.QLinearMul": _BINARY,
    "com.microsoft.QLinearGlobalAveragePool": _UNARY,
    "com.microsoft.QLinearSigmoid": _UNARY,
    "com.microsoft.QGemm": ((0, 1, 2), (3, 4, 5), (-1, 7, 8)),
}
# These mean the same on codes as on the values that the codes stand for.
_KEEP_CODES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "MaxPool", "Slice", "Gather"}


def note_quantization(graph: ForeignGraph) -> None:
    constants = _with_derived_constants(graph)
    reads = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
    for index, node in enumerate(graph.nodes):
        with blaming(node):
            if node.op in ("Cast", "Clip") and node.inputs[0] in graph.quantization:
                graph.nodes[index] = node = _absorbed(node, graph, constants, reads[node.inputs[0]])
            for codes, scale, zero_point in CODES.get(node.op, ()):
                name = node.outputs[0] if codes < 0 else node.inputs[codes]
                grid = grid_of(graph, constants, node, name, [*node.inputs, "", ""][scale:][: 1 + zero_point - scale])
                if graph.quantization.setdefault(name, grid).key != grid.key:
                    require(name in graph.constants, "It reads codes with another scale than they were made with.")
                    twin = f"{name}/{index}"  # equal codes, such as biases of zero, may be stored once
                    graph.constants[twin], graph.quantization[twin] = graph.constants[name], grid
                    inputs = (*node.inputs[:codes], twin, *node.inputs[codes + 1 :])
                    graph.nodes[index] = node = dataclasses.replace(node, inputs=inputs)
            if node.op in _KEEP_CODES and node.inputs[0] in graph.quantization:
                grid = graph.quantization[node.inputs[0]]
                require(
                    grid.scale.size == 1 or node.op == "Identity", "It moves codes that have a scale for each channel."
                )
                graph.quantization[node.outputs[0]] = grid
    for node in reversed(graph.nodes):  # a table of codes may be dequantized only after it is looked up
        if node.op in _KEEP_CODES and (later := graph.quantization.get(node.outputs[0])) and later.scale.size == 1:
            graph.quantization.setdefault(node.inputs[0], later)


def _absorbed(node: ForeignNode, graph: ForeignGraph, constants: Mapping[str, Array], readers: int) -> ForeignNode:
    """PyTorch's exporter casts codes to their own type, and clips them for a grid of fewer bits."""
    grid = graph.quantization[node.inputs[0]]
    if node.op == "Clip" and readers == 1:
        given = zip((*node.inputs[1:], "", ""), (grid.qmin, grid.qmax))
        low, high = (int(constants[name].item()) if name else limit for name, limit in given)
        graph.quantization[node.inputs[0]] = dataclasses.replace(grid, qmin=low, qmax=high)
    elif node.op == "Clip" or "int" not in node.attrs["to"] or ml_dtypes.iinfo(node.attrs["to"]).max != grid.qmax:
        return node
    return ForeignNode(node.name, "Identity", node.inputs[:1], node.outputs)


def _with_derived_constants(graph: ForeignGraph) -> dict[str, Array]:
    """PyTorch's exporter copies equal scales with `Identity`, and makes a bias's zero points with two more nodes."""
    constants = dict(graph.constants)
    for node in graph.nodes:
        if len(node.inputs) == 1 and (x := constants.get(node.inputs[0])) is not None and x.ndim <= 1:
            if node.op == "Identity" or (node.op == "Cast" and x.size <= _MAX_CHANNELS):
                constants[node.outputs[0]] = x.astype(node.attrs.get("to", x.dtype), copy=False)
            elif node.op == "ConstantOfShape" and x.size == 1:  # one entry serves all channels
                constants[node.outputs[0]] = node.attrs.get("value", np.zeros(1, np.float32))
    return constants


def computes_on_codes(node: ForeignNode, graph: ForeignGraph) -> bool:
    """Whether it takes codes for the whole numbers that they are. No op of TFLite's, which are in capitals, does."""
    if node.op in CODES or node.op in ("Shape", "Identity") or node.op.isupper():
        return False
    reads, makes = (not graph.quantization.keys().isdisjoint(names) for names in (node.inputs, node.outputs))
    return (reads or makes) and not (reads and makes and node.op in _KEEP_CODES)


def grid_of(
    graph: ForeignGraph, constants: Mapping[str, Array], node: ForeignNode, name: str, parameters: Sequence[str]
) -> Quantization:
    """That of the tensor `name`. `parameters` names its scale and its zero point."""
    is_constant = parameters[0] and all(each in constants for each in filter(None, parameters))
    require(is_constant, "Its scale and zero point must be constants. Import the float model in its place.")
    scale = constants[parameters[0]]
    require(scale.ndim <= 1 and not node.attrs.get("block_size"), "Scales by block are not supported.")
    if parameters[1]:
        zero_point = constants[parameters[1]]
    else:
        known = constants.get(name, next((port for port in graph.inputs if port.name == name), None))
        zero_point = np.zeros(1, node.attrs.get("output_dtype", "uint8") if known is None else known.dtype)
    require("int" in zero_point.dtype.name, f"Codes of {zero_point.dtype} are not supported.")
    of_type, made = ml_dtypes.iinfo(zero_point.dtype), graph.quantization.get(name)
    limits = (made.qmin, made.qmax) if made else (of_type.min, of_type.max)
    by_rows = node.op in ("QLinearConv", "ConvInteger") or node.attrs.get("transB")
    scales, zero_points = np.broadcast_arrays(scale.astype(np.float32).ravel(), zero_point.astype(np.int64).ravel())
    return Quantization(scales, zero_points, node.attrs.get("axis", 0 if by_rows else 1), *limits)
