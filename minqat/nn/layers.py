"""The layers. None has a quantized twin: `prepare` works on the ops that they call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.errors import MinqatError, require_positive
from minqat.core.tensor import Tensor, call
from minqat.nn import composite, functional
from minqat.nn.module import Module, Parameter
from minqat.nn.random import generator
from minqat.ops.common import require_shape

MAX_WEIGHTS = 2**30  # in one tensor


def require_weights_fit(*shape: int) -> None:
    if (count := math.prod(map(int, shape))) > MAX_WEIGHTS:
        raise MinqatError(f"A weight of shape {shape} has {count:,} values, and the limit is {MAX_WEIGHTS:,}.")


def uniform_parameter(fan_in: int, *shape: int) -> Parameter:
    require_weights_fit(*shape)
    return Parameter(generator().uniform(-(fan_in**-0.5), fan_in**-0.5, shape))


class Linear(Module):
    """x @ weight.T + bias. With `groups`, each index of axis -2 has weights of its own."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True, *, groups: int | None = None) -> None:
        require_positive(inputs=inputs, outputs=outputs, groups=groups)
        leading = () if groups is None else (groups,)
        self.weight = uniform_parameter(inputs, *leading, outputs, inputs)
        self.bias = uniform_parameter(inputs, *leading, outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return call("linear" if self.weight.ndim == 2 else "grouped_linear", x, self.weight, self.bias)


class Embedding(Module):
    """A learned vector for each category. With a list of counts, each column of indices has its own."""

    def __init__(self, categories: int | Sequence[int], width: int) -> None:
        counts = list(categories) if isinstance(categories, Sequence) else [categories]
        require_positive(categories=min(counts, default=0), width=width)
        self.sizes = tuple(map(int, counts))
        require_weights_fit(sum(self.sizes), width)
        self.weight = Parameter(generator().standard_normal((sum(self.sizes), width)))

    def forward(self, indices: Tensor) -> Tensor:
        vectors = call("embedding", indices, self.weight, sizes=self.sizes)
        functional.require_indices(indices, self.sizes, "Category")
        return vectors


class LayerNorm(Module):
    """Normalises over the last axis. With `groups`, each index of axis -2 has its own gain and bias."""

    def __init__(self, width: int, epsilon: float = 1e-5, *, groups: int | None = None) -> None:
        require_positive(width=width, groups=groups)
        if not epsilon > 0:
            raise MinqatError(f"epsilon must be positive, not {epsilon}.")
        shape = (width,) if groups is None else (groups, width)
        require_weights_fit(*shape)
        self.weight, self.bias, self.epsilon = Parameter(np.ones(shape)), Parameter(np.zeros(shape)), epsilon

    def forward(self, x: Tensor) -> Tensor:
        return call("layer_norm", x, self.weight, self.bias, epsilon=self.epsilon)


class RMSNorm(Module):
    """Divides by the root mean square of the last axis, and multiplies by a gain."""

    def __init__(self, width: int, epsilon: float = 1e-6) -> None:
        require_positive(width=width)
        require_weights_fit(width)
        if not epsilon > 0:
            raise MinqatError(f"epsilon must be positive, not {epsilon}.")
        self.weight, self.epsilon = Parameter(np.ones(width)), epsilon

    def forward(self, x: Tensor) -> Tensor:
        return composite.rms_norm(x, self.weight, self.epsilon)


class Attention(Module):
    """Multi-head attention from `queries` to `context`, both (batch, time, width).

    When causal, the queries are the last steps of the context. With `shared_value`, all heads read one value
    projection and their results are averaged, as in the Temporal Fusion Transformer.
    """

    def __init__(self, width: int, heads: int, *, causal: bool = False, shared_value: bool = False) -> None:
        require_positive(width=width, heads=heads)
        if width % heads:
            raise MinqatError(f"{heads} heads do not divide the width {width}.")
        value_width = width // heads if shared_value else width
        self.query = Linear(width, width)
        self.key = Linear(width, width, bias=False)  # softmax would cancel a bias
        self.value, self.output = Linear(width, value_width), Linear(value_width, width)
        self.heads, self.causal, self.shared_value = heads, causal, shared_value

    def forward(self, queries: Tensor, context: Tensor | None = None, key_padding_mask: Tensor | None = None) -> Tensor:
        """`key_padding_mask` is (batch, time), with 1 at the steps of the context that no query may see."""
        context = queries if context is None else context
        projected = self.query(queries), self.key(context), self.value(context)
        if key_padding_mask is not None:
            return self.output(self._masked(*projected, self._as_tensor(key_padding_mask)))
        options = {"heads": self.heads, "causal": self.causal, "shared_value": self.shared_value}
        return self.output(call("attention", *projected, None, **options))

    def _masked(self, query: Tensor, key: Tensor, value: Tensor, padding: Tensor) -> Tensor:
        require_shape("key_padding_mask", padding.spec, key.shape[:2])
        if self.shared_value:
            value = functional.concat([value] * self.heads)
        q, k, v = (x.reshape(*x.shape[:2], self.heads, -1).transpose(0, 2, 1, 3) for x in (query, key, value))
        hidden = composite.as_mask(padding)[:, None, None]
        mixed = composite.attend(q, k, v, hidden, self.causal)  # (batch, heads, time, width)
        return mixed.mean(1) if self.shared_value else mixed.transpose(0, 2, 1, 3).reshape(query.shape)


class Sequential(Module):
    """Calls its layers in turn. They are named 0, 1, 2 and so on."""

    def __init__(self, *layers: Module) -> None:
        for layer in layers:
            if isinstance(layer, type) or not callable(layer):
                raise MinqatError(f"Each argument must be a layer: Sequential(Linear(4, 2), ReLU()), not {layer}.")
        self._length = len(layers)
        vars(self).update((str(index), layer) for index, layer in enumerate(layers))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return getattr(self, str(range(self._length)[index]))

    def forward(self, x: Tensor) -> Tensor:
        for index in range(self._length):
            x = self[index](x)
        return x
