"""The LSTM and the GRU: each a Scan whose body is one time step, with every rounding site of the integer one."""

from __future__ import annotations

from collections.abc import Sequence

from minqat.export.onnx.builder import Builder, typed
from minqat.integer.fixed_point import Q12, Q15
from minqat.integer.steps import Step

_SWAP = (1, 0, 2)  # the batch and time


def _matrix(g: Builder, step: Step) -> str:
    to_gate = step["recurrent_multiplier"][1] * 2.0 ** -step["shift"][0]
    return g.matrix(step, to_gate * Q12.scale[0] / step.out.grid.scale[0], step.out.grid)


def _scan(g: Builder, step: Step, body: Builder, x: str, old: Sequence[str], new: Sequence[str]) -> list[str]:
    """The body makes the `new` states from the `old` ones and `x`. Gives the last states, then every hidden one."""
    (projected, *state), width = step.inputs, step.out.shape[-1]
    inputs = [*(typed(name, None, width) for name in old), typed(x, None, projected.shape[-1])]
    outputs = [typed(name, None, width) for name in (*new, body("Identity", new[0]))]
    zeros = g("ConstantOfShape", g("Concat", g("Shape", g[projected], end=1), g.sizes(width), axis=0))
    first = [g[each] if each else zeros for each in state]
    # Time goes first, because ONNX's reference evaluator scans no other axis.
    steps, loop = g("Transpose", g[projected], perm=_SWAP), body.graph("step", inputs, outputs)
    *last, hiddens = g.several("Scan", len(outputs), *first, steps, body=loop, num_scan_inputs=1)
    return [*last, g("Transpose", hiddens, perm=_SWAP)]


def lstm(g: Builder, step: Step) -> str:
    (hiddens, cell), matrix, body = step.outputs, _matrix(g, step), g.inner()
    h, c, x = (g.unique(f"{g.scope}/{name}") for name in ("hidden", "cell", "projected"))
    sums = body.rounded(body("Add", x, body("MatMul", h, matrix)), Q12)
    gates = body.several("Split", 4, sums, axis=1, num_outputs=4)
    input_gate, forget_gate, candidate, output_gate = (
        body.rounded(body(op, gate), Q15) for op, gate in zip(("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"), gates)
    )
    new_c = body.rounded(body("Add", body("Mul", forget_gate, c), body("Mul", input_gate, candidate)), cell.grid)
    new_h = body.rounded(body("Mul", output_gate, _squashed(body, "Tanh", new_c)), hiddens.grid)
    _, last_cell, y = _scan(g, step, body, x, [h, c], [new_h, new_c])
    g.make(cell, last_cell)
    return y


def _squashed(body: Builder, op: str, x: str) -> str:
    """The Clip changes no result, but for ONNX's reference evaluator, whose rounding wraps around at 2**31 steps."""
    x = body("Clip", x, *[body.constant(end * Q12.scale[0]) for end in (Q12.qmin, Q12.qmax)])
    return body.rounded(body(op, body.rounded(x, Q12)), Q15)


def gru(g: Builder, step: Step) -> str:
    matrix, bias, body = _matrix(g, step), g.constant(step["bias"] * Q12.scale), g.inner()
    h, x = (g.unique(f"{g.scope}/{name}") for name in ("hidden", "projected"))
    given, recurrent = (
        body.several("Split", 3, each, axis=1, num_outputs=3) for each in (x, body("MatMul", h, matrix))
    )
    reset, update = (_squashed(body, "Sigmoid", body("Add", given[gate], recurrent[gate])) for gate in range(2))
    candidate = _squashed(body, "Tanh", body("Add", given[2], body("Mul", reset, body("Add", recurrent[2], bias))))
    new_h = body.rounded(body("Add", candidate, body("Mul", update, body("Sub", h, candidate))), step.out.grid)
    return _scan(g, step, body, x, [h], [new_h])[-1]
