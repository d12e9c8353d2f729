"""What an op is: one record that says all there is to know about it. `minqat.ops` fills the registry."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from minqat.core.rules import BatchRule, Builtin, Role
    from minqat.core.tensor import Tensor

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Gradients: TypeAlias = "Sequence[Tensor | None]"  # one for each input, or None where it has none


class Spec(NamedTuple):
    """A tensor without its values."""

    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Op:
    """An op's *inputs* are tensors, or None where an optional one is absent. Its *attrs* are plain settings."""

    name: str
    reference: Callable[..., Any]  # the definition, in NumPy: (*arrays, **attrs) -> an array or a tuple of them
    infer: Callable[..., Spec | Sequence[Spec]]  # the same on specs. It refuses wrong shapes
    gradient: Callable[..., Gradients] | None = None  # (node, *gradients of its results) -> those of its inputs
    results: int = 1  # outputs past these are only saved for the gradient, and have none of their own

    # The rest is for passes and devices, and a first reading can skip it.
    batch_axis: BatchRule | None = None  # what it does to the batch axis. An op that does not say is never split
    role: Role | None = None  # where it rounds. None for an op that no deployed model holds
    quantizes: bool = False  # its result is input 0, rounded on the grid that is input 1
    exact: bool = False  # kernels give the reference's bits
    overwrites: bool = False  # output 0 may share memory with input 0
    any_order: int = 0  # so many first inputs may come with their axes in another order, if `axis` or `axes` follows
    updates: tuple[int, ...] = ()  # the inputs that the outputs are written over, in order
    builtin: Builtin | None = None  # what the engine does itself, in place of a kernel
    label: str = ""  # what its nodes are named after, if not its name
    host_only: bool = False  # it works on stored data, and has no kernel for a GPU

    def evaluate(self, *arrays: Array | None, **attrs: Any) -> tuple[Array, ...]:
        """Every output of the reference. NaN and infinity come silently, as they do from kernels."""
        with np.errstate(all="ignore"):
            results = self.reference(*arrays, **attrs)
        return results if isinstance(results, tuple) else (results,)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return find_op, (self.name,)  # a copy or a pickle refers to the one record


OPS: dict[str, Op] = {}


def define(name: str, reference: Callable[..., Any], **fields: Any) -> None:
    OPS[name] = Op(name, reference, **fields)


def find_op(name: str) -> Op:
    return OPS[name]
