"""Lay a weight out for the `indexed` product, in the form that is fastest here and still exact.

Every product sums in int32. A sum that needs more is made of *terms*, which are added up in int64: runs of its steps,
the high and low bytes of its codes, or those of its weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.kernels.cpu import amx, indexed
from minqat.kernels.cpu.instructions import ARM_DOT, HAS_QUADS, QUAD_CODES, QUAD_LIMIT
from minqat.kernels.cpu.integer.requantize import NARROW
from minqat.kernels.cpu.lanes import whole_vectors
from minqat.kernels.primitives import LANES

_MOST_REPEATED = 0.25  # of the steps. Past this share, quads that could saturate are slower than pairs
_CACHED_WEIGHTS = 1 << 16  # so few are faster in int16, since they need no widening
_LEAST_AMX_USE = 0.2  # of its tiles' products. It is eight times as fast as VNNI, but slower to start


class Plane(NamedTuple):
    """The product reads (code + add) >> down, cut to the size of its values. Its sums count 2**down times."""

    add: int
    down: int


class Form(NamedTuple):
    kind: indexed.Kind
    values: int  # in one step
    planes: tuple[Plane, ...]
    depthwise: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        """What the product takes a staged value for."""
        return np.dtype(np.int16 if self.kind != "quads" else np.int8 if QUAD_CODES[0] else np.uint8)

    def seen(self, codes: Array) -> Array:
        """What these count for, over all planes."""
        planes = [((codes + add) >> down).astype(self.dtype).astype(np.int64) << down for add, down in self.planes]
        return np.sum(planes, 0)

    def product(self, vectors: int) -> int:
        is_amx = self.values == amx.DEPTH
        kernel = amx.define_product(vectors) if is_amx else indexed.define_product(self.kind, vectors, self.depthwise)
        return kernel.compiled().address


def _saturating(quads: Array) -> Array:
    """For each two neighbouring weights, whether the sum of their products could pass int16."""
    return np.abs(np.add(quads[..., ::2], quads[..., 1::2], dtype=np.int16)) > QUAD_LIMIT


def _repeats_often(centred: Array) -> bool:
    if QUAD_LIMIT is None:
        return False
    rows = centred.reshape(-1, centred.shape[-1])[: 4 * LANES]
    sample = np.pad(rows, [(0, -len(rows) % LANES), (0, -rows.shape[1] % 4)])
    return _saturating(sample.reshape(len(sample) // LANES, LANES, -1, 4)).any((1, 3)).mean() > _MOST_REPEATED


def choose_form(centred: Array, source: QParams, run: int, even_rows: int, depthwise: bool) -> Form:
    """A window's values lie in runs of `run`, and `even_rows` windows at a time are evenly spaced."""
    in_bytes = centred.min() >= -128 and centred.max() <= 127
    if in_bytes and HAS_QUADS and not depthwise:
        use = run / (run + -run % amx.DEPTH) * even_rows / (even_rows + -even_rows % amx.ROWS)
        on_tiles = use >= _LEAST_AMX_USE and centred.shape[-1] >= amx.DEPTH and amx.is_granted()
        values, lowest = amx.DEPTH if on_tiles else 4, QUAD_CODES[0]
        if source.bits <= 8 and not _repeats_often(centred):
            return Form("quads", values, (Plane(lowest - source.qmin, 0),))
        if on_tiles or ARM_DOT:  # two products of bytes are faster there than one of pairs
            return Form("quads", values, (Plane((128 + lowest) << 8, 8), Plane(lowest, 0)))
    is_streamed = centred.size > _CACHED_WEIGHTS or even_rows == 1
    kind: indexed.Kind = "short_pairs" if in_bytes and is_streamed and not depthwise else "pairs"
    return Form(kind, 2, (Plane(0, 0),), depthwise)


class Columns(NamedTuple):
    """A panel's weights, as (columns, steps, values in a step), and where each step reads, counted in values."""

    first: int
    words: Array
    steps: Array


def _in_steps(matrix: Array, places: Array, values: int) -> tuple[Array, Array]:
    """Cover a matrix's places, which ascend, with steps of so many neighbouring values."""
    numbers = np.arange(len(places))
    run_starts = np.maximum.accumulate(np.where(np.diff(places, prepend=-2) > 1, numbers, 0))
    slots = (numbers - run_starts) % values
    steps = places[slots == 0]
    if len(steps) * values == len(places):
        return matrix.reshape(len(matrix), -1, values), steps
    words = np.zeros((len(matrix), len(steps), values), matrix.dtype)
    words[:, np.cumsum(slots == 0) - 1, slots] = matrix
    return words, steps


