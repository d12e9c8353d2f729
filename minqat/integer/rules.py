"""How each float op becomes integer layers. A rule returns the number of the value that is its first result."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from minqat.core.tape import Node
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import Q12, Q15, activation_grid, require_single
from minqat.integer.network import MOVES
from minqat.integer.ops import conv, dense, elementwise, gru, lstm, normalize
from minqat.ops.common import require
from minqat.ops.elementwise import FUNCTIONS
from minqat.ops.masks import MASK_TABLE
from minqat.ops.windows import Window

if TYPE_CHECKING:
    from minqat.integer.lowering import Lowering

Rule = Callable[["Lowering", Node], int]
RULES: dict[str, Rule] = {}
_ZERO_DIVISOR = "It divides by zero, or by constants so unlike that 16 bits round one to zero. See Recipe.simplify."
IS_FLOAT = "is not quantized. Is it switched off, or disabled in the recipe?"


def rule(*op_names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_names, function))
        return function

    return register


def _operands(net: Lowering, node: Node, count: int) -> tuple[list[int], list[QParams]]:
    values = [net.value(node[index]) for index in range(count)]
    return values, [net.grid(value) for value in values]


def _require_format(net: Lowering, node: Node, index: int, grid: QParams) -> None:
    require(net.grid_of(node.inputs[index]) == grid, "One of its fixed 16-bit formats has been changed.")


@rule("fake_quantize")
def _fake_quantize(net: Lowering, node: Node) -> int:
    source, grid, name = net.value(node[0]), net.grid_of(node[1]), node.name.rpartition(".")[0] or node.name
    if lies_on_groups(node, grid):
        return source if net.grid(source).rectify(False) == grid else net.regrid(source, grid, name)
    # Channels on another axis become the group axis, there and back, and return to the grid they came on.
    shape, (start, stop), back = node[0].shape, node.attrs["axes"], net.wanted_grid(node)
    require(start > 0, "It has a grid for each sample.")
    require(back and back.groups == 1, "Its grids by channel must be followed by one for the whole tensor.")
    assert back is not None
    grouped = net.add("reshape", name, [source], shape=(-1, grid.groups, math.prod(shape[stop:])))
    returned = net.regrid(net.regrid(grouped, grid, name), back, name)
    return net.add("reshape", name, [returned], shape=(-1, *shape[1:]))


@rule("pin")
def _pin(net: Lowering, node: Node) -> int:
    return net.note_saturating(_fake_quantize(net, node))


def lies_on_groups(quantizer: Node, grid: QParams) -> bool:
    """Whether an integer layer can round onto a quantizer's grid: it has one scale, or its channels are axis -2."""
    return grid.groups == 1 or quantizer.attrs["axes"] == (quantizer[0].ndim - 2, quantizer[0].ndim - 1)


@rule("dropout", "off_zero")
def _vanishing(net: Lowering, node: Node) -> int:
    return net.value(node[0])


@rule("relu")
def _relu(net: Lowering, node: Node) -> int:
    source = net.value(node[0])
    return net.regrid(source, (net.wanted_grid(node) or net.grid(source)).rectify(), node.name)


def clipped(grid: QParams, low: float, high: float) -> QParams | None:
    """The grid, perhaps rectified, if rounding onto it clips to these limits too."""
    lowest, highest = (grid.quantize(np.full((grid.groups, 1), limit))[:, 0] for limit in (low, high))
    fitting = (each for each in (grid, grid.rectify()) if (lowest == each.lows).all() and (highest == each.qmax).all())
    return next(fitting, None)


@rule("clip")
def _clip(net: Lowering, node: Node) -> int:
    target, limits = net.target(node), node.attrs["arguments"]
    grid = clipped(target, *limits)
    source = net.regrid(net.value(node[0]), grid or target, node.name)
    return net.note_saturating(source) if grid else _table(net, node.name, "clip", source, target, limits)


@rule(*MOVES, "channels_last", "take", "max_pool")
def _move(net: Lowering, node: Node) -> int:
    sources, target = [net.value(tensor) for tensor in node.operands], net.wanted_grid(node)
    if not target and len({net.grids[source] for source in sources}) > 1:
        plain = {net.grid(source).rectify(False) for source in sources}  # a value beside its own ReLU shares its codes
        target = plain.pop() if len(plain) == 1 else None
    if target and target.groups == 1:
        sources = [net.regrid(source, target, node.name) for source in sources]
    require(len({net.grids[source] for source in sources}) == 1, f"Its result {IS_FLOAT}")
    op = "transpose" if node.op.name == "channels_last" else node.op.name
    return net.add(op, node.name, sources, *([] if op in MOVES else [net.grid(sources[0])]), **node.attrs)


