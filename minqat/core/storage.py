"""The values of a tensor: where they are held, and how they are read, written and copied."""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minqat.core.device import Buffer, Device
from minqat.core.errors import MinqatError, as_array
from minqat.core.op import Array, Shape, Spec
from minqat.core.tape import Node, context, tick

if TYPE_CHECKING:
    from minqat.core.tensor import Tensor


class Storage:
    """All of a `Tensor` that needs no op."""

    data: Buffer  # None while a graph is being captured
    spec: Spec
    device: Device
    key: object  # names the value in tapes and graphs, and is shared with the twin that its node holds
    fits_any_device = False  # true of a `State`
    created = 0  # the clock when it was made from values
    changed = 0  # at its last change in place
    written = 0  # and when it was last set, if only to what it was
    grad: Tensor | None
    node: Node | None

    def __init__(self, data: Buffer, spec: Spec, device: Device) -> None:
        self.data, self.spec, self.device = data, spec, device
        self.key, self.created = object(), tick()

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
        if self.data is None and context.graph is None:
            raise MinqatError("This tensor was put aside while a plan was captured, and has no values. Return it.")
        if context.graph is not None:
            raise MinqatError(
                "A tensor's value was read while a graph was being captured. A graph is replayed on other "
                "values, so the code may not branch on one or take it out of the tensor."
            )
        return self.device.memory.read(self.data)

    def item(self) -> float:
        if self.size != 1:
            raise MinqatError(f"A tensor of shape {self.shape} is not one number. Use .numpy(), or reduce it first.")
        return self.numpy().item()

    def assign(self, values: ArrayLike) -> None:
        """Overwrite the values in place, so that plans which use this tensor see them."""
        array = as_array(values, "What is assigned")
        if self.data is None:
            raise MinqatError("A tensor of a captured graph has no values to overwrite.")
        if array.ndim and array.shape != self.shape:
            raise MinqatError(f"Cannot assign values of shape {array.shape} to a tensor of {self.shape}.")
        self.device.memory.write(self.data, array)
        self.touch()

    def relocate(self, device: Device, dtype: DTypeLike | None = None) -> None:
        """Move in place, for parameters that modules, graphs and optimizers all refer to."""
        self.data, self.spec = upload(np.asarray(self.numpy(), dtype), device)
        self.device, self.grad = device, None
        self.touch()

    def touch(self) -> None:
        """Note a change in place, so that a backward pass which needs the old values is refused."""
        self.changed = self.written = tick()

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.item())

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
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(self.__getstate__() | {"key": copy.deepcopy(self.key, memo)})
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy or a pickle has the values and no history. Another process has another clock, too."""
        history = "node", "grad", "created", "changed", "written"
        state = {name: value for name, value in vars(self).items() if name not in history}
        return state | {"data": None if self.data is None else self.device.memory.read(self.data)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.data is not None:
            self.data = self.device.memory.empty(self.spec)
            self.device.memory.write(self.data, state["data"])


def upload(values: ArrayLike, device: Device) -> tuple[Buffer, Spec]:
    """A copy of the values in a device's memory."""
    array = as_array(values, "A tensor")
    spec = Spec(array.shape, held_as(array, device))
    data = device.memory.empty(spec)
    device.memory.write(data, array)
    return data, spec


def held_as(values: Array, device: Device) -> np.dtype[Any]:
    """The dtype in which a device holds these values."""
    if values.dtype.kind in "iu":
        if values.size and not -(2**31) <= int(values.min()) <= int(values.max()) < 2**31:
            raise MinqatError("Whole numbers must fit int32. Convert the array to float if they are amounts.")
        return np.dtype(np.int32)
    if not np.can_cast(values.dtype, np.float64):
        raise MinqatError(f"A tensor holds real or whole numbers, not {values.dtype}.")
    return np.dtype(np.float64 if values.dtype == np.float64 and device.kind == "numpy" else np.float32)
