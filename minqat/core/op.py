"""What an op is, and the registry that `minqat.ops` fills."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from minqat.core.tensor import Tensor

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Gradients: TypeAlias = "Sequence[Tensor | None]"


class Spec(NamedTuple):
    """A tensor without its values."""

    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Site:
    """A place where the integer model rounds. An op takes one grid for each, after its other inputs."""

    name: str
    fraction_bits: int | None = None  # a fixed int16 format such as Q0.15, which needs no observer
    wide: bool = False  # 16 bits and symmetric, whatever the recipe says
    before: int | None = None  # the output that holds the values before rounding, for the observer
    after: int | None = None  # the output that lies on this grid


@dataclass(frozen=True)
class Role:
    """What `prepare` needs to know about an op."""

    # rounds: the result needs a grid of its own. moves: it commutes with rounding, as slicing and ReLU
    # do. vanishes: it is the identity in the integer model.
    kind: Literal["rounds", "moves", "vanishes"] = "rounds"
    weight: int | None = None  # which input is the weight
    bias: int | None = None
    channel_axes: int = 1  # how many of the weight's leading axes count output channels
    sites: tuple[Site, ...] = ()
    result: Site | None = None  # a result with a fixed format
    wide_inputs: tuple[int, ...] = ()  # inputs that need 16 bits
    grouped_inputs: tuple[int, ...] = ()  # inputs that may have a grid for each index of axis -2
    grouped_result: Literal["never", "like inputs", "always"] = "never"  # when the result has such grids


@dataclass(frozen=True)
class Op:
    """Everything about one op but its kernels. Absent optional inputs are None."""

    name: str
    reference: Callable[..., Any]  # the definition: (*arrays, **attrs) -> an array or a tuple of them
    infer: Callable[..., Spec | Sequence[Spec]]  # the same on specs; refuses wrong shapes
    gradient: Callable[..., Gradients] | None = None  # (node, *output gradients) -> input gradients
    role: Role | None = None  # None for an op that no deployed model holds
    results: int = 1  # outputs past these are saved for the gradient, and have none of their own
    exact: bool = False  # kernels give the reference's bits
    overwrites: bool = False  # output 0 may share memory with input 0
    updates: tuple[int, ...] = ()  # the inputs that the outputs are written over, in order
    host_only: bool = False  # it works on stored data and is in no graph that a GPU may run, so it has no kernel there

    def evaluate(self, *arrays: Array | None, **attrs: Any) -> tuple[Array, ...]:
        """Every output of the reference. NaN and infinity come silently, as they do from kernels."""
        with np.errstate(all="ignore"):
            results = self.reference(*arrays, **attrs)
        return results if isinstance(results, tuple) else (results,)

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: object) -> Op:
        return self


OPS: dict[str, Op] = {}


def define(name: str, reference: Callable[..., Any], **fields: Any) -> None:
    """Register an op."""
    OPS[name] = Op(name, reference, **fields)
