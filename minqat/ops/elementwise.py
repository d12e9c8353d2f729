"""Activations: functions of one value, and the gated linear unit."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.core.rules import Role, Site
from minqat.core.tensor import call, call_all
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import like_first, real, require_shape
from minqat.ops.rounding import fake_quant


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))  # cannot overflow
    return np.where(x < 0, small, 1) / (1 + small)


def _gelu_gate(x: Array) -> Array:
    """The tanh form of the normal distribution function, written as a sigmoid."""
    return sigmoid(1.5957691216057308 * (x + 0.044715 * x**3))


def _gelu_slope(x: Array) -> Array:
    gate = _gelu_gate(x)
    return gate + x * gate * (1 - gate) * 1.5957691216057308 * (1 + 3 * 0.044715 * x**2)


Function = Callable[[Array], Array]

# Each function of one value, beside its derivative.
UNARY: dict[str, tuple[Function, Function]] = {
    "relu": (lambda x: np.maximum(x, 0), lambda x: x > 0),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))), lambda x: np.exp(np.minimum(x, 0))),
    "sigmoid": (sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "silu": (lambda x: x * sigmoid(x), lambda x: sigmoid(x) * (1 + x * sigmoid(-x))),
    "gelu": (lambda x: x * _gelu_gate(x), _gelu_slope),
    "abs": (np.abs, np.sign),
    "exp": (np.exp, np.exp),
    "log": (np.log, lambda x: 1 / x),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
}


def _define_unary(name: str, function: Function, derivative: Function, kind: Literal["rounds", "moves"]) -> None:
    define(
        name,
        function,
        infer=like_first,
        gradient=lambda node, g: [call(f"{name}_backward", g, node[0])],
        batch_axis=by_sample(0),
        role=Role(kind, rectifies=kind == "moves", grouped_inputs=(0,), grouped_result="like inputs"),
        overwrites=True,
    )
    define(
        f"{name}_backward",
        lambda g, x: g * derivative(x),
        infer=like_first,
        overwrites=True,
    )


for _name, _functions in UNARY.items():
    _define_unary(_name, *_functions, "moves" if _name == "relu" else "rounds")


def glu(value: Array, gate: Array, grid: Array | None) -> Array:
    return value * fake_quant(sigmoid(gate), grid)[0]


def glu_backward(g: Array, value: Array, gate: Array, grid: Array | None) -> tuple[Array, Array]:
    opening = sigmoid(gate)
    rounded, inside = fake_quant(opening, grid)
    return g * rounded, g * value * inside * opening * (1 - opening)


def _infer_glu(value: Spec, gate: Spec, grid: Spec | None) -> Spec:
    require_shape("gate", gate, value.shape)
    return Spec(value.shape, real(value, gate))


define(
    "glu",
    glu,
    infer=_infer_glu,
    gradient=lambda node, g: call_all("glu_backward", g, *node.inputs),
    batch_axis=by_sample(0, 1),
    role=Role(sites=(Site("gate", fraction_bits=15),), grouped_inputs=(0, 1), grouped_result="like inputs"),
    overwrites=True,
)
define(
    "glu_backward",
    glu_backward,
    infer=lambda g, *_: [g, g],
    overwrites=True,
)
