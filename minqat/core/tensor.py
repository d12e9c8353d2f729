"""Tensors, and `call`, through which every op runs and is recorded."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minqat.core.autograd import backpropagate
from minqat.core.device import CPU, NUMPY, Buffer, Call, Device, backend
from minqat.core.errors import MinqatError, require_type
from minqat.core.op import OPS, Array, Shape, Spec
from minqat.core.tape import Node, context, no_grad

Operand: TypeAlias = "Tensor | ArrayLike"
Axes: TypeAlias = int | Sequence[int] | None

_clock = itertools.count(1)


class Tensor:
    """An array on a device that remembers how it was computed.

    Real values are held as float32 and whole ones as int32. The `numpy` device keeps float64 too.
    """

    __array_ufunc__ = None  # makes `array + tensor` ask the tensor

    data: Buffer  # None while a graph is being captured
    spec: Spec
    device: Device
    key: object  # names the value in graphs, and is shared with the copy that its node holds
    requires_grad = False
    grad: Tensor | None = None
    node: Node | None = None
    changed = 0  # the clock at the last change in place

    def __init__(self, values: ArrayLike, requires_grad: bool = False, device: str | Device = CPU) -> None:
        self._store(np.asarray(values), Device.parse(device))
        if requires_grad and self.dtype.kind != "f":
            raise MinqatError("Only real values have a gradient. Write 1.0 for 1, or convert the array.")
        self.key, self.requires_grad = object(), requires_grad

    def _store(self, values: Array, device: Device) -> None:
        spec = Spec(values.shape, held_as(values, device))
        memory = device.memory
        data = memory.empty(spec)
        memory.write(data, values)
        self.data, self.spec, self.device = data, spec, device

    @classmethod
    def wrap(cls, data: Buffer | None, spec: Spec, device: Device) -> Self:
        """A tensor over a buffer, with no copy."""
        tensor = object.__new__(cls)
        tensor.data, tensor.spec, tensor.device, tensor.key = data, spec, device, object()
        return tensor

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def numpy(self) -> Array:
        """A copy of the values."""
        if self.data is None or context.graph is not None:
            raise MinqatError(
                "A tensor's value was read while a graph was being captured. A graph is replayed on other "
                "values, so the code may not branch on one or take it out of the tensor."
            )
        return self.device.memory.read(self.data)

    def item(self) -> float:
        return self.numpy().item()

    def assign(self, values: ArrayLike) -> None:
        """Overwrite the values in place, so that plans which use this tensor see them."""
        array = np.asarray(values)
        if array.ndim and array.shape != self.shape:
            raise MinqatError(f"Cannot assign values of shape {array.shape} to a tensor of {self.shape}.")
        self.device.memory.write(self.data, array)
        self.touch()

    def relocate(self, device: Device, dtype: DTypeLike | None = None) -> None:
        """Move in place, for parameters that modules, graphs and optimizers all refer to."""
        self._store(np.asarray(self.numpy(), dtype), device)
        self.grad = None
        self.touch()

    def touch(self) -> None:
        """Note a change in place, so that a backward pass which needs the old values is refused."""
        self.changed = next(_clock)

    def detach(self) -> Tensor:
        """The same values, cut off from the tape."""
        with no_grad():
            return self.reshape(self.shape)

    def to(self, device: str | Device) -> Tensor:
        """This tensor on another device. Gradients flow back through the move."""
        device = Device.parse(device)
        return self if device == self.device else call("move", self, device=device)

    def backward(self, gradient: Operand | None = None) -> None:
        """Add to `.grad` of every leaf that this tensor was computed from."""
        if context.graph is not None:
            raise MinqatError("backward() cannot be captured. Give the loss function to TrainStep.")
        if not self.requires_grad:
            raise MinqatError("This tensor was not computed from one that has requires_grad=True.")
        if gradient is None and self.size != 1:
            raise MinqatError(f"backward() needs a scalar or a gradient, but the shape is {self.shape}.")
        if not (isinstance(gradient, Tensor) and (gradient.dtype, gradient.device) == (self.dtype, self.device)):
            values = np.ones(self.shape) if gradient is None else gradient
            gradient = Tensor(np.asarray(values, self.dtype), device=self.device)
        if gradient.shape != self.shape:
            raise MinqatError(f"The gradient has shape {gradient.shape}, but the tensor has {self.shape}.")
        for leaf, total in backpropagate([(self, gradient.detach())]):
            leaf.grad = total if leaf.grad is None else leaf.grad + total

    def _lift(self, other: Operand) -> Tensor:
        return other if isinstance(other, Tensor) else State(other, self.dtype)

    def __add__(self, other: Operand) -> Tensor:
        return call("add", self, self._lift(other))

    def __sub__(self, other: Operand) -> Tensor:
        return call("subtract", self, self._lift(other))

    def __mul__(self, other: Operand) -> Tensor:
        return call("multiply", self, self._lift(other))

    def __truediv__(self, other: Operand) -> Tensor:
        return call("divide", self, self._lift(other))

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Operand) -> Tensor:
        return self._lift(other) - self

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self._lift(other) / self

    def __neg__(self) -> Tensor:
        return self * -1.0

    def __abs__(self) -> Tensor:
        return call("abs", self)

    def __pow__(self, exponent: int) -> Tensor:
        if exponent < 1 or exponent != int(exponent):
            raise MinqatError(f"Only whole powers from 1 are supported, not {exponent}. See sqrt and exp.")
        return math.prod([self] * (int(exponent) - 1), start=self)

    def __matmul__(self, other: Operand) -> Tensor:
        right = self._lift(other)
        if right.ndim == 2:  # as a linear layer, so that `prepare` sees a weight
            return call("linear", self, right.transpose(), None)
        return call("matmul", self, right)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return self._lift(other) @ self

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call("sum", self, axes=self._axes(axis), keepdims=keepdims, mean=False)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call("sum", self, axes=self._axes(axis), keepdims=keepdims, mean=True)

    def _axes(self, axis: Axes) -> tuple[int, ...]:
        axes = range(self.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        return tuple(sorted({checked_axis(each, self.shape) for each in axes}))

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        sizes = [int(size) for size in np.ravel(np.array(shape, int))]
        try:
            resolved = np.broadcast_to(0, self.size).reshape(sizes).shape
        except ValueError:
            raise MinqatError(f"Cannot reshape {self.shape} to {tuple(sizes)}.") from None
        # The first size is left to be inferred, which keeps the batch axis of a graph free.
        return call("reshape", self, shape=(-1, *resolved[1:]) if resolved else ())

    def transpose(self, *axes: int) -> Tensor:
        """Permute the axes. With none given, swap the last two."""
        order = axes or (*range(self.ndim - 2), -1, -2)
        return call("transpose", self, axes=tuple(checked_axis(axis, self.shape) for axis in order))

    def __getitem__(self, index: Any) -> Tensor:
        """Basic indexing: integers, slices with a step of 1, None and `...`."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(p is None or p is ... or isinstance(p, int | np.integer | slice) for p in parts):
            raise MinqatError("Tensors take integers, slices, None and ... as indices. See Embedding.")
        shape = np.broadcast_to(0, self.shape)[tuple(parts)].shape
        parts = [part for part in parts if part is not None]
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (self.ndim - len(parts) + 1)
        result = self
        for axis, (part, size) in enumerate(zip(parts, self.shape)):
            kept = range(size)[part if isinstance(part, slice) else slice(part, part + 1 or None)]
            if kept.step != 1 or not kept:
                raise MinqatError(f"A slice must have a step of 1 and keep something, unlike {part}.")
            if len(kept) < size:
                result = call("slice", result, axis=axis, start=kept.start, stop=kept.stop)
        return result if result.shape == shape else result.reshape(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        if self.data is None or context.graph is not None:
            return f"Tensor(shape={self.shape}, device={self.device})"
        return f"Tensor({np.array2string(self.numpy(), prefix='Tensor(')}, device={self.device})"

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        twin.key, twin.node, twin.grad = copy.deepcopy(self.key, memo), None, None
        if self.data is not None:
            memory = self.device.memory
            twin.data = memory.empty(self.spec)
            memory.write(twin.data, memory.read(self.data))
        return twin


class State(Tensor):
    """A small value that the host owns and any device may read: a constant, switch, rate or grid.

    A plan reads it afresh at each replay. It has no gradient.
    """

    def __init__(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> None:
        self.data = np.array(values, dtype, order="C")
        self.spec, self.device, self.key = Spec(self.data.shape, self.data.dtype), NUMPY, object()


def held_as(values: Array, device: Device) -> np.dtype[Any]:
    """The dtype in which a device holds these values."""
    if values.dtype.kind in "iu":
        if values.size and not -(2**31) <= int(values.min()) <= int(values.max()) < 2**31:
            raise MinqatError("Whole numbers must fit int32. Convert the array to float if they are amounts.")
        return np.dtype(np.int32)
    if not np.can_cast(values.dtype, np.float64):
        raise MinqatError(f"A tensor holds real or whole numbers, not {values.dtype}.")
    return np.dtype(np.float64 if values.dtype == np.float64 and device.kind == "numpy" else np.float32)


def checked_axis(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise MinqatError(f"Shape {shape} has no axis {axis}.")
    return int(axis) % len(shape)


def call(name: str, /, *inputs: Tensor | None, **attrs: Any) -> Tensor:
    """Run an op, and return its first output."""
    return call_all(name, *inputs, **attrs)[0]


def call_all(name: str, /, *inputs: Tensor | None, **attrs: Any) -> tuple[Tensor, ...]:
    """Run an op, or only record it while a graph is being captured, and return all its outputs."""
    op, graph = OPS[name], context.graph
    label = f"{context.scope}.{name}" if context.scope else name
    operands = [tensor for tensor in inputs if tensor is not None]
    try:
        for operand in operands:
            require_type(operand, Tensor, "It takes a Tensor, which a module also makes of a NumPy array")
        device = _common_device(operands)
        specs = op.infer(*[None if tensor is None else tensor.spec for tensor in inputs], **attrs)
    except MinqatError as error:
        raise MinqatError(f"{label}: {error}") from None
    device = attrs["device"] if name == "move" else device
    # What is computed from constants alone belongs to no device either.
    kind = State if name != "move" and all(isinstance(tensor, State) for tensor in operands) else Tensor
    outputs = tuple(kind.wrap(None, spec, device) for spec in ([specs] if isinstance(specs, Spec) else specs))
    if graph is None:
        _run(Node(op, inputs, attrs, outputs, label), device)

    differentiable = context.gradients and op.gradient and any(t.requires_grad for t in operands)
    if graph is None and differentiable:
        # A switch or a grid may change before the backward pass, so the tape keeps them as they are now.
        inputs = tuple(State(t.data, t.dtype) if isinstance(t, State) else t for t in inputs)
    if graph is not None or differentiable:
        # The node holds copies that do not point back to it: with no cycle, a tape is freed at once.
        copies = tuple(map(copy.copy, outputs))
        node = Node(op, inputs, attrs, copies, label, next(_clock), context.gradients, context.segment)
        if graph is not None:
            graph.record(node)
        elif node.segment is not None:
            _forget_values(node)
        for output in outputs[: op.results] if differentiable else ():
            output.node, output.requires_grad = node, True
    return outputs


def _forget_values(node: Node) -> None:
    """Let go of what the node's `checkpoint` can compute again."""
    made_inside = [t is not None and t.node is not None and t.node.segment is node.segment for t in node.inputs]
    node.inputs = tuple(copy.copy(t) if inside else t for t, inside in zip(node.inputs, made_inside))
    for tensor in (*node.outputs, *(node[index] for index, inside in enumerate(made_inside) if inside)):
        tensor.data = None


def _common_device(operands: Sequence[Tensor]) -> Device:
    devices = [tensor.device for tensor in operands if not isinstance(tensor, State)]
    for other in devices[1:]:
        if other != devices[0]:
            raise MinqatError(f"Its inputs are on {devices[0]} and on {other}. Move one with .to().")
    return devices[0] if devices else NUMPY


def _run(node: Node, device: Device) -> None:
    if any(tensor.data is None for tensor in node.operands):
        raise MinqatError(f"{node.name}: An input comes from a captured graph, and has no values.")
    first, memory = node[0], device.memory
    if node.op.name == "move":
        node.outputs[0]._store(first.numpy(), device)
    elif node.op.name in ("reshape", "all_reduce"):
        node.outputs[0].data = memory.view(first.data, node.outputs[0].spec)
    else:
        for output, index in itertools.zip_longest(node.outputs, node.op.updates):
            output.data = memory.empty(output.spec) if index is None else node[index].data
        buffers = [None if tensor is None else tensor.data for tensor in node.inputs]
        backend(device).run(Call(node.op, buffers, [output.data for output in node.outputs], node.attrs))
        for index in node.op.updates:
            node[index].touch()
