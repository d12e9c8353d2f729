"""What a model looks at: the mean weights of its variable selection and of its attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minqat.core.op import Array
from minqat.core.rewrite import subgraph
from minqat.integer.audit import simulate
from minqat.integer.encoding import Encoding
from minqat.quant.prepare import Prepared

# For each group of inputs: the node that weighs them, and their kinds in its order.
_SELECTIONS = {
    "past": ("past.softmax", ("observed", "known")),
    "future": ("future.softmax", ("known",)),
    "static": ("static.selection.softmax", ("static",)),
}
_ATTENTION = "attention.attention"
_AT_A_TIME = 2  # windows: a simulation holds every value of the model at once


class Explanation(NamedTuple):
    importance: dict[str, dict[str, float]]  # by group and then by variable, largest first. A group sums to 1
    attention: Array  # (horizon, lookback + horizon)


def _mean_weights(prepared: Prepared, inputs: Sequence[Array]) -> dict[str, Array]:
    """By node, over the windows and the attention's heads. The weights are a node's last result."""
    wanted = {_ATTENTION, *(name for name, _ in _SELECTIONS.values())}
    keys = {node.name: node.outputs[-1].key for node in subgraph(prepared.graph).nodes if node.name in wanted}
    sums: dict[str, Array] = {}
    for start in range(0, len(inputs[0]), _AT_A_TIME):
        values = simulate(prepared.graph, [x[start : start + _AT_A_TIME] for x in inputs])
        sums = {name: sums.get(name, 0) + values[key].sum(0, np.float64) for name, key in keys.items()}
    return {name: (each.mean(0) if name == _ATTENTION else each) / len(inputs[0]) for name, each in sums.items()}


def explain(prepared: Prepared, encoding: Encoding, inputs: Sequence[Array]) -> Explanation:
    weights, importance = _mean_weights(prepared, inputs), {}
    lags = getattr(prepared.model, "lags", None)
    derived = {"past": lags.change_names, "future": lags.lag_names} if lags else {}
    for group, (node, kinds) in _SELECTIONS.items():
        members = [encoding.inputs.get(f"{kind}_{sort}", []) for kind in kinds for sort in ("real", "category")]
        names = [variable.name for variables in members for variable in variables]
        if names := names + [f"{encoding.variables[0].name}: {name}" for name in derived.get(group, ())]:
            # A lone variable needs no selecting, and has all the weight.
            means = weights[node].reshape(-1, len(names)).mean(0) if names[1:] else np.ones(1)
            importance[group] = {names[at]: float(means[at] / means.sum()) for at in np.argsort(-means, kind="stable")}
    return Explanation(importance, weights[_ATTENTION])
