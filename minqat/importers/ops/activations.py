"""Functions of one value."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from minqat.core.tensor import call
from minqat.importers.ops.arithmetic import (
    OnArrays,
    OnTensors,
    add,
    clip,
    elementwise,
    is_positive,
    multiply,
    scaled,
    shifted,
)
from minqat.importers.ops.registry import translates
from minqat.importers.values import Operand, Value
from minqat.nn import functional as F
from minqat.ops.common import require
from minqat.ops.elementwise import FUNCTIONS


def apply(name: str, x: Operand, *arguments: float) -> Operand:
    """One of minqat's own functions."""
    attrs = {"arguments": tuple(np.array(arguments, np.float32).tolist())} if arguments else {}
    return elementwise(lambda values: FUNCTIONS[name][0](values, *arguments), functools.partial(call, name, **attrs), x)


def _unary(ops: str, on_arrays: OnArrays, on_tensors: OnTensors | None = None) -> Callable[[Operand], Operand]:
    @translates(*ops.split(), reach="activations" if on_tensors else "masks")
    def function(x: Operand) -> Operand:
        return elementwise(on_arrays, on_tensors, x)

    return function


for _name, _ops in {
    "relu": "Relu RELU",
    "sigmoid": "Sigmoid LOGISTIC",
    "tanh": "Tanh TANH",
    "abs": "Abs ABS",
    "exp": "Exp EXP",
    "log": "Log LOG",
    "sqrt": "Sqrt SQRT",
    "erf": "Erf",
    "hardswish": "HardSwish HARD_SWISH",
    "softplus": "Softplus",
    "mish": "Mish",
}.items():
    _unary(_ops, FUNCTIONS[_name][0], functools.partial(call, _name))

negative = _unary("Neg NEG", np.negative, lambda x: -x)
square = _unary("SQUARE", np.square, lambda x: x * x)
_unary("Reciprocal", np.reciprocal, lambda x: 1 / x)
_unary("RSQRT", lambda x: 1 / np.sqrt(x), lambda x: 1 / F.sqrt(x))
_unary("Softsign", lambda x: x / (1 + abs(x)), lambda x: x / (1 + abs(x)))
_unary("Not LOGICAL_NOT", np.logical_not)
_unary("Floor FLOOR", np.floor)
_unary("Ceil CEIL", np.ceil)
_unary("Round ROUND", np.rint)
_unary("Sign SIGN", np.sign, lambda x: is_positive(x) - is_positive(-x))
_unary("Sin SIN", np.sin)
_unary("Cos COS", np.cos)


@translates("IsNaN", note="after a Softmax, where a row that is all masked is shared equally and is not NaN")
def is_nan(x: Operand) -> Operand:
    return np.broadcast_to(False, x.shape) if isinstance(x, Value) else np.isnan(x)


@translates("LeakyRelu", "LEAKY_RELU")
def leaky_relu(x: Operand, *, alpha: float = 0.01) -> Operand:
    return apply("leaky_relu", x, alpha, 1)


@translates("PRelu", "PRELU")
def prelu(x: Operand, slope: Operand) -> Operand:
    return add(clip(x, min=0), multiply(clip(x, max=0), slope))


@translates("Elu", "ELU")
def elu(x: Operand, *, alpha: float = 1.0) -> Operand:
    return apply("elu", x) if alpha == 1 else selu(x, alpha=alpha, gamma=1)


@translates("Selu")
def selu(x: Operand, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Operand:
    return apply("leaky_relu", apply("elu", x), alpha * gamma, gamma)


@translates("Celu")
def celu(x: Operand, *, alpha: float = 1.0) -> Operand:
    require(alpha > 0, "Its alpha must be positive.")
    return scaled(apply("elu", scaled(x, 1 / alpha)), alpha)


@translates("HardSigmoid")
def hard_sigmoid(x: Operand, *, alpha: float = 0.2, beta: float = 0.5) -> Operand:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5:
        return apply("hardsigmoid", x)
    return clip(shifted(scaled(x, alpha), beta), 0, 1)


@translates("Gelu", "GELU")
def gelu(x: Operand, *, approximate: Literal["none", "tanh", False, True] = "none") -> Operand:
    return apply("gelu" if approximate in ("tanh", True) else "gelu_erf", x)


@translates("Swish")
def swish(x: Operand, *, alpha: float = 1.0) -> Operand:
    return scaled(apply("silu", scaled(x, alpha)), 1 / alpha)
