"""An ONNX graph as it is being written. Tensors are known by their names."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from minqat.core.op import Array
from minqat.formats.packing import pack
from minqat.formats.qparams import QParams, by_group
from minqat.integer.fixed_point import signed_bits
from minqat.integer.steps import Step, Value

_TYPES = {4: TensorProto.INT4, 8: TensorProto.INT8, 16: TensorProto.INT16, 32: TensorProto.INT32}


def typed(name: str, *shape: int | str | None, dtype: DTypeLike = np.float32) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def _code_bits(grid: QParams) -> int:
    """Groups take 16, because ONNX Runtime up to 1.31 fuses 8-bit sites into ops that have only one scale."""
    return 8 if grid.groups == 1 and grid.qmin >= -(2**7) and grid.qmax < 2**7 else 16


def _weight_bits(codes: Array, zero: Array | None) -> int:
    needed = max(signed_bits(codes), 0 if zero is None else signed_bits(zero))
    return next(size for size in _TYPES if size >= needed)


def _zero_points(step: Step) -> Array | None:
    zero = step.get("weight_zero")
    return None if zero is None else zero.ravel()


class Builder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.tensors: dict[Value, str] = {}  # each value as reals, after its DequantizeLinear
        self.channels_first: dict[Value, str] = {}  # the same for images with channels last, as ONNX wants them
        self.makers: dict[Value, Step] = {}
        self.scope = ""  # begins the names of the current layer's tensors
        self._constants: dict[bytes, TensorProto] = {}  # equal ones are stored once
        self._names = {""}  # which ONNX reads as an absent input

    def __getitem__(self, value: Value) -> str:
        return self.tensors[value]

    def unique(self, name: str) -> str:
        name = name.encode(errors="replace").decode()
        while name in self._names:
            name += f"_{len(self._names)}"
        self._names.add(name)
        return name

    def inner(self) -> Builder:
        """For a loop's body, which has its own nodes and may read everything outside it."""
        body = copy.copy(self)
        body.nodes = []
        return body

    def graph(self, name: str, inputs: Iterable[ValueInfoProto], outputs: Iterable[ValueInfoProto]) -> GraphProto:
        return helper.make_graph(self.nodes, name, list(inputs), list(outputs))

    def prune(self, outputs: Iterable[str]) -> list[TensorProto]:
        """Drop the nodes that these do not need, such as windows that a Conv took over. Gives the needed constants."""
        wanted, kept = set(outputs), []
        for node in reversed(self.nodes):
            if wanted.intersection(node.output):
                inner = (each for attribute in node.attribute for each in attribute.g.node)
                wanted.update(name for each in (node, *inner) for name in each.input)
                kept.append(node)
        self.nodes = kept[::-1]
        return [tensor for tensor in self._constants.values() if tensor.name in wanted]

    def several(self, op: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self.unique(f"{self.scope}/{op}") for _ in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, outputs[0], **attributes))
        return outputs

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.several(op, 1, *inputs, **attributes)[0]

    def _stored(self, tensor: TensorProto) -> str:
        tensor = self._constants.setdefault(tensor.SerializeToString(), tensor)
        tensor.name = tensor.name or self.unique(f"c{len(self._constants)}")
        return tensor.name

    def constant(self, values: ArrayLike, dtype: type = np.float32) -> str:
        return self._stored(numpy_helper.from_array(np.asarray(values, dtype)))

    def sizes(self, *sizes: int) -> str:
        return self.constant(sizes, np.int64)

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        """The first size is left free, because it grows with the batch."""
        return self("Reshape", x, self.sizes(-1, *shape[1:]) if shape else self.sizes())

    def _codes(self, codes: Array, bits: int) -> str:
        raw = pack(codes, 4) if bits == 4 else codes.astype(f"<i{bits // 8}")
        return self._stored(TensorProto(data_type=_TYPES[bits], dims=codes.shape, raw_data=raw.tobytes()))

    def weight(self, codes: Array, scale: Array, zero: Array | None = None, axis: int = 0, bits: int = 0) -> str:
        """Constant codes as reals, with a scale for each index of `axis`, or one. By default in the fewest bits."""
        zero = np.zeros(scale.shape, np.int64) if zero is None else zero
        bits = bits or _weight_bits(codes, zero)
        scale = np.clip(scale, np.finfo(np.float32).tiny, np.finfo(np.float32).max)
        if bits == 8 and max(int(codes.max()), -int(codes.min())) > 64:
            # Without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in 16 bits, and they would saturate.
            stored = [self.constant(each.astype(np.int64) + 128, np.uint8) for each in (codes, zero)]
        else:
            stored = [self._codes(each, bits) for each in (codes, zero)]
        inputs = stored[0], self.constant(scale), stored[1]
        return self("DequantizeLinear", *inputs, **({"axis": axis} if scale.ndim else {}))

    def _unfused(self, codes: Array, scale: Array, zero: Array | None, axis: int) -> str:
        """A weight behind a Squeeze, which keeps it from being fused with its reader. That op then runs in float."""
        return self("Squeeze", self.weight(codes[None], scale, zero, axis + 1), self.sizes(0))

    def matrix(self, step: Step, scale: Array, reads: QParams) -> str:
        """A layer's weight as (inputs, outputs), with any groups side by side. It multiplies values on `reads`."""
        codes, zero = step["weight"].reshape(scale.size, -1).T, _zero_points(step)
        bits = _weight_bits(codes, zero)
        if bits > 8 or bits == 8 == _code_bits(reads):
            return self.weight(codes, scale.ravel(), zero, axis=1)
        # ONNX Runtime has no integer product for these, and its MatMulNBits would round the values to 8 bits anew.
        return self._unfused(codes, scale.ravel(), zero, axis=1)

    def kernels(self, step: Step, codes: Array, scale: Array) -> str:
        """A layer's weight for a Conv, from its `codes` in that op's order."""
        zero = _zero_points(step)
        if zero is None or zero.min() == zero.max():
            return self.weight(codes, scale.ravel(), zero)
        # ONNX Runtime up to 1.26 would make a QLinearConv, and then refuse its several zero points.
        return self._unfused(codes, scale.ravel(), zero, axis=0)

    def rounded(self, x: str, grid: QParams, rank: int = 2) -> str:
        """A rounding site. ONNX saturates at the ends of a type, so a narrower grid is clipped first."""
        bits = _code_bits(grid)
        if grid.rectified:
            x = self("Relu", x)
        if (grid.qmin, grid.qmax) != (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1):
            low, high = (
                self.constant(by_group((end - grid.zero_point) * grid.scale)) for end in (grid.qmin, grid.qmax)
            )
            x = self("Clip", x, low, high) if grid.groups == 1 else self("Min", self("Max", x, low), high)
        # Unsigned, which changes no value: on x86, ONNX Runtime converts int8 activations, and fails on some graphs.
        zero = self.constant(grid.zero_point.squeeze() + 2 ** (bits - 1), np.uint8 if bits == 8 else np.uint16)
        parameters = self.constant(grid.scale.squeeze()), zero
        axis = {"axis": rank - 2} if grid.groups > 1 else {}
        return self("DequantizeLinear", self("QuantizeLinear", x, *parameters, **axis), *parameters, **axis)

    def make(self, value: Value, x: str) -> None:
        """Round a result onto its grid, and keep it for the layers that read it."""
        self.tensors[value] = x if value.codes_grid is None else self.rounded(x, value.grid, len(value.shape))
