"""Kernels of dropout, cross-entropy and the optimizers."""

from __future__ import annotations

from minqat.core.op import Array
from minqat.kernels import formulas
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, Ints, lane_numbers, load, offset, present, splat, store, total
from minqat.kernels.cpu.normalize import softmax_row
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.formulas import NAN, ONE, ZERO
from minqat.kernels.primitives import LANES, chance, exact_log, fma, scramble, where


@Kernel
def _dropout(x: Floats, rate: Floats, stream: Ints, micro_batch: Ints, y: Floats, size: int, draw: int) -> None:
    start = scramble(stream[0] + scramble(stream[1] + draw)) + micro_batch[0] * size
    threshold, boost = rate[0], ONE / (ONE - rate[0])
    for i in range(0, size, LANES):
        values = load(x, i, size - i)
        if threshold:
            values = where(chance(lane_numbers() + (start + i)) >= threshold, values * boost, ZERO)
        store(y, i, values, size - i)


launches("dropout")(lambda program, x, *buffers, draw: program.add(_dropout, x, *buffers, x.size, draw))


@Kernel
def _cross_entropy(logits: Floats, labels: Ints, losses: Floats, scratch: Floats, rows: int, classes: int) -> None:
    for row in range(rows):
        peak, sums = softmax_row(offset(logits, row * classes), scratch, classes, ONE)
        valid = 0 <= labels[row] < classes
        losses[row] = exact_log(sums) - (logits[row * classes + labels[row]] - peak) if valid else NAN


@Kernel
def _cross_entropy_backward(g: Floats, logits: Floats, labels: Ints, dx: Floats, rows: int, classes: int) -> None:
    for row in range(rows):
        out = offset(dx, row * classes)
        softmax_row(offset(logits, row * classes), out, classes, ONE)
        arriving = g[row] if 0 <= labels[row] < classes else NAN
        for i in range(0, classes, LANES):
            chosen = where(lane_numbers() + i == labels[row], ONE, ZERO)
            store(out, i, (load(out, i, classes - i) - chosen) * arriving, classes - i)


@launches("cross_entropy")
def cross_entropy(program: Program, logits: Array, labels: Array, losses: Array) -> None:
    classes = logits.shape[-1]
    program.add(_cross_entropy, logits, labels, losses, program.scratch(classes), labels.size, classes)


@launches("cross_entropy_backward")
def cross_entropy_backward(program: Program, g: Array, logits: Array, labels: Array, dx: Array) -> None:
    program.add(_cross_entropy_backward, g, logits, labels, dx, labels.size, logits.shape[-1])


@Kernel
def _add_squares(x: Floats, so_far: Floats, size: int, is_first: int) -> None:
    squares = splat(ZERO)
    for i in range(0, size, LANES):
        squares = fma(load(x, i, size - i), load(x, i, size - i), squares)
    so_far[0] = total(squares) + (ZERO if is_first else so_far[0])


@Kernel
def _clip_factor(max_norm: Floats, loss: Floats, factor: Floats) -> None:
    factor[0] = formulas.clip_factor(factor[0], max_norm[0], loss[0] if present(loss) else ZERO)


@launches("clip_factor")
def clip_factor(program: Program, max_norm: Array, loss: Array | None, *buffers: Array) -> None:
    *gradients, factor = buffers
    for index, gradient in enumerate(gradients):
        program.add(_add_squares, gradient, factor, gradient.size, index == 0)
    program.add(_clip_factor, max_norm, loss, factor)


@Kernel
def _sgd(weight: Floats, velocity: Floats, g: Floats, factor: Floats, settings: Floats, size: int) -> None:
    for i in range(0, size if factor[0] == factor[0] else 0, LANES):
        n = size - i
        updated = formulas.sgd(load(weight, i, n), load(velocity, i, n), load(g, i, n) * factor[0], settings)
        store(weight, i, updated[0], n)
        store(velocity, i, updated[1], n)


@Kernel
def _adam(weight: Floats, mean: Floats, square: Floats, g: Floats, factor: Floats, settings: Floats, size: int) -> None:
    for i in range(0, size if factor[0] == factor[0] else 0, LANES):
        n = size - i
        updated = formulas.adam(
            load(weight, i, n), load(mean, i, n), load(square, i, n), load(g, i, n) * factor[0], settings
        )
        store(weight, i, updated[0], n)
        store(mean, i, updated[1], n)
        store(square, i, updated[2], n)


# The outputs are the first inputs, so the kernels are not given them again.
launches("sgd")(lambda program, *buffers: program.add(_sgd, *buffers[:5], buffers[0].size))
launches("adam")(lambda program, *buffers: program.add(_adam, *buffers[:6], buffers[0].size))
