"""Ops that work value by value: arithmetic with broadcasting, activations, and the gated linear unit."""

from collections.abc import Callable

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Gradients, Role, Site, Spec, define
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call, call_all
from minqat.ops.common import like_first, real, require_shape
from minqat.ops.rounding import fake_quant

_ROLE = Role(grouped_inputs=(0, 1), grouped_result="like inputs")


def _broadcast(a: Spec, b: Spec) -> Spec:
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


Partial = Callable[[Tensor, Tensor, Tensor], Tensor]  # (g, a, b) -> the gradient of a, or of b


def _define_binary(name: str, reference: np.ufunc, *partials: Partial) -> None:
    def gradient(node: Node, g: Tensor) -> Gradients:
        return [
            _unbroadcast(partial(g, node[0], node[1]), node[index]) if node.wants(index) else None
            for index, partial in enumerate(partials)
        ]

    define(
        name,
        reference,
        infer=_broadcast,
        gradient=gradient if partials else None,
        role=_ROLE if partials else None,
        exact=True,
        overwrites=True,
    )


_define_binary("add", np.add, lambda g, a, b: g, lambda g, a, b: g)
_define_binary("subtract", np.subtract, lambda g, a, b: g, lambda g, a, b: -g)
_define_binary("multiply", np.multiply, lambda g, a, b: g * b, lambda g, a, b: g * a)
_define_binary("divide", np.divide, lambda g, a, b: g / b, lambda g, a, b: -(g / b) * (a / b))
_define_binary("maximum", np.maximum)  # pools what observers saw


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


def _define_unary(name: str, function: Function, derivative: Function) -> None:
    define(
        name,
        function,
        infer=like_first,
        gradient=lambda node, g: [call(f"{name}_backward", g, node[0])],
        role=Role("moves" if name == "relu" else "rounds", grouped_inputs=(0,), grouped_result="like inputs"),
        overwrites=True,
    )
    define(
        f"{name}_backward",
        lambda g, x: g * derivative(x),
        infer=like_first,
        overwrites=True,
    )


for _name, _functions in UNARY.items():
    _define_unary(_name, *_functions)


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
    role=Role(sites=(Site("gate", fraction_bits=15),), grouped_inputs=(0, 1), grouped_result="like inputs"),
    overwrites=True,
)
define(
    "glu_backward",
    glu_backward,
    infer=lambda g, *_: [g, g],
    overwrites=True,
)
