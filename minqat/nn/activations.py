"""Activations as modules, for a `Sequential`."""

from __future__ import annotations

from minqat.core.tensor import Tensor, call
from minqat.nn.composite import log_softmax
from minqat.nn.functional import clamp, gelu, leaky_relu
from minqat.nn.module import Module


class _Activation(Module):
    op: str

    def forward(self, x: Tensor) -> Tensor:
        return call(self.op, x)


class ReLU(_Activation):
    op = "relu"


class ELU(_Activation):
    op = "elu"


class SiLU(_Activation):
    op = "silu"


class Sigmoid(_Activation):
    op = "sigmoid"


class Tanh(_Activation):
    op = "tanh"


class Hardsigmoid(_Activation):
    op = "hardsigmoid"


class Hardswish(_Activation):
    op = "hardswish"


class Softplus(_Activation):
    op = "softplus"


class Mish(_Activation):
    op = "mish"


class Softmax(_Activation):
    op = "softmax"


class LogSoftmax(Module):
    def forward(self, x: Tensor) -> Tensor:
        return log_softmax(x)


class GELU(Module):
    """The tanh form or, with `approximate="none"`, the exact one, which is PyTorch's default."""

    approximate = "tanh"

    def __init__(self, approximate: str = "tanh") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return gelu(x, self.approximate)


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return leaky_relu(x, self.negative_slope)


class Hardtanh(Module):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Tensor) -> Tensor:
        return clamp(x, self.min_val, self.max_val)


class ReLU6(Hardtanh):
    def __init__(self) -> None:
        super().__init__(0, 6)
