"""Recurrent layers. Each runs one direction at a time, on (batch, time, inputs)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from minqat.core.op import Array
from minqat.core.tensor import Tensor, call, call_all
from minqat.importers.ops.activations import apply
from minqat.importers.ops.arithmetic import add, multiply, number, subtract
from minqat.importers.ops.dense import linear
from minqat.importers.ops.indexing import gather
from minqat.importers.ops.moves import concat, move_axis, part, split, take, unsqueeze
from minqat.importers.ops.registry import translates
from minqat.importers.values import (
    REAL,
    Operand,
    Value,
    Weight,
    as_weight,
    beside,
    for_each_sample,
    require_small,
)
from minqat.ops.common import require

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
# (x, weight, recurrent weight, bias, recurrent bias, *first states) -> (every hidden state, *last states)
Cell: TypeAlias = Callable[..., Sequence[Operand]]
_MAX_UNROLLED = 1024


def _at(x: Operand, index: int, axis: int = 0) -> Operand:
    return gather(x, np.array(index), axis=axis)


def _gates(x: Operand, *order: int) -> Operand:
    """The gates along axis 0, in another order."""
    return take(x, 0, np.arange(x.shape[0]).reshape(len(order), -1)[list(order)].ravel())


def _scan(op: Callable[..., Sequence[Tensor]], projected: Value, *states: Operand | None) -> list[Value]:
    """Runs an op on (sequences, time, gates) and on the first states. A sample may have several sequences."""
    x = projected.across([1, 2]).repeated([0])
    count, like = x.held[0], x.tensor

    def tensor_of(each: Value) -> Tensor:
        tensor = for_each_sample(each.arranged(range(each.ndim), each.held[count == 1 :]), like)
        return tensor if count == 1 else tensor.reshape(-1, *each.held[1:])

    firsts = [
        None if each is None or number(each) == 0 else tensor_of(beside(each, x.batch).across([1]).repeated([0]))
        for each in states
    ]
    return [
        Value.of(y if count == 1 else y.reshape(-1, count, *y.shape[1:]), (x.shape[0], *y.shape[1:]), x.batch)
        for y in op(tensor_of(x), *firsts)
    ]


def lstm_states(projected: Value, recurrent: Weight, hidden: Operand | None, cell: Operand | None) -> list[Operand]:
    """With the gates in PyTorch's order."""
    weight, no_grids = as_weight(recurrent), [None] * 4
    hiddens, last_cell = _scan(lambda *given: call_all("lstm", *given, weight, *no_grids)[:2], projected, hidden, cell)
    return [hiddens, _at(hiddens, -1, 1), last_cell]


def _unrolled(
    step: Callable[[Operand, Operand], Operand], x: Value, width: int, first: Operand | None
) -> list[Operand]:
    require(x.shape[1] <= _MAX_UNROLLED, f"This form is unrolled, and so limited to {_MAX_UNROLLED} steps.")
    hiddens = [np.zeros((x.shape[0], width), REAL) if first is None else first]
    for time in range(x.shape[1]):
        hiddens.append(step(_at(x, time, 1), hiddens[-1]))
    return [concat(*(unsqueeze(each, (1,)) for each in hiddens[1:]), axis=1), hiddens[-1]]


