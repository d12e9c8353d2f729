"""The few idioms of foreign graphs that `prepare` could not make out once their parts had been translated."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from minqat.importers.foreign import ForeignGraph, ForeignNode, blaming
from minqat.importers.onnx_codes import grid_of


def without_dynamic_rounding(graph: ForeignGraph) -> None:
    """Makes float layers with quantized weights of what ONNX Runtime's `quantize_dynamic` writes.

    That is Mul(Cast(MatMulInteger(codes, weight, ...)), Mul(scale, weight_scale)), with the input's codes and scale
    from DynamicQuantizeLinear. An integer model has fixed ranges for its activations instead.
    """
    makers = {name: node for node in graph.nodes for name in node.outputs}

    def made_by(name: str, *ops: str) -> ForeignNode | None:
        return makers[name] if name in makers and makers[name].op in ops else None

    weights = []
    for index, node in enumerate(graph.nodes):
        cast = made_by(node.inputs[0], "Cast") if node.op == "Mul" else None
        layer = cast and made_by(cast.inputs[0], "MatMulInteger", "ConvInteger")
        rounding = layer and made_by(layer.inputs[0], "DynamicQuantizeLinear")
        scales = rounding and made_by(node.inputs[1], "Mul")
        if layer and rounding and scales and (scales.inputs[0], layer.inputs[2]) == rounding.outputs[1:]:
            with blaming(layer):
                _, weight, _, zero_point = layer.inputs
                graph.quantization[weight] = grid_of(
                    graph, graph.constants, layer, weight, [scales.inputs[1], zero_point]
                )
            op, inputs = layer.op.removesuffix("Integer"), (rounding.inputs[0], f"{weight}/{index}")
            weights.append(ForeignNode(weight, "Identity", (weight,), inputs[1:]))
            graph.nodes[index] = dataclasses.replace(layer, op=op, inputs=inputs, outputs=node.outputs)
    graph.nodes[:0] = weights


def without_infinite_padding(graph: ForeignGraph) -> None:
    """Padding with -inf, which no grid can hold, is how some exporters pad a max pool. The edge's values serve too."""
    readers = defaultdict[str, list[ForeignNode]](list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
    for index, node in enumerate(graph.nodes):
        if node.op not in ("Pad", "PADV2") or len(node.inputs) < 3 or node.outputs[0] in graph.outputs:
            continue
        margins, value = map(graph.constants.get, node.inputs[1:3])
        is_pooled = all(
            each.op in ("MaxPool", "MAX_POOL_2D") and max(each.attrs.get("dilations", [1])) == 1
            for each in readers[node.outputs[0]]
        )
        if is_pooled and margins is not None and value is not None and (value < -1e30).all():
            graph.constants[name := f"{node.outputs[0]}/margins"] = margins.T
            inputs = node.inputs[0], name, "", *node.inputs[3:]
            graph.nodes[index] = dataclasses.replace(node, op="Pad", inputs=inputs, attrs={"mode": "edge"})


def with_gains_last(graph: ForeignGraph) -> None:
    """Keras normalises as `centred * (inverse * gain)`. With the gain outside, `prepare` knows the layer norm."""
    makers = {name: node for node in graph.nodes for name in node.outputs}

    def is_product(node: ForeignNode | None) -> bool:
        if node is None or node.op not in ("Mul", "MUL") or node.outputs[0] in graph.quantization:
            return False
        return node.attrs.get("fused_activation_function", "NONE") == "NONE"

    nodes = []
    for node in graph.nodes:
        if is_product(node) and is_product(factor := makers.get(node.inputs[1])) and factor:
            inverse, gain = factor.inputs
            if gain in graph.constants and inverse in makers and makers[inverse].op in ("RSQRT", "Reciprocal"):
                normalised = f"{node.outputs[0]}/normalised"
                nodes.append(ForeignNode(node.name, "Mul", (node.inputs[0], inverse), (normalised,)))
                node = ForeignNode(node.name, "Mul", (normalised, gain), node.outputs)
        nodes.append(node)
    graph.nodes = nodes
