"""The recurrent part of an LSTM. The input projection does not depend on time, so it is a linear op.

Gates are in PyTorch's order: input, forget_gate, candidate, output. The four grids are those of the values that
enter a sigmoid or tanh, those that leave one, the cell, and the hidden state. Each serves all time steps.
"""

import numpy as np

from minqat.core.op import Array, Gradients, Spec, define
from minqat.core.rules import Role, Site
from minqat.core.tape import Node
from minqat.core.tensor import Tensor, call, call_all
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import real, require, require_shape
from minqat.ops.elementwise import UNARY
from minqat.ops.grid import PER_TENSOR
from minqat.ops.rounding import fake_quant

_GATE_FUNCTIONS = ("sigmoid", "sigmoid", "tanh", "sigmoid")


def squash(name: str, x: Array, entering: Array | None, leaving: Array | None) -> tuple[Array, Array]:
    """A sigmoid or tanh between two roundings, and its straight-through slope."""
    function, derivative = UNARY[name]
    x, x_inside = fake_quant(x, entering)
    y, y_inside = fake_quant(function(x), leaving)
    return y, derivative(x) * (x_inside & y_inside)


def _gates(raw: Array, entering: Array | None, leaving: Array | None) -> list[tuple[Array, Array]]:
    return [squash(name, x, entering, leaving) for name, x in zip(_GATE_FUNCTIONS, np.split(raw, 4, -1))]


def lstm(
    projected: Array, hidden: Array | None, cell: Array | None, weight: Array, *grids: Array | None
) -> tuple[Array, ...]:
    """Every hidden state and the last cell; then every step's gates, cell and hidden state before rounding."""
    entering, leaving, cell_grid, hidden_grid = grids
    zeros = np.zeros((len(projected), weight.shape[1]), projected.dtype)
    hidden, cell = zeros if hidden is None else hidden, zeros if cell is None else cell
    steps = []
    for step in range(projected.shape[1]):
        raw_gates = projected[:, step] + hidden @ weight.T
        input_gate, forget_gate, candidate, output_gate = (gate for gate, _ in _gates(raw_gates, entering, leaving))
        raw_cell = forget_gate * cell + input_gate * candidate
        cell = fake_quant(raw_cell, cell_grid)[0]
        raw_hidden = output_gate * squash("tanh", cell, entering, leaving)[0]
        hidden = fake_quant(raw_hidden, hidden_grid)[0]
        steps.append((hidden, raw_gates, raw_cell, raw_hidden))
    hiddens, *raw = (np.stack(values, 1) for values in zip(*steps))
    return hiddens, cell, *raw


def lstm_backward(
    g: Array | None,
    g_cell: Array | None,
    first_cell: Array | None,
    weight: Array,
    raw_gates: Array,
    raw_cells: Array,
    raw_hiddens: Array,
    *grids: Array | None,
) -> tuple[Array, ...]:
    """The gradients of the gates, of the first hidden state and cell, and of every rounded hidden state."""
    entering, leaving, cell_grid, hidden_grid = grids
    cells, cell_inside = fake_quant(raw_cells, cell_grid)
    hidden_inside = fake_quant(raw_hiddens, hidden_grid)[1]
    zeros = np.zeros_like(cells[:, 0])
    d_gates, d_hiddens = np.empty_like(raw_gates), np.empty_like(cells)
    d_hidden, d_cell = zeros, zeros if g_cell is None else g_cell
    for step in reversed(range(cells.shape[1])):
        (input_gate, forget_gate, candidate, output_gate), slopes = zip(*_gates(raw_gates[:, step], entering, leaving))
        squashed, squashed_slope = squash("tanh", cells[:, step], entering, leaving)
        previous = cells[:, step - 1] if step else zeros if first_cell is None else first_cell
        d_hiddens[:, step] = d_hidden if g is None else d_hidden + g[:, step]
        d_raw = d_hiddens[:, step] * hidden_inside[:, step]
        d_cell = (d_cell + d_raw * output_gate * squashed_slope) * cell_inside[:, step]
        by_gate = (d_cell * candidate, d_cell * previous, d_cell * input_gate, d_raw * squashed)
        d_gates[:, step] = np.concatenate([d * slope for d, slope in zip(by_gate, slopes)], -1)
        d_hidden, d_cell = d_gates[:, step] @ weight, d_cell * forget_gate
    return d_gates, d_hidden, d_cell, d_hiddens


def hidden_history(first: Tensor | None, hiddens: Tensor) -> Tensor:
    """The hidden state before each step."""
    if first is None:
        return call("pad", hiddens, axis=1, before=1, after=0)[:, :-1]
    return call("concat", first[:, None], hiddens, axis=1)[:, :-1]


def _gradient(node: Node, g: Tensor | None, g_cell: Tensor | None) -> Gradients:
    _, first_hidden, first_cell, weight, *grids = node.inputs
    hiddens, _, *raw = node.outputs
    d_gates, d_hidden, d_cell, d_hiddens = call_all("lstm_backward", g, g_cell, first_cell, weight, *raw, *grids)
    d_weight = call("linear_backward_weight", d_gates, hidden_history(first_hidden, hiddens), grouped=False)
    d_grid = call("grid_gradient", d_hiddens, raw[2], grids[3], axes=PER_TENSOR) if node.wants(7) else None
    return d_gates, d_hidden, d_cell, d_weight, None, None, None, d_grid


def _infer(projected: Spec, hidden: Spec | None, cell: Spec | None, weight: Spec, *_: Spec | None) -> list[Spec]:
    require(len(projected.shape) == 3, f"The input must be (batch, time, width), not {projected.shape}.")
    (batch, steps, _gates), width = projected.shape, weight.shape[-1]
    require(steps > 0, "The input has no time steps.")
    require_shape("weight", weight, (4 * width, width))
    require_shape("projected input", projected, (batch, steps, 4 * width))
    require_shape("hidden state", hidden, (batch, width))
    require_shape("cell", cell, (batch, width))
    dtype = real(projected, hidden, cell, weight)
    sequence = Spec((batch, steps, width), dtype)
    return [sequence, Spec((batch, width), dtype), Spec(projected.shape, dtype), sequence, sequence]


def _infer_backward(*inputs: Spec) -> list[Spec]:
    raw_gates, raw_cells = inputs[4:6]
    state = Spec(raw_cells.shape[::2], raw_cells.dtype)
    return [raw_gates, state, state, raw_cells]


define(
    "lstm",
    lstm,
    infer=_infer,
    gradient=_gradient,
    batch_axis=by_sample(0, 1, 2),
    role=Role(
        weight=3,
        wide_inputs=(0, 2),
        sites=(
            Site("gate_input", fraction_bits=12),
            Site("gate_output", fraction_bits=15),
            Site("cell", wide=True, before=3, after=1),
            Site("hidden", before=4, after=0),
        ),
    ),
    results=2,
)
define("lstm_backward", lstm_backward, infer=_infer_backward)