def _layer(
    cell: Cell, x: Operand, weight: Weight, recurrent: Weight, bias: Weight | None, lengths: Array | None,
    states: Sequence[Operand | None], direction: Direction, layout: int,
) -> list[Operand]:  # fmt: skip
    x = x if layout else move_axis(x, 1, 0)
    require(lengths is None or (lengths == x.shape[1]).all(), "Sequences of different lengths are not supported.")
    require_small(*weight.shape[:2], 2)
    bias = np.zeros((weight.shape[0], 2 * weight.shape[1]), REAL) if bias is None else bias
    results = []
    for index, step in enumerate({"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]):
        weights = _at(weight, index), _at(recurrent, index), *split(_at(bias, index), num_outputs=2)
        firsts = [None if state is None else _at(state, index, layout) for state in states]
        hiddens, *lasts = cell(part(x, 1, None, None, step), *weights, *firsts)
        results.append([part(hiddens, 1, None, None, step), *lasts])
    # (batch, time, directions, width), then (batch, directions, width) for each state
    hiddens, *lasts = (concat(*(unsqueeze(each, (-2,)) for each in both), axis=-2) for both in zip(*results))
    return [hiddens, *lasts] if layout else [move_axis(hiddens, 0, 2), *(move_axis(last, 0, 1) for last in lasts)]


def _require_usual(activations: Sequence[str], *usual: str) -> None:
    require(tuple(activations) in ((), usual, usual * 2), f"Its activations must be {', '.join(usual)}.")


@translates("LSTM", results=3, ignores="hidden_size", note="with no peepholes")
def lstm(
    x: Operand, weight: Weight, recurrent_weight: Weight, bias: Weight | None = None, lengths: Array | None = None,
    hidden: Operand | None = None, cell: Operand | None = None, *, direction: Direction = "forward",
    layout: Literal[0, 1] = 0, activations: Sequence[str] = (), input_forget: Literal[0] = 0,
) -> list[Operand]:  # fmt: skip
    def run(x: Operand, w: Weight, r: Weight, w_bias: Weight, r_bias: Weight, *first: Operand) -> list[Operand]:
        w, r, both_biases = (_gates(each, 0, 2, 3, 1) for each in (w, r, add(w_bias, r_bias)))
        return lstm_states(linear(x, w, both_biases), r, *first)

    _require_usual(activations, "Sigmoid", "Tanh", "Tanh")
    return _layer(run, x, weight, recurrent_weight, bias, lengths, [hidden, cell], direction, layout)


@translates("GRU", results=2, ignores="hidden_size", note="unrolled unless linear_before_reset")
def gru(
    x: Operand, weight: Weight, recurrent_weight: Weight, bias: Weight | None = None, lengths: Array | None = None,
    hidden: Operand | None = None, *, direction: Direction = "forward", layout: Literal[0, 1] = 0,
    activations: Sequence[str] = (), linear_before_reset: int = 0,
) -> list[Operand]:  # fmt: skip
    def run(x: Operand, w: Weight, r: Weight, w_bias: Weight, r_bias: Weight, first: Operand) -> list[Operand]:
        width = r.shape[1]
        w, r, w_bias, r_bias = (_gates(each, 1, 0, 2) for each in (w, r, w_bias, r_bias))
        if linear_before_reset:  # the candidate's recurrent bias stays apart, since the reset gate scales it
            projected = linear(x, w, add(w_bias, multiply(r_bias, (np.arange(3 * width) < 2 * width).astype(REAL))))
            tensors = as_weight(r), as_weight(part(r_bias, 0, 2 * width, None)), None, None, None
            (hiddens,) = _scan(lambda *given: [call("gru", *given, *tensors)], projected, first)
            return [hiddens, _at(hiddens, -1, 1)]
        to_gates, to_candidate = split(r, (2 * width, width))

        def step(given: Operand, state: Operand) -> Operand:
            gates, candidate = split(given, (2 * width, width), axis=1)
            reset, update = split(apply("sigmoid", add(gates, linear(state, to_gates))), axis=1, num_outputs=2)
            candidate = apply("tanh", add(candidate, linear(multiply(reset, state), to_candidate)))
            return add(candidate, multiply(update, subtract(state, candidate)))

        return _unrolled(step, linear(x, w, add(w_bias, r_bias)), width, first)

    _require_usual(activations, "Sigmoid", "Tanh")
    return _layer(run, x, weight, recurrent_weight, bias, lengths, [hidden], direction, layout)


@translates("RNN", results=2, ignores="hidden_size", note="unrolled")
def rnn(
    x: Operand, weight: Weight, recurrent_weight: Weight, bias: Weight | None = None, lengths: Array | None = None,
    hidden: Operand | None = None, *, direction: Direction = "forward", layout: Literal[0, 1] = 0,
    activations: Sequence[str] = ("Tanh",),
) -> list[Operand]:  # fmt: skip
    def run(x: Operand, w: Weight, r: Weight, w_bias: Weight, r_bias: Weight, first: Operand) -> list[Operand]:
        def step(given: Operand, state: Operand) -> Operand:
            return apply(activations[0].lower(), add(given, linear(state, r)))

        return _unrolled(step, linear(x, w, add(w_bias, r_bias)), r.shape[1], first)

    require(set(activations) in ({"Tanh"}, {"Relu"}, {"Sigmoid"}), "Its activation must be Tanh, Relu or Sigmoid.")
    return _layer(run, x, weight, recurrent_weight, bias, lengths, [hidden], direction, layout)
