"""Products of two activations, and looking up weights."""

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.core.rules import Role
from minqat.core.tensor import call, call_all
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import real, require, require_shape
from minqat.ops.linear import linear


def exact_product(x: Array, weight: Array) -> Array:
    """Whole numbers below 2**53 are exact in float64, where NumPy's matrix product is fast."""
    return linear(x.astype(np.float64), weight.astype(np.float64), None).astype(np.int64)


def _infer_matmul(a: Spec, b: Spec) -> Spec:
    fits = len(a.shape) == len(b.shape) >= 2 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
    require(fits, f"Cannot multiply stacks of matrices of shapes {a.shape} and {b.shape}.")
    return Spec((*a.shape[:-1], b.shape[-1]), real(a, b))


define(
    "matmul",
    np.matmul,
    infer=_infer_matmul,
    gradient=lambda node, g: [call("matmul", g, node[1].transpose()), call("matmul", node[0].transpose(), g)],
    batch_axis=by_sample(0, 1, rank=3),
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
    batch_axis=by_sample(0, 1, rank=2),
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
    batch_axis=by_sample(0),
    role=Role(weight=1),
    exact=True,
)
define(
    "embedding_backward",
    embedding_backward,
    infer=lambda g, indices, sizes: Spec((sum(sizes), g.shape[-1]), g.dtype),
)
