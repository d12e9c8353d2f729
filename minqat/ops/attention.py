"""Multi-head attention. Its probabilities are a rounding site, and its causal mask is structure."""

import math

import numpy as np

from minqat.core.op import Array, Gradients, Spec, define
from minqat.core.rules import Role, Site
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call_all
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import real, require, require_shape
from minqat.ops.normalize import softmax, softmax_backward
from minqat.ops.rounding import fake_quant


def split_heads(x: Array, heads: int) -> Array:
    """(batch, time, heads * width) as (batch, heads, time, width)."""
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def visible(queries: int, keys: int, causal: bool) -> Array:
    """Which keys each query sees. The queries are the last steps of the keys' sequence."""
    return np.tri(queries, keys, keys - queries if causal else keys, bool)


def attention(
    query: Array, key: Array, value: Array, grid: Array | None, *, heads: int, causal: bool, shared_value: bool
) -> tuple[Array, Array]:
    """The heads' results side by side or, with `shared_value`, their mean. Also the probabilities."""
    q, k = split_heads(query, heads), split_heads(key, heads)
    scores = q @ k.swapaxes(2, 3) / math.sqrt(q.shape[-1])
    probabilities = softmax(np.where(visible(query.shape[1], key.shape[1], causal), scores, -np.inf))
    mixed = fake_quant(probabilities, grid)[0] @ split_heads(value, 1 if shared_value else heads)
    return mixed.mean(1) if shared_value else join_heads(mixed), probabilities


def attention_backward(
    g: Array,
    query: Array,
    key: Array,
    value: Array,
    grid: Array | None,
    probabilities: Array,
    *,
    heads: int,
    shared_value: bool,
) -> tuple[Array, Array, Array]:
    q, k = split_heads(query, heads), split_heads(key, heads)
    v = split_heads(value, 1 if shared_value else heads)
    d_mixed = g[:, None] / heads if shared_value else split_heads(g, heads)
    rounded, inside = fake_quant(probabilities, grid)
    d_value = rounded.swapaxes(2, 3) @ d_mixed
    d_scores = softmax_backward(d_mixed @ v.swapaxes(2, 3) * inside, probabilities) / math.sqrt(q.shape[-1])
    return (
        join_heads(d_scores @ k),
        join_heads(d_scores.swapaxes(2, 3) @ q),
        d_value.sum(1) if shared_value else join_heads(d_value),
    )


def _gradient(node: Node, g: Tensor) -> Gradients:
    heads, shared_value = node.attrs["heads"], node.attrs["shared_value"]
    return call_all("attention_backward", g, *node.inputs, node.outputs[1], heads=heads, shared_value=shared_value)


def _infer(
    query: Spec, key: Spec, value: Spec, grid: Spec | None, *, heads: int, causal: bool, shared_value: bool
) -> list[Spec]:
    require(
        len(query.shape) == len(key.shape) == len(value.shape) == 3,
        f"Inputs must be (batch, time, width), not {query.shape}, {key.shape} and {value.shape}.",
    )
    (batch, queries, width), keys, value_width = query.shape, key.shape[1], value.shape[2]
    require_shape("keys", key, (batch, keys, width))
    require_shape("values", value, (batch, keys, value_width))
    for each in (width,) if shared_value else (width, value_width):
        require(heads > 0 and each % heads == 0, f"{heads} heads do not divide the width {each}.")
    require(keys > 0, "There are no keys to attend to.")
    require(not causal or queries <= keys, f"Causal attention cannot have {queries} queries for {keys} keys.")
    dtype = real(query, key, value)
    return [Spec((batch, queries, value_width), dtype), Spec((batch, heads, queries, keys), dtype)]


define(
    "attention",
    attention,
    infer=_infer,
    gradient=_gradient,
    batch_axis=by_sample(0, 1, 2),
    role=Role(sites=(Site("probability", fraction_bits=15),)),
)
define(
    "attention_backward",
    attention_backward,
    infer=lambda g, query, key, value, *_, **attrs: [query, key, value],
)