@rule("linear", "grouped_linear")
def _linear(net: Lowering, node: Node) -> int:
    (values, grids), out = _operands(net, node, 1), net.target(node)
    bias = None if node.inputs[2] is None else net.known(node[2])
    return net.add(
        "linear", node.name, values, out, **dense.linear_constants(grids[0], *net.weight(node[1]), bias, out)
    )


@rule("conv", "grouped_conv")
def _conv(net: Lowering, node: Node) -> int:
    (values, (source,)), out = _operands(net, node, 1), net.target(node)
    bias = None if node.inputs[2] is None else net.known(node[2])
    constants = conv.conv_constants(source, *net.weight(node[1]), bias, out, Window(**node.attrs).taps)
    return net.add("conv", node.name, values, out, **node.attrs, **constants)


@rule("avg_pool")
def _avg_pool(net: Lowering, node: Node) -> int:
    (values, (source,)), out, (window, _) = _operands(net, node, 1), net.target(node), conv.split_window(node.attrs)
    constants = conv.avg_pool_constants(source, window.sizes(node[0].shape, node.attrs["counted"]), out)
    return net.add("avg_pool", node.name, values, out, **node.attrs, **constants)


@rule("mask")
def _mask(net: Lowering, node: Node) -> int:
    """A mask is a category that has two values, and the runtimes check it as they do any other."""
    out = net.target(node)
    constants = dense.embedding_constants(MASK_TABLE.astype(np.int64), QParams([1, 1], 0, -1, 1), out)
    flags = net.add("embedding", f"{node.name}.flags", [net.value(node[0])], out, sizes=(2,), **constants)
    return net.add("reshape", node.name, [flags], shape=(-1, *node[0].shape[1:]))


@rule("embedding")
def _embedding(net: Lowering, node: Node) -> int:
    require(net.graph.is_batched(node[0]), "Its indices are constant.")
    constants = dense.embedding_constants(*net.weight(node[1]), net.target(node))
    return net.add("embedding", node.name, [net.value(node[0])], net.target(node), **node.attrs, **constants)


@rule("add", "subtract")
def _add(net: Lowering, node: Node) -> int:
    (values, grids), out = _operands(net, node, 2), net.target(node)
    signs = 1, -1 if node.op.name == "subtract" else 1
    return net.add("add", node.name, values, out, **elementwise.add_constants(grids, signs, out))


def _product(net: Lowering, node: Node, values: list[int]) -> int:
    constants = elementwise.multiply_constants([net.grid(value) for value in values], net.target(node))
    return net.add("multiply", node.name, values, net.target(node), **constants)


@rule("multiply")
def _multiply(net: Lowering, node: Node) -> int:
    return _product(net, node, _operands(net, node, 2)[0])


@rule("divide")
def _divide(net: Lowering, node: Node) -> int:
    if net.graph.is_batched(node[1]) or node[1].size > 1:
        require(net.graph.is_batched(node[1]) or net.known(node[1]).all(), _ZERO_DIVISOR)
        (values, grids), out = _operands(net, node, 2), net.target(node)
        return net.add("divide", node.name, values, out, **elementwise.divide_constants(grids, out))
    divisor = net.known(node[1])
    require(divisor.all(), "It divides by zero.")
    unit = activation_grid(np.float32(1 / abs(divisor.item())), 0, -1, 1)
    reciprocal = net.add("constant", f"{node.name}.reciprocal", [], unit, codes=np.sign(divisor).astype(np.int64))
    return _product(net, node, [net.value(node[0]), reciprocal])


def _table(net: Lowering, name: str, function: str, value: int, out: QParams, arguments: tuple[float, ...] = ()) -> int:
    return net.add(
        "table", name, [value], out, **elementwise.table_constants(function, net.grid(value), out, arguments)
    )


@rule(*FUNCTIONS.keys() - {"relu", "clip"})
def _unary(net: Lowering, node: Node) -> int:
    return _table(net, node.name, node.op.name, net.value(node[0]), net.target(node), **node.attrs)


@rule("glu")
def _glu(net: Lowering, node: Node) -> int:
    opening = _table(net, f"{node.name}.gate", "sigmoid", net.value(node[1]), net.grid_of(node.inputs[2]))
    return _product(net, node, [net.value(node[0]), opening])


