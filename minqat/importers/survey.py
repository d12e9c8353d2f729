"""What can be told of a foreign graph without any shapes: what depends on the inputs, and what is not supported."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from minqat.core.errors import MinqatError, counted
from minqat.importers.foreign import ForeignGraph, ForeignNode, Port
from minqat.importers.onnx_codes import computes_on_codes
from minqat.importers.ops import TRANSLATIONS

_READS_SHAPE = {"Shape", "Size", "SHAPE", "ZEROS_LIKE"}
_LOOKUPS = {"Gather": (0, 1), "GATHER": (0, 1), "EMBEDDING_LOOKUP": (1, 0)}  # where the table and the indices are
# The next two are in lower case and without underscores, which serves both formats.
_PASS_INDICES = {
    "cast", "identity", "reshape", "flatten", "squeeze", "unsqueeze", "expanddims", "transpose", "slice", "split",
    "stridedslice", "splitv", "unpack", "gather", "add", "sub", "mul", "not", "logicalnot", "where", "select",
    "selectv2", "clip", "min", "max", "minimum", "maximum", "mod", "floormod",
}  # fmt: skip
_GIVE_FLAGS = {
    "equal", "notequal", "greater", "less", "greaterorequal", "lessorequal", "greaterequal", "lessequal", "isnan",
}  # fmt: skip
_HINTS = {
    "DynamicQuantizeLinear": "import the float model that this one was made from",
    **dict.fromkeys(["ArgMax", "ARG_MAX", "TopK", "TOPK_V2"], "export the model with its scores as the output"),
}
_NAMED_NODES = 8  # for each problem


def needed_nodes(graph: ForeignGraph) -> list[ForeignNode]:
    wanted, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if wanted.intersection(filter(None, node.outputs)):
            wanted.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def value_inputs(node: ForeignNode) -> Sequence[str]:
    """Those of which it reads more than the shape or the type."""
    return () if node.op in _READS_SHAPE else node.inputs[:1] if node.op == "CastLike" else node.inputs


def varying_tensors(graph: ForeignGraph) -> set[str]:
    """Those that depend on the values of the inputs."""
    varying = {port.name for port in graph.inputs}
    for node in graph.nodes:
        if varying.intersection(value_inputs(node)):
            varying.update(filter(None, node.outputs))
    return varying


def category_counts(graph: ForeignGraph) -> dict[str, int]:
    """For each input that picks rows of a table, how many there are. It is 2 for a mask."""
    counts = {port.name: 2 for port in graph.inputs if _is_mask(port)}
    varying, tables = varying_tensors(graph), dict(graph.constants)
    sources = {port.name: port.name for port in graph.inputs}  # for what is a function of one input, value by value
    for node in graph.nodes:
        if _plain(node) in ("dequantize", "dequantizelinear", "quantizelinear") and node.inputs[0] in tables:
            tables[node.outputs[0]] = tables[node.inputs[0]]
        indices, rows = "", 0
        if node.op in _LOOKUPS and len(node.inputs) == 2:
            table, indices = (node.inputs[at] for at in _LOOKUPS[node.op])
            rows = len(tables.get(table, ()))
        elif _plain(node) == "onehot" and node.inputs[1] in tables:
            indices, rows = node.inputs[0], int(tables[node.inputs[1]].item())
        origins = {sources.get(name) for name in value_inputs(node) if name in varying}
        if indices in sources:
            counts[sources[indices]] = max(counts.get(sources[indices], 2), rows)
        elif _plain(node) in _PASS_INDICES | _GIVE_FLAGS and len(origins) == 1 and (origin := origins.pop()):
            sources.update(dict.fromkeys(filter(None, node.outputs), origin))
    return counts


def _plain(node: ForeignNode) -> str:
    return node.op.replace("_", "").lower()


def _is_mask(port: Port) -> bool:
    """Narrower whole numbers are amounts, such as pixels, or codes."""
    return port.dtype.kind == "b" or (port.dtype.kind in "iu" and port.dtype.itemsize >= 4)


def require_supported(graph: ForeignGraph) -> None:
    varying, read = varying_tensors(graph), {*graph.outputs, *(name for node in graph.nodes for name in node.inputs)}
    real = {port.name for port in graph.inputs} - category_counts(graph).keys()  # neither masks nor made of them
    makers = {name: node.op for node in graph.nodes for name in node.outputs}
    problems = defaultdict[str, list[ForeignNode]](list)
    for node in graph.nodes:
        for problem in _problems(node, varying, real, read):
            problems[f"{node.op:.60}: {problem}"].append(node)
        if node.op in TRANSLATIONS and computes_on_codes(node, graph):
            problems[f"{node.op}: it is not supported on quantized codes"].append(node)
        if node.op == "IsNaN" and node.inputs[0] in varying and makers.get(node.inputs[0]) != "Softmax":
            problems["IsNaN: it is supported only after a Softmax"].append(node)
        is_lookup = node.op in _LOOKUPS and varying.intersection(node.inputs[_LOOKUPS[node.op][1] :][:1])
        is_supported = node.op in TRANSLATIONS and TRANSLATIONS[node.op].reach == "activations"
        gives_flags = _plain(node) in _GIVE_FLAGS or node.attrs.get("to") == "bool"
        if is_supported and not gives_flags and (is_lookup or real.intersection(value_inputs(node))):
            real.update(filter(None, node.outputs))
    if problems:
        lines = [f"  {problem}, at {_listed(nodes)}" for problem, nodes in problems.items()]
        count = len({node for nodes in problems.values() for node in nodes})
        raise MinqatError("\n".join([f"{counted(count, 'node', 'nodes')} cannot be imported:", *lines]))


def _problems(node: ForeignNode, varying: set[str], real: set[str], read: set[str]) -> Iterator[str]:
    if (translation := TRANSLATIONS.get(node.op)) is None:
        yield "the op is not supported" + (f" ({_HINTS[node.op]})" if node.op in _HINTS else "")
        return
    yield from translation.objections(node)
    if translation.results and read.intersection(filter(None, node.outputs[translation.results :])):
        yield f"only {counted(translation.results, 'output is', 'outputs are')} supported"
    if translation.reach == "constants" and varying.intersection(node.inputs):
        yield "it is supported only on constants and shapes"
    elif translation.reach == "masks" and real.intersection(node.inputs):
        yield "it is supported only on masks, indices, constants and shapes"
    else:
        for position, name in enumerate(node.inputs):
            if name in varying and translation.role(position) != "operand":
                yield f"its input {position} ({translation.parameter(position).name}) must be a constant"


def _listed(nodes: Sequence[ForeignNode]) -> str:
    names = ", ".join(f"{node.name!r:.120}" for node in nodes[:_NAMED_NODES])
    return names if len(nodes) <= _NAMED_NODES else f"{names} and {len(nodes) - _NAMED_NODES:,} more"
