"""Fine-tune a prepared model against the float model's own outputs, and against labels if there are any."""

from __future__ import annotations

import functools
import operator

import numpy as np

from minqat.compression.samples import BATCH, Samples
from minqat.compression.scoring import Labelled
from minqat.core.nesting import flatten
from minqat.core.op import Array
from minqat.core.rewrite import Wiring, subgraph
from minqat.core.tensor import Tensor
from minqat.io.progress import Progress
from minqat.nn.composite import log_softmax
from minqat.nn.functional import clamp, log, sigmoid
from minqat.nn.optim import Adam, cosine_schedule
from minqat.nn.step import TrainStep
from minqat.ops.common import require
from minqat.ops.grid import GridRows
from minqat.quant.prepare import Prepared
from minqat.runtime.plan import Plan

_BATCH = 16
_PACE = 0.02  # the largest learning rate, in steps of a typical weight's grid
_LABEL_WEIGHT = 0.05  # beside an error of 1, which is all that the outputs vary
_CHECKS = 5
_TAUGHT_BYTES = 64 << 20  # of the teacher's outputs, which are kept for when a sample comes again


def _typical_step(model: Prepared) -> float:
    wiring = Wiring(subgraph(model.graph))
    weights = [
        node[at] for node in wiring.nodes if (role := node.op.role) and (at := role.weight) and role.channel_axes
    ]
    quantizers = [node for node in map(wiring.producer, weights) if node and node.op.quantizes]
    require(quantizers and model.model.parameters(), "The model has no weights to fine-tune.")
    return float(np.median([np.median(GridRows(*wiring.evaluate(node[1])).scale) for node in quantizers]))


def _label_loss(output: Tensor, targets: Tensor, labelled: Labelled, is_probability: bool, variance: float) -> Tensor:
    output = labelled.arranged(output)
    if labelled.is_binary:  # where -1 is no label
        return (((output if is_probability else sigmoid(output)) - targets) ** 2 * clamp(targets + 1, 0, 1)).mean() * 4
    if not labelled.classes:
        return ((output - targets) ** 2).mean() / variance
    # These targets are one-hot, or all zero where there is no label.
    logarithms = log(output + 1e-3) if is_probability else log_softmax(output)
    return -(logarithms * targets).sum(-1).mean()


def fine_tune(
    model: Prepared, teacher: Plan, samples: Samples, rows: Array, labelled: Labelled | None, steps: int,
    progress: Progress,
) -> int:  # fmt: skip
    """Some of the rows only choose among the states on the way. Returns the step of the one that is kept."""
    checking, training = np.split(rows, [min(max(len(rows) // 8, 1), 128)])
    first = flatten(teacher(*samples.take(rows[:BATCH])))[0]
    variances = [float(y.var(0).mean() or y.var() or 1) for y in first]
    is_probability, inputs = bool(0 <= first[0].min() <= first[0].max() <= 1), len(samples.inputs)

    @functools.lru_cache(max(1, _TAUGHT_BYTES // sum(y[0].nbytes for y in first)))
    def taught(row: int) -> list[Array]:
        return flatten(teacher(*samples.take(np.array([row]))))[0]

    def batch(chosen: Array) -> list[Array]:
        arrays = [*samples.take(chosen), *map(np.concatenate, zip(*map(taught, chosen.tolist())))]
        if labelled:
            targets = labelled.targets(chosen)
            arrays.append(
                (targets[..., None] == np.arange(labelled.classes) if labelled.classes else targets).astype(np.float32)
            )
        return arrays

    def loss(*arrays: Tensor, by_labels: bool = True) -> Tensor:
        outputs = flatten(model(*arrays[:inputs]))[0]
        terms = [((y - wanted) ** 2).mean() / each for y, wanted, each in zip(outputs, arrays[inputs:], variances)]
        if labelled and by_labels:
            terms.append(_LABEL_WEIGHT * _label_loss(outputs[0], arrays[-1], labelled, is_probability, variances[0]))
        return functools.reduce(operator.add, terms)

    model.eval().observing = False  # no dropout, as the teacher has none, and the ranges of all the samples stay
    rate = cosine_schedule(_PACE * _typical_step(model), steps, warmup=steps // 10)
    step, measure = (
        TrainStep(loss, Adam(model.parameters(), rate, clip_norm=1.0)),
        Plan(functools.partial(loss, by_labels=False), model.device),
    )

    def checked() -> float:
        return float(np.mean([measure(*batch(part)) for part in np.array_split(checking, -(-len(checking) // BATCH))]))

    best, random = (checked(), 0, model.state_dict()), np.random.default_rng(0)
    for done in range(1, steps + 1):
        value = step(*batch(random.choice(training, min(_BATCH, len(training)), replace=False)))
        progress("Fine-tuning", done, steps, f"loss {value:.4g}")
        if done * _CHECKS // steps > (done - 1) * _CHECKS // steps and (error := checked()) < best[0]:
            best = error, done, model.state_dict()
    model.load_state_dict(best[2])
    return best[1]
