"""Ops made of dot products or of looking up weights."""

import numpy as np

from minqat.core.op import Array, Gradients, Role, Spec, define
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call, call_all
from minqat.ops.common import real, require, require_shape


def _by_group(x: Array, groups: int) -> Array:
    """(..., groups, width) as (groups, rows, width)."""
    return x.reshape(-1, groups, x.shape[-1]).swapaxes(0, 1)


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    """x @ weight.T + bias. A weight of (groups, outputs, inputs) has a matrix for each index of axis -2."""
    stacked = weight.reshape(-1, *weight.shape[-2:])
    y = (_by_group(x, len(stacked)) @ stacked.swapaxes(1, 2)).swapaxes(0, 1).reshape(*x.shape[:-1], -1)
    return y if bias is None else y + bias


def exact_product(x: Array, weight: Array) -> Array:
    """Whole numbers below 2**53 are exact in float64, where NumPy's matrix product is fast."""
    return linear(x.astype(np.float64), weight.astype(np.float64), None).astype(np.int64)


def linear_backward_weight(g: Array, x: Array, *, grouped: bool) -> Array:
    groups = x.shape[-2] if grouped else 1
    stacked = _by_group(g, groups).swapaxes(1, 2) @ _by_group(x, groups)
    return stacked if grouped else stacked[0]


def _linear_gradient(node: Node, g: Tensor) -> Gradients:
    x, weight = node[0], node[1]
    return (
        call("linear_backward_input", g, weight) if node.wants(0) else None,
        call("linear_backward_weight", g, x, grouped=weight.ndim == 3) if node.wants(1) else None,
        g.sum(range(g.ndim - weight.ndim + 1)) if node.wants(2) else None,
    )


def _define_linear(name: str, groups: tuple[int, ...], role: Role) -> None:
    def infer(x: Spec, weight: Spec, bias: Spec | None) -> Spec:
        require(len(weight.shape) == 2 + len(groups), f"The weight cannot have shape {weight.shape}.")
        ending = (*weight.shape[:-2], weight.shape[-1])
        require(x.shape[-len(ending) :] == ending, f"The input's shape must end in {ending}, but is {x.shape}.")
        require_shape("bias", bias, weight.shape[:-1])
        return Spec((*x.shape[:-1], weight.shape[-2]), real(x, weight, bias))

    define(name, linear, infer=infer, gradient=_linear_gradient, role=role)


_define_linear("linear", (), Role(weight=1, bias=2))
_define_linear(
    "grouped_linear", (3,), Role(weight=1, bias=2, channel_axes=2, grouped_inputs=(0,), grouped_result="always")
)
define(
    "linear_backward_input",
    lambda g, weight: linear(g, weight.swapaxes(-1, -2), None),
    infer=lambda g, weight: Spec((*g.shape[:-1], weight.shape[-1]), g.dtype),
)
define(
    "linear_backward_weight",
    linear_backward_weight,
    infer=lambda g, x, grouped: Spec((*g.shape[-1 - grouped :], x.shape[-1]), g.dtype),
)


def _infer_matmul(a: Spec, b: Spec) -> Spec:
    fits = len(a.shape) == len(b.shape) >= 2 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
    require(fits, f"Cannot multiply stacks of matrices of shapes {a.shape} and {b.shape}.")
    return Spec((*a.shape[:-1], b.shape[-1]), real(a, b))


define(
    "matmul",
    np.matmul,
    infer=_infer_matmul,
    gradient=lambda node, g: [call("matmul", g, node[1].transpose()), call("matmul", node[0].transpose(), g)],
    role=Role(),
)


def _infer_weighted_sum(weights: Spec, values: Spec) -> Spec:
    require(len(values.shape) >= 2, f"The values need two axes or more, not shape {values.shape}.")
    require_shape("weights", weights, values.shape[:-1])
    return Spec((*values.shape[:-2], values.shape[-1]), real(weights, values))


define(
    "weighted_sum",  # over axis -2 of the values
    lambda weights, values: (weights[..., None] * values).sum(-2),
    infer=_infer_weighted_sum,
    gradient=lambda node, g: call_all("weighted_sum_backward", g, *node.inputs),
    role=Role(grouped_inputs=(1,)),
)
define(
    "weighted_sum_backward",
    lambda g, weights, values: ((g[..., None, :] * values).sum(-1), g[..., None, :] * weights[..., None]),
    infer=lambda g, weights, values: [weights, values],
)


def table_rows(indices: Array, sizes: tuple[int, ...]) -> tuple[Array, Array]:
    """Each index's row, and whether it has one. Several columns of indices have their tables stacked."""
    counts = np.array(sizes) if len(sizes) > 1 else sizes[0]
    valid = (indices >= 0) & (indices < counts)
    return np.where(valid, indices + (np.cumsum(counts).reshape(np.shape(counts)) - counts), 0), valid


def embedding(indices: Array, table: Array, *, sizes: tuple[int, ...]) -> Array:
    """The rows of a table. An index out of range gives NaN, because a kernel cannot raise."""
    rows, valid = table_rows(indices, sizes)
    return np.where(valid[..., None], table[rows], np.nan)


def embedding_backward(g: Array, indices: Array, *, sizes: tuple[int, ...]) -> Array:
    rows, valid = table_rows(indices, sizes)
    gradient = np.zeros((sum(sizes), g.shape[-1]), g.dtype)
    np.add.at(gradient, rows[valid], g[valid])
    return gradient


def _infer_embedding(indices: Spec, table: Spec, *, sizes: tuple[int, ...]) -> Spec:
    require(indices.dtype.kind == "i", f"Indices must be whole numbers, not {indices.dtype}.")
    require(
        len(sizes) == 1 or indices.shape[-1:] == (len(sizes),),
        f"The indices' shape must end in {len(sizes)}, but is {indices.shape}.",
    )
    require_shape("table", table, (sum(sizes), table.shape[-1]))
    return Spec((*indices.shape, table.shape[-1]), real(table))


define(
    "embedding",
    embedding,
    infer=_infer_embedding,
    gradient=lambda node, g: [None, call("embedding_backward", g, node[0], **node.attrs)],
    role=Role(weight=1),
    exact=True,
)
define(
    "embedding_backward",
    embedding_backward,
    infer=lambda g, indices, sizes: Spec((sum(sizes), g.shape[-1]), g.dtype),
)
