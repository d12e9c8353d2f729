"""The linear op, which holds most of a model's weights and does most of its work."""

from __future__ import annotations

from minqat.core.op import Array, Gradients, Spec, define
from minqat.core.rules import Role
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import real, require, require_shape


def _by_group(x: Array, groups: int) -> Array:
    """(..., groups, width) as (groups, rows, width)."""
    return x.reshape(-1, groups, x.shape[-1]).swapaxes(0, 1)


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    """x @ weight.T + bias, for x of (..., inputs) and a weight of (outputs, inputs).

    A weight of (groups, outputs, inputs) has a matrix for each index of axis -2 of x.
    """
    matrices = weight.reshape(-1, *weight.shape[-2:])
    products = _by_group(x, len(matrices)) @ matrices.swapaxes(1, 2)  # (groups, rows, outputs)
    y = products.swapaxes(0, 1).reshape(*x.shape[:-1], -1)
    return y if bias is None else y + bias


def linear_backward_input(g: Array, weight: Array) -> Array:
    """g @ weight: an input gets the gradients of all the outputs, each times its weight."""
    return linear(g, weight.swapaxes(-1, -2), None)


def linear_backward_weight(g: Array, x: Array, *, grouped: bool) -> Array:
    """g.T @ x: a weight gets its output's gradient times its input, summed over the rows."""
    groups = x.shape[-2] if grouped else 1
    products = _by_group(g, groups).swapaxes(1, 2) @ _by_group(x, groups)  # (groups, outputs, inputs)
    return products if grouped else products[0]


def _gradient(node: Node, g: Tensor) -> Gradients:
    x, weight = node[0], node[1]
    row_axes = range(g.ndim - (weight.ndim - 1))  # those that the bias lacks
    return (
        call("linear_backward_input", g, weight) if node.wants(0) else None,
        call("linear_backward_weight", g, x, grouped=weight.ndim == 3) if node.wants(1) else None,
        g.sum(row_axes) if node.wants(2) else None,
    )


def _define(name: str, weight_axes: int, role: Role) -> None:
    def infer(x: Spec, weight: Spec, bias: Spec | None) -> Spec:
        require(len(weight.shape) == weight_axes, f"The weight cannot have shape {weight.shape}.")
        ending = (*weight.shape[:-2], weight.shape[-1])
        require(x.shape[-len(ending) :] == ending, f"The input's shape must end in {ending}, but is {x.shape}.")
        require_shape("bias", bias, weight.shape[:-1])
        return Spec((*x.shape[:-1], weight.shape[-2]), real(x, weight, bias))

    define(name, linear, infer=infer, gradient=_gradient, batch_axis=by_sample(0, rank=weight_axes), role=role)


_define("linear", 2, Role(weight=1, bias=2))
_define("grouped_linear", 3, Role(weight=1, bias=2, channel_axes=2, grouped_inputs=(0,), grouped_result="always"))
define(
    "linear_backward_input",
    linear_backward_input,
    infer=lambda g, weight: Spec((*g.shape[:-1], weight.shape[-1]), g.dtype),
)
define(
    "linear_backward_weight",
    linear_backward_weight,
    infer=lambda g, x, grouped: Spec((*g.shape[-1 - grouped :], x.shape[-1]), g.dtype),
)