@rule("weighted_sum")
def _weighted_sum(net: Lowering, node: Node) -> int:
    (values, grids), out = _operands(net, node, 2), net.target(node)
    constants = dense.weighted_sum_constants(grids[0], grids[1], node[0].shape[-1], out)
    return net.add("weighted_sum", node.name, values, out, **constants)


@rule("matmul")
def _matmul(net: Lowering, node: Node) -> int:
    (values, (left, right)), out = _operands(net, node, 2), net.target(node)
    require_single(left, right, out)
    constants = dense.scaling_constants(left.scale * right.scale, node[0].shape[-1] * left.reach * right.reach, out)
    return net.add("matmul", node.name, values, out, **constants)


@rule("sum")
def _sum(net: Lowering, node: Node) -> int:
    ((value,), (source,)), out, shape = _operands(net, node, 1), net.target(node), node[0].shape
    axes = node.attrs["axes"]
    require(0 not in axes, "It sums over the batch, so a result would depend on other samples.")
    require_single(source, out)
    count, start = math.prod(shape[axis] for axis in axes), axes[0] if axes else len(shape)
    inner = math.prod(shape[start + len(axes) :])
    if axes and axes[-1] - start >= len(axes):  # not adjacent, so bring them together at the end
        order = (*(axis for axis in range(len(shape)) if axis not in axes), *axes)
        value, inner = net.add("transpose", node.name, [value], axes=order), 1
    value = net.add("reshape", f"{node.name}.terms", [value], shape=(-1, count, inner))
    constants = dense.scaling_constants(source.scale / (count if node.attrs["mean"] else 1), count * source.reach, out)
    value = net.add("sum", node.name, [value], out, axis=1, **constants)
    return net.add("reshape", f"{node.name}.result", [value], shape=(-1, *node.outputs[0].shape[1:]))


@rule("layer_norm")
def _layer_norm(net: Lowering, node: Node) -> int:
    (values, grids), out = _operands(net, node, 1), net.target(node)
    constants = normalize.layer_norm_constants(
        grids[0], *net.weight(node[1]), net.known(node[2]), node.attrs["epsilon"], out
    )
    return net.add("layer_norm", node.name, values, out, **constants)


@rule("hide")
def _hide(net: Lowering, node: Node) -> int:
    """The softmax reads the mask itself."""
    readers = net.wiring.consumers(node.outputs[0])
    require(all(reader and reader.op.name == "softmax" for reader in readers), "Only a softmax can read masked scores.")
    return net.value(node[0])


@rule("softmax")
def _softmax(net: Lowering, node: Node) -> int:
    values, (source,) = _operands(net, node, 1)
    require(net.target(node) == Q15, "Its result must be Q0.15.")
    if (before := net.wiring.producer(node[0])) and before.op.name == "hide":
        values, grids = _operands(net, before, 2)
        return net.add("softmax", node.name, values, Q15, **normalize.masked_softmax_constants(*grids))
    return net.add("softmax", node.name, values, Q15, **normalize.softmax_constants(source.scale, 2 * source.reach))


@rule("attention")
def _attention(net: Lowering, node: Node) -> int:
    (values, grids), out, (_, keys, width) = _operands(net, node, 3), net.target(node), node[1].shape
    _require_format(net, node, 3, Q15)
    constants = normalize.attention_constants(grids, width, keys, node.attrs["heads"], node.attrs["shared_value"], out)
    return net.add("attention", node.name, values, out, **node.attrs, **constants)


@rule("lstm")
def _lstm(net: Lowering, node: Node) -> int:
    _require_format(net, node, 4, Q12)
    _require_format(net, node, 5, Q15)
    values = [None if tensor is None else net.value(tensor) for tensor in node.inputs[:3]]
    grids = [None if value is None else net.grid(value) for value in values]
    cell, hidden = net.grid_of(node.inputs[6]), net.grid_of(node.inputs[7])
    return net.add(
        "lstm", node.name, values, hidden, cell, **lstm.lstm_constants(grids, *net.weight(node[3]), hidden, cell)
    )


@rule("gru")
def _gru(net: Lowering, node: Node) -> int:
    _require_format(net, node, 4, Q12)
    _require_format(net, node, 5, Q15)
    values = [None if tensor is None else net.value(tensor) for tensor in node.inputs[:2]]
    grids, out = [None if value is None else net.grid(value) for value in values], net.grid_of(node.inputs[6])
    return net.add(
        "gru", node.name, values, out, **gru.gru_constants(grids, *net.weight(node[2]), net.known(node[3]), out)
    )
