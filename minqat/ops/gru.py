"""The recurrent part of a GRU, in PyTorch's form. As in the LSTM, the input projection is a linear op.

Gates are in the order reset, update, candidate. `bias` is the candidate's recurrent one, which the reset gate scales
too. The three grids are those of the values that enter a sigmoid or tanh, those that leave one, and the hidden state.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from minqat.core.op import Array, Gradients, Spec, define
from minqat.core.rules import Role, Site
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call, call_all
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import real, require, require_shape
from minqat.ops.lstm import hidden_history, squash
from minqat.ops.rounding import fake_quant


def _gates(projected: Array, recurrent: Array, bias: Array, *grids: Array | None) -> tuple[Any, ...]:
    """Each gate with its slope, and then what the reset gate scales."""
    given, (to_reset, to_update, carried) = np.split(projected, 3, -1), np.split(recurrent, 3, -1)
    reset, update = squash("sigmoid", given[0] + to_reset, *grids), squash("sigmoid", given[1] + to_update, *grids)
    return reset, update, squash("tanh", given[2] + reset[0] * (carried + bias), *grids), carried + bias


def gru(projected: Array, hidden: Array | None, weight: Array, bias: Array, *grids: Array | None) -> tuple[Array, ...]:
    """Every hidden state; then every step's recurrent products, and its hidden state before rounding."""
    hidden, steps = np.zeros((len(projected), len(bias)), projected.dtype) if hidden is None else hidden, []
    for step in range(projected.shape[1]):
        recurrent = hidden @ weight.T
        _, (update, _), (candidate, _), _ = _gates(projected[:, step], recurrent, bias, *grids[:2])
        raw_hidden = candidate + update * (hidden - candidate)
        hidden = fake_quant(raw_hidden, grids[2])[0]
        steps.append((hidden, recurrent, raw_hidden))
    return tuple(np.stack(values, 1) for values in zip(*steps))


def gru_backward(
    g: Array, projected: Array, history: Array, weight: Array, bias: Array, recurrents: Array, raw_hiddens: Array,
    *grids: Array | None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """The gradients of the projected input, of the recurrent products, and of the first hidden state.

    `history` has the hidden state before each step.
    """
    d_projected, d_recurrents, d_hidden = np.empty_like(projected), np.empty_like(projected), np.zeros_like(g[:, 0])
    for step in reversed(range(g.shape[1])):
        gates = _gates(projected[:, step], recurrents[:, step], bias, *grids[:2])
        (reset, reset_slope), (update, update_slope), (candidate, candidate_slope), carried = gates
        d_raw = (d_hidden + g[:, step]) * fake_quant(raw_hiddens[:, step], grids[2])[1]
        d_candidate = d_raw * (1 - update) * candidate_slope
        d_gates = d_candidate * carried * reset_slope, d_raw * (history[:, step] - candidate) * update_slope
        d_projected[:, step] = np.concatenate([*d_gates, d_candidate], -1)
        d_recurrents[:, step] = np.concatenate([*d_gates, d_candidate * reset], -1)
        d_hidden = d_raw * update + d_recurrents[:, step] @ weight
    return d_projected, d_recurrents, d_hidden


def _gradient(node: Node, g: Tensor) -> Gradients:
    projected, first_hidden, weight, bias, *grids = node.inputs
    history = hidden_history(first_hidden, node.outputs[0])
    saved = projected, history, weight, bias, *node.outputs[1:]
    d_projected, d_recurrents, d_hidden = call_all("gru_backward", g, *saved, *grids)
    d_weight = call("linear_backward_weight", d_recurrents, history, grouped=False)
    return d_projected, d_hidden, d_weight, d_recurrents.sum((0, 1))[-g.shape[2] :], None, None, None


def _infer(projected: Spec, hidden: Spec | None, weight: Spec, bias: Spec, *_: Spec | None) -> list[Spec]:
    require(len(projected.shape) == 3, f"The input must be (batch, time, width), not {projected.shape}.")
    (batch, steps, _gates), width = projected.shape, weight.shape[-1]
    require(steps > 0, "The input has no time steps.")
    require_shape("weight", weight, (3 * width, width))
    require_shape("bias", bias, (width,))
    require_shape("projected input", projected, (batch, steps, 3 * width))
    require_shape("hidden state", hidden, (batch, width))
    sequence = Spec((batch, steps, width), real(projected, hidden, weight, bias))
    return [sequence, sequence._replace(shape=projected.shape), sequence]


define(
    "gru",
    gru,
    infer=_infer,
    gradient=_gradient,
    batch_axis=by_sample(0, 1),
    role=Role(
        weight=2,
        wide_inputs=(0, 1),
        sites=(
            Site("gate_input", fraction_bits=12),
            Site("gate_output", fraction_bits=15),
            Site("hidden", wide=True, before=2, after=0),  # the GRU's memory, which a coarse grid would stall
        ),
    ),
)
define(
    "gru_backward",
    gru_backward,
    infer=lambda g, projected, *_: [projected, projected, Spec(g.shape[::2], g.dtype)],
)
