"""`convert`: from a prepared graph to an integer network, on exactly the grids that training used."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.graph import Graph
from minqat.core.op import Array
from minqat.core.tape import Node
from minqat.core.tensor import Tensor
from minqat.integer.fixed_point import Grid
from minqat.integer.model import IntegerModel
from minqat.integer.network import MOVES, Input, Layer, Network
from minqat.integer.ops.dense import Weight
from minqat.integer.ops.elementwise import add_constants
from minqat.integer.rules import RULES
from minqat.ops.common import require
from minqat.ops.rounding import along, codes_of
from minqat.quant.fake_quantize import FormatQuantizer
from minqat.quant.prepare import Prepared

_IS_FLOAT = "is not quantized. Is it switched off, or disabled in the recipe?"


class Lowering:
    """Walks the graph, and gives each of its tensors the number of the integer value that stands for it."""

    def __init__(self, graph: Graph, input_names: Sequence[str]) -> None:
        self.graph, self.nodes = graph, graph.needed(graph.outputs)
        self.layers: list[Layer] = []
        self.grids: list[Grid | None] = []
        self.values: dict[object, int] = {}
        self._makers = {output.key: node for node in self.nodes for output in node.outputs}
        self._known: dict[object, Array] = {}  # the values of the tensors that do not depend on the batch
        self._targets: dict[object, Grid] = {}  # the grid that a tensor is about to be rounded onto
        self._each_node(self._evaluate, self.nodes)
        self._uses = Counter(t.key for t in (*graph.outputs, *(t for node in self.nodes for t in node.operands)))
        self._each_node(self._aim, self.nodes[::-1])

        inputs = []
        for name, tensor in zip(input_names, graph.inputs, strict=True):
            grid = self._targets.get(tensor.key)
            if tensor.dtype.kind == "f" and (grid is None or grid.groups > 1):
                require(not self._uses[tensor.key], f"Input {name!r} {_IS_FLOAT}")
                grid = Grid((1.0,), (0,), -1, 1)  # nothing reads it
            inputs.append(Input(name, tensor.shape[1:], grid))
            self.values[tensor.key] = len(self.grids)
            self.grids.append(grid)
        self._names = set(input_names)
        self._each_node(self._lower, [node for node in self.nodes if graph.is_batched(node.outputs[0])])
        self.network = Network(tuple(inputs), tuple(self.layers), tuple(map(self.value, graph.outputs)))
        self.network.check()

    @staticmethod
    def _each_node(visit: Callable[[Node], None], nodes: Sequence[Node]) -> None:
        for node in nodes:
            try:
                visit(node)
            except MinqatError as error:
                raise MinqatError(f"Cannot convert {node.name}: {error}") from None

    def _evaluate(self, node: Node) -> None:
        if not self.graph.is_batched(node.outputs[0]):
            results = node.op.evaluate(*[None if t is None else self.known(t) for t in node.inputs], **node.attrs)
            for output, result in zip(node.outputs, results):
                self._known[output.key] = np.asarray(result, output.dtype)

    def _aim(self, node: Node) -> None:
        """An op rounds straight onto the grid of the quantizer that follows it, even across moves."""
        if not self.graph.is_batched(node.outputs[0]):
            return
        grid, name = self._targets.get(node.outputs[0].key), node.op.name
        if name == "fake_quantize":
            grid = self.grid_of(node[1])
            if grid.groups > 1 and node.attrs["axes"] != (node[0].ndim - 2, node[0].ndim - 1):
                return
        elif grid is None or not (name == "relu" or (name in MOVES and grid.groups == 1)):
            return
        for tensor in node.operands:
            if self._uses[tensor.key] == 1:
                self._targets[tensor.key] = dataclasses.replace(grid, rectified=grid.rectified or name == "relu")

    def _lower(self, node: Node) -> None:
        name, key = node.op.name, node.outputs[0].key
        if name == "fake_quantize":
            self.values[key] = self._lower_quantizer(node)
        elif name == "dropout":
            self.values[key] = self.value(node[0])
        elif name == "relu":
            source = self.value(node[0])
            self.values[key] = self.regrid(
                source, dataclasses.replace(self._targets.get(key) or self.grid(source), rectified=True), node.name
            )
        elif name in MOVES:
            sources = [self.value(tensor) for tensor in node.operands]
            if target := self._targets.get(key):
                sources = (
                    sources if target.groups > 1 else [self.regrid(source, target, node.name) for source in sources]
                )
            require(len({self.grids[source] for source in sources}) == 1, f"Its result {_IS_FLOAT}")
            self.values[key] = self.add(name, node.name, sources, **node.attrs)
        else:
            require(name in RULES, f"The op {name!r} has no integer form.")
            self.values[key] = RULES[name](self, node)

    def _lower_quantizer(self, node: Node) -> int:
        source, grid, name = self.value(node[0]), self.grid_of(node[1]), node.name.rpartition(".")[0] or node.name
        shape, (start, stop) = node[0].shape, node.attrs["axes"]
        if grid.groups == 1 or (start, stop) == (len(shape) - 2, len(shape) - 1):
            current = self.grid(source)
            return source if dataclasses.replace(current, rectified=False) == grid else self.regrid(source, grid, name)
        # Channels on another axis become the group axis, there and back, and return to the grid they came on.
        require(start > 0, "It has a grid for each sample.")
        back = self._targets.get(node.outputs[0].key)
        require(back and back.groups == 1, "Its grids by channel must be followed by one for the whole tensor.")
        grouped = self.add("reshape", name, [source], shape=(-1, grid.groups, math.prod(shape[stop:])))
        assert back is not None
        returned = self.regrid(self.regrid(grouped, grid, name), back, name)
        return self.add("reshape", name, [returned], shape=(-1, *shape[1:]))

    # What the rules build with.

    def known(self, tensor: Tensor) -> Array:
        require(not self.graph.is_batched(tensor), "An operand that must be constant depends on the input.")
        values = self._known[tensor.key] if tensor.key in self._known else tensor.numpy()
        require(np.isfinite(values).all(), "A weight or constant holds NaN or infinity.")
        return values

    def grid_of(self, tensor: Tensor | None) -> Grid:
        """A grid tensor as a Grid. Unsigned codes are moved down to signed ones, which changes no value."""
        require(tensor is not None and self.known(tensor)[4].all(), f"A value {_IS_FLOAT}")
        assert tensor is not None
        scale, zero_point, qmin, qmax, _ = self.known(tensor)
        require((zero_point == np.rint(zero_point)).all(), "A zero point is not a whole number.")
        down = int(qmin[0] + qmax[0] + 1) // 2 if qmin[0] >= 0 else 0
        scales = tuple(scale.astype(np.float32).tolist())
        return Grid(scales, tuple(int(zero) - down for zero in zero_point), int(qmin[0]) - down, int(qmax[0]) - down)

    def grid(self, value: int) -> Grid:
        grid = self.grids[value]
        assert grid is not None
        return grid

    def target(self, node: Node) -> Grid:
        require(node.outputs[0].key in self._targets, f"Its result {_IS_FLOAT}")
        return self._targets[node.outputs[0].key]

    def _rounded(self, tensor: Tensor) -> tuple[Array, Array]:
        """The codes of a fake-quantized constant, and its grid's rows, shaped to broadcast against them."""
        maker = self._makers.get(tensor.key)
        require(maker and not self.graph.is_batched(tensor), f"Its weight {_IS_FLOAT}")
        assert maker is not None
        require(maker.op.name == "fake_quantize", "Its weight is not on an integer grid for each tensor or channel.")
        rows = along(self.known(maker[1]), tensor.shape, maker.attrs["axes"])
        require(rows[4].all(), f"Its weight {_IS_FLOAT}")
        return np.clip(codes_of(self.known(maker[0]), rows[0], rows[1]), rows[2], rows[3]).astype(np.int64), rows

    def weight(self, tensor: Tensor) -> Weight:
        codes, rows = self._rounded(tensor)
        scale, zero_point = (np.broadcast_to(row, codes.shape) for row in rows[:2])
        require(
            (scale == scale[..., :1]).all() and (zero_point == zero_point[..., :1]).all(),
            "Its weight has several grids for one output.",
        )
        return Weight(codes, scale[..., 0].astype(np.float64), zero_point[..., 0].astype(np.int64))

    def value(self, tensor: Tensor) -> int:
        if tensor.key not in self.values:
            require(not self.graph.is_batched(tensor), "It reads a result that the integer model does not compute.")
            codes, maker = self._rounded(tensor)[0], self._makers[tensor.key]
            self.values[tensor.key] = self.add(
                "constant", maker.name.rpartition(".")[0], [], self.grid_of(maker[1]), codes=codes
            )
        return self.values[tensor.key]

    def add(self, op: str, name: str, inputs: Sequence[int | None], *grids: Grid, **constants: Any) -> int:
        """Append a layer, and return the number of its first result."""
        unique = next(each for n in range(1, 2**31) if (each := name if n == 1 else f"{name}~{n}") not in self._names)
        self._names.add(unique)
        constants = {
            key: np.asarray(value) if isinstance(value, np.integer) else value for key, value in constants.items()
        }
        self.layers.append(Layer(op, unique, tuple(inputs), grids, constants))
        first = len(self.grids)
        self.grids += grids or [self.grids[inputs[0] or 0]]
        return first

    def regrid(self, value: int, grid: Grid, name: str) -> int:
        if self.grids[value] == grid:
            return value
        return self.add("add", f"{name}.regrid", [value], grid, **add_constants([self.grid(value)], [1], grid))


def lower(model: Prepared) -> Lowering:
    if not isinstance(model, Prepared):
        raise MinqatError("Only a prepared model can be converted. Call prepare and calibrate first.")
    if not model.is_calibrated:
        raise MinqatError("The prepared model has no ranges yet. Call calibrate(model, batches) first.")
    for name, quantizer in model.quantizers.items():
        if isinstance(quantizer, FormatQuantizer):
            raise MinqatError(
                f"Cannot convert {name}, which is {quantizer.format}: an integer model needs integer weights with a "
                "scale for each tensor or channel. To store this one, save .model's state and run minqat quantize."
            )
    default = [f"input.{index}" for index in range(len(model.graph.inputs))]
    return Lowering(model.graph, model.model.input_names or default)


def convert(model: Prepared) -> IntegerModel:
    """The integer-only form of a prepared model. An op that has none is an error, and never stays in float."""
    network = lower(model).network
    about = {"parameters": sum(parameter.size for parameter in model.model.parameters())}
    return IntegerModel(network, about, model.device)