def dense_panels(centred: Array, starts: Array, places: Array, values: int) -> Iterator[Columns]:
    """Of a weight (groups, outputs, inputs), whose input k of group g lies at starts[g] + places[k].

    Narrow groups share a panel, in which each has zeros for the others' inputs.
    """
    (groups, outputs, _), width = centred.shape, LANES * indexed.PANEL_VECTORS
    if outputs >= LANES or groups == 1:
        for group, column in itertools.product(range(groups), range(0, outputs, width)):
            words, steps = _in_steps(centred[group, column : column + width], places, values)
            yield Columns(group * outputs + column, words, steps + starts[group])
        return
    for group in range(0, groups, together := LANES // outputs):
        members = centred[group : group + together]
        read, positions = np.unique(starts[group : group + together, None] + places, return_inverse=True)
        matrix = np.zeros((len(members), outputs, len(read)), centred.dtype)
        np.put_along_axis(matrix, positions.reshape(len(members), 1, -1), members, 2)
        yield Columns(group * outputs, *_in_steps(matrix.reshape(-1, len(read)), read, values))


def depthwise_panels(centred: Array, taps: Array) -> Iterator[Columns]:
    """Of a weight (channels, 1, taps). A step reads a tap and the one below it, which are staged as one word."""
    even = np.pad(centred.reshape(-1, *taps.shape), [(0, 0), (0, len(taps) % 2), (0, 0)])
    words = even.reshape(len(even), -1, 2, taps.shape[1]).swapaxes(2, 3).reshape(len(even), -1, 2)
    for column in range(0, len(words), width := LANES * indexed.PANEL_VECTORS):
        yield Columns(column, words[column : column + width], 2 * (taps[::2].ravel() + column))


def _unsaturated(words: Array, steps: Array) -> tuple[Array, Array]:
    """Where two weights could saturate together, the second moves to a step of its own on the same codes."""
    too_large = _saturating(words)
    repeated = too_large.any((0, 2))
    moved = np.zeros_like(words[:, repeated])
    moved[..., 1::2] = words[:, repeated, 1::2] * too_large[:, repeated]
    kept = words.copy()
    kept[:, repeated] -= moved
    return np.concatenate([kept, moved], 1), np.concatenate([steps, steps[repeated]])


class Term(NamedTuple):
    plane: int
    lift: int  # its sums count 2**lift times
    weights: Array  # as the product reads them
    steps: Array  # in bytes


def terms(panel: Columns, form: Form, wraps: bool) -> list[Term]:
    """If a sum `wraps`, it is known to end within int32, so it is one term whatever it passes on the way."""
    words, steps = panel.words.astype(np.int32), panel.steps
    if form.kind == "quads" and QUAD_LIMIT is not None:
        words, steps = _unsaturated(words, steps)
    digits, run, reach = {0: words}, len(steps), 255 if form.kind == "quads" else 2**15
    if not wraps and (reach * np.abs(words).sum((1, 2), np.int64).max() >= NARROW or np.abs(words).max() >= 2**15):
        digits = {8: words >> 8, 0: words & 255} if np.abs(words).max() > 255 else digits
        run = (NARROW - 1) // (reach * form.values * max(int(np.abs(each).max()) for each in digits.values()))
    found = []
    for (lift, digit), start in itertools.product(digits.items(), range(0, len(steps), run)):
        weights, places = _interleaved(digit[:, start : start + run], form), steps[start : start + run]
        found += [Term(i, lift + p.down, weights, places * form.dtype.itemsize) for i, p in enumerate(form.planes)]
    return found


def _interleaved(words: Array, form: Form) -> Array:
    """(words of a column, whole vectors of columns, values in a word)."""
    by_word = words.reshape(len(words), -1, min(form.values, 4)).swapaxes(0, 1)
    shape = len(by_word), whole_vectors(len(words)), by_word.shape[2]
    packed = np.empty(shape, np.int16 if form.kind == "pairs" else np.int8)
    packed[:, : len(words)], packed[:, len(words) :] = by_word, 0
    return packed
