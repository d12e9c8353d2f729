"""Arithmetic on two tensors, with NumPy's broadcasting. In a gradient rule, `g` is the gradient of the result."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Gradients, Spec, define
from minqat.core.rules import BatchRule, Role
from minqat.core.tape import Node
from minqat.core.tensor import Tensor
from minqat.ops.batch_axis import broadcasting
from minqat.ops.common import real

Partial: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]  # (g, a, b) -> the gradient of a, or of b


def _infer(a: Spec, b: Spec) -> Spec:
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise MinqatError(f"Shapes {a.shape} and {b.shape} do not broadcast.") from None
    return Spec(shape, real(a, b))


def _unbroadcast(g: Tensor, source: Tensor) -> Tensor:
    """A value that was repeated gets the sum of its copies' gradients."""
    padded = (1,) * (g.ndim - source.ndim) + source.shape
    if repeated := [axis for axis, size in enumerate(padded) if size != g.shape[axis]]:
        g = g.sum(repeated, keepdims=True)
    return g if g.shape == source.shape else g.reshape(source.shape)


def _define(name: str, reference: np.ufunc, by_a: Partial, by_b: Partial, batch_axis: BatchRule) -> None:
    def gradient(node: Node, g: Tensor) -> Gradients:
        a, b = node[0], node[1]
        return (
            _unbroadcast(by_a(g, a, b), a) if node.wants(0) else None,
            _unbroadcast(by_b(g, a, b), b) if node.wants(1) else None,
        )

    role = Role(divisor=1 if reference is np.divide else None, grouped_inputs=(0, 1), grouped_result="like inputs")
    define(
        name,
        reference,
        infer=_infer,
        gradient=gradient,
        batch_axis=batch_axis,
        role=role,
        exact=True,
        overwrites=True,
        any_order=2,
    )


_define("add", np.add, lambda g, a, b: g, lambda g, a, b: g, broadcasting((0, 1)))
_define("subtract", np.subtract, lambda g, a, b: g, lambda g, a, b: -g, broadcasting((0, 1)))
_define("multiply", np.multiply, lambda g, a, b: g * b, lambda g, a, b: g * a, broadcasting((0,), (1,)))
_define("divide", np.divide, lambda g, a, b: g / b, lambda g, a, b: -(g / b) * (a / b), broadcasting((0,)))
define("maximum", np.maximum, infer=_infer, exact=True, overwrites=True)  # combines what observers saw
