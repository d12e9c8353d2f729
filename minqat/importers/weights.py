"""Which constants of a foreign graph are weights, what they are called, and how they are stored."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from minqat.core.op import Array, Shape
from minqat.importers.foreign import ForeignGraph, ForeignNode, Names, dotted
from minqat.importers.ops import TRANSLATIONS
from minqat.importers.survey import value_inputs, varying_tensors
from minqat.importers.values import collapsed
from minqat.nn.module import Parameter
from minqat.quant.passes.masks import HUGE

_UNCHANGING = {"Identity", "QuantizeLinear", "DequantizeLinear", "QUANTIZE", "DEQUANTIZE"}
# A weight may pass through these on its way to a layer. Any other op that reads only constants is folded.
_CARRIERS = {
    *_UNCHANGING, "Cast", "CastLike", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice",
    "Gather", "Concat", "RESHAPE", "TRANSPOSE", "BROADCAST_TO", "TILE", "SLICE", "STRIDED_SLICE", "GATHER",
}  # fmt: skip
_PRODUCTS = {"MatMul", "Gemm", "FULLY_CONNECTED", "PRelu", "PRELU"}  # any constant of theirs is a weight
_ANONYMOUS = re.compile(r"^(onnx::|val_|_v_|const|arith\.|tfl\.|tensor_|\d+$)|[;/]")


class StoredWeight(NamedTuple):
    name: str  # of its parameter
    shape: Shape  # the source's
    order: tuple[int, ...]  # the source's axes, as they lie in the parameter


class _Use(NamedTuple):
    node: ForeignNode
    position: int


def take_weights(
    graph: ForeignGraph, scopes: Mapping[ForeignNode, str]
) -> tuple[dict[str, StoredWeight], dict[str, Parameter]]:
    """Moves the weights out of the graph's constants. They come back by the source's name, and by their own."""
    uses, names = _first_uses(graph), Names()
    stored, parameters = {}, {}
    for name in list(graph.constants):
        values = graph.constants[name]
        if (first := uses.get(name)) is None or not _is_weight(name, values, first):
            continue
        del graph.constants[name]
        if (grid := graph.quantization.get(name)) and not grid.zero_point.any():
            is_symmetric = (grid.quantize(values) > grid.qmin).all()
            graph.quantization[name] = dataclasses.replace(grid, qmin=-grid.qmax) if is_symmetric else grid
        own = f"{scopes[first.node]}.{_role_name(first, values)}" if _ANONYMOUS.search(name) else dotted(name)
        weight = stored[name] = StoredWeight(names.unique(own or "weight"), values.shape, _order(first, values.ndim))
        parameters[weight.name] = Parameter(_without_batch(values, first, graph).transpose(weight.order))
    return stored, parameters


def _first_uses(graph: ForeignGraph) -> dict[str, _Use | None]:
    """For each constant, the first layer that it reaches, or None if any node needs to know its values."""
    varying, uses = varying_tensors(graph), dict[str, _Use | None]()
    for node in reversed(graph.nodes):
        for position, name in enumerate(value_inputs(node)):
            translation, use = TRANSLATIONS[node.op], None
            if translation.role(position) != "fixed" and translation.reach == "activations":
                if node.outputs[0] in varying:
                    use = _Use(node, position)
                elif node.op in _CARRIERS and "int" not in node.attrs.get("to", ""):
                    use = uses.get(node.outputs[0])
            uses[name] = uses.get(name, use) and use
    return uses


def _is_weight(name: str, values: Array, use: _Use) -> bool:
    """Single numbers and masks stay fixed, which is how `prepare` knows the idioms that they are part of."""
    if values.dtype.kind != "f" or not values.size:
        return False
    is_named = values.ndim and name.endswith(("weight", "bias", "gamma", "beta"))
    if is_named or TRANSLATIONS[use.node.op].role(use.position) == "weight" or use.node.op in _PRODUCTS:
        return bool(np.isfinite(values).all())
    return values.size > 1 and bool(values.min() > -HUGE and not ((values == 0) | (values == 1)).all())


def _role_name(use: _Use, values: Array) -> str:
    name = TRANSLATIONS[use.node.op].parameter(use.position).name
    if name.endswith(("weight", "bias")):
        return name
    return "bias" if name == "c" or (use.node.op in ("Add", "ADD") and values.ndim == 1) else "weight"


def _order(use: _Use, ndim: int) -> tuple[int, ...]:
    """The layout that the layer's op takes, which spares it a transpose at every call."""
    node = use.node
    is_by_column = node.op in ("MatMul", "QLinearMatMul") or (node.op == "Gemm" and not node.attrs.get("transB"))
    if is_by_column and use.position and ndim == 2:
        return 1, 0
    layouts = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2)}
    return layouts[node.op] if node.op in layouts and ndim == 4 else tuple(range(ndim))


def _without_batch(values: Array, use: _Use, graph: ForeignGraph) -> Array:
    """An exporter that fixes the batch size stores a class token, say, once for each sample."""
    batch = graph.inputs[0].shape[:1]
    if values.ndim < 2 or TRANSLATIONS[use.node.op].role(use.position) == "weight" or use.node.op in _PRODUCTS:
        return values
    return collapsed(values, [axis for axis, size in enumerate(values.shape) if (size,) == batch])
