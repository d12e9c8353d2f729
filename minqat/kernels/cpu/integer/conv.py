"""Kernels of integer convolution, of the linear layer that is a case of it, and of mean pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams, by_group
from minqat.integer.ops.conv import split_window
from minqat.integer.ops.dense import accumulator_bound, centred_weight
from minqat.kernels.cpu import amx
from minqat.kernels.cpu.integer.codes import BYTE, launches_stored
from minqat.kernels.cpu.integer.dense import needs_int64
from minqat.kernels.cpu.integer.elementwise import Fused, follower
from minqat.kernels.cpu.integer.packing import Columns, Form, Term, choose_form, dense_panels, depthwise_panels, terms
from minqat.kernels.cpu.integer.requantize import (
    FIELDS,
    NARROW,
    group_requantizers,
    load_requantizers,
    read_requantizer,
    requantize,
    requantize_short,
    requantizer_table,
    shifted,
    short_requantizers,
)
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Codes, Ints, Longs, convert, load, offset, pointing, splat, store, whole_vectors
from minqat.kernels.cpu.pooling import Layout
from minqat.kernels.cpu.program import SLACK, Program, readable_bytes
from minqat.kernels.cpu.strips import POINTWISE, TOTALS_AT, Geometry, Panel, Stage, Strips, pair_lines
from minqat.kernels.primitives import LANES
from minqat.ops.windows import Margins, Window
from minqat.runtime.arena import aligned

_BIAS, _LIFT, _FIRST, _LAST = range(FIELDS, FIELDS + 4)  # a term's rows, after its requantizers
_FINISHING_WORK = 16  # in products, for each result


def _define_finish(formula: Callable[..., Any]) -> Kernel:
    @Kernel
    def finish(requantizers: Ints, sums: Ints, y: Codes, targets: Longs, count: int, columns: int) -> None:
        pitch = whole_vectors(columns)
        for i in range(0, columns, LANES):
            requantizer = load_requantizers(requantizers, i, pitch, LANES)
            for row in range(count):
                codes = formula(load(sums, row * pitch + i, LANES), requantizer)
                store(y, targets[row] + i, convert(codes, y), columns - i)

    return finish


_finish, _finish_short = map(_define_finish, (requantize, requantize_short))


@Kernel
def _finish_term(fields: Longs, sums: Ints, y: Codes, targets: Longs, count: int, columns: int) -> None:
    """Add one term to the totals, which are requantized after the last."""
    pitch, totals = whole_vectors(columns), pointing(offset(sums, TOTALS_AT), np.int64)
    lift, is_first, is_last = fields[_LIFT * pitch], fields[_FIRST * pitch], fields[_LAST * pitch]
    for i in range(0, columns, LANES):
        requantizer, bias = load_requantizers(fields, i, pitch, LANES), load(fields, _BIAS * pitch + i, LANES)
        for row in range(count):
            at = row * pitch + i
            total = (convert(load(sums, at, LANES), np.int64) << lift) + (bias if is_first else load(totals, at, LANES))
            if is_last:
                store(y, targets[row] + i, convert(requantize(total, requantizer), y), columns - i)
            else:
                store(totals, at, total, LANES)


class _Packed(NamedTuple):
    """A term of a panel, with all that it needs but its place among the staged planes."""

    term: Term
    column: int
    columns: int
    initial: Array
    constants: Array


def _with_constants(panels: Iterable[Columns], form: Form, requantizers: Array, starts: Array) -> Iterator[_Packed]:
    """`requantizers` is (FIELDS, outputs), and `starts` has what each sum starts from."""
    wraps = requantizers.dtype == np.int32
    for panel in panels:
        count, own = len(panel.words), terms(panel, form, wraps)
        columns = slice(panel.first, panel.first + count)
        for number, term in enumerate(own):
            table = np.zeros((_BIAS + 1 if wraps else _LAST + 1, whole_vectors(count)), requantizers.dtype)
            table[:FIELDS, :count], table[_BIAS, :count] = requantizers[:, columns], starts[columns]
            if not wraps:
                table[_LIFT:, 0] = term.lift, number == 0, number == len(own) - 1
            initial = table[_BIAS] if wraps else np.zeros(table.shape[1], np.int32)
            yield _Packed(term, panel.first, count, initial, table)


def _side_by_side(program: Program, packed: Iterable[_Packed]) -> Iterator[_Packed]:
    """With all that a layer reads in the order in which it does, so that what is fetched ahead is what comes next.

    Panels share a table of steps where they can, which then stays in cache.
    """
    tables, original = dict[bytes, Array](), None
    for term, column, columns, *constants in packed:
        if term.weights is not original:  # the planes of a term share theirs
            original, weights = term.weights, program.lasting(term.weights)
        term = term._replace(weights=weights, steps=tables.setdefault(term.steps.tobytes(), term.steps))
        yield _Packed(term, column, columns, *map(program.lasting, constants))


def _pack(
    program: Program, geometry: Geometry, form: Form, fold: int, source: QParams, out: QParams, centred: Array,
    bias: Array | None, multiplier: Array, shift: Array,
) -> tuple[Kernel, list[_Packed]]:  # fmt: skip
    """The kernel that finishes a layer's sums, and its panels. `centred` is (groups, outputs, inputs)."""
    biases = np.zeros(shift.shape, np.int64) if bias is None else bias
    bound = accumulator_bound(source, centred).reshape(shift.shape) + np.abs(biases)
    is_wide = needs_int64(centred, bound) or len(form.planes) > 1
    requantizers = requantizer_table(out, multiplier, shift, NARROW if is_wide else bound)
    finish = _finish if requantizers.dtype == np.int32 else _finish_term
    if not is_wide and (short := short_requantizers(out, multiplier, shift)) is not None:
        finish, requantizers = _finish_short, short
    starts = biases - by_group(form.seen(source.zero_point)) * centred.sum(-1, np.int64)  # with the zero point in them

    folded, taps = np.tile(centred, (fold, 1, 1)) if fold > 1 else centred, geometry.taps()
    if form.depthwise:
        panels = depthwise_panels(folded, taps)
    else:
        channels = centred.shape[2] // taps.size
        firsts = geometry.starts(1)[0, :fold, None] + np.arange(len(centred)) * channels
        panels = dense_panels(folded, firsts.ravel(), (taps[..., None] + np.arange(channels)).ravel(), form.values)
    by_column = np.tile(requantizers.reshape(FIELDS, -1), fold), np.tile(starts.ravel(), fold)
    return finish, list(_side_by_side(program, _with_constants(panels, form, *by_column)))


def _folding(geometry: Geometry, outputs: int, depthwise: bool) -> int:
    """How many neighbouring windows of few channels are taken as one, to fill a vector."""
    fits = outputs < LANES and LANES % outputs == 0 and geometry.across % (LANES // outputs) == 0
    return LANES // outputs if fits and not (depthwise and geometry.window.stride[1] > 1) else 1


def _staging(geometry: Geometry, lines: int, form: Form, x: Array, zero: int) -> tuple[list[Stage], list[int], int]:
    """The stages; where in the room the product finds each plane; and the size of that room."""
    stored, window = BYTE if form.kind == "quads" else form.dtype, geometry.window
    partner = window.dilation[0] * geometry.pitch if form.depthwise and window.kernel[0] > 1 else 0
    size = aligned((geometry.staged_size(lines) + partner) * stored.itemsize + SLACK)
    padded = geometry.padding_stage(x.dtype, stored, zero)
    stages = [padded._replace(add=add, down=down, target=i * size) for i, (add, down) in enumerate(form.planes)]
    if not form.depthwise:
        return stages, [stage.target for stage in stages], len(stages) * size
    spacing = math.gcd(window.stride[0], 2 * window.dilation[0] * (window.kernel[0] > 2))
    pairing = Stage(
        pair_lines.compiled(np.int32).address, spacing, geometry.pitch, 0, 0, 0, target=size, partner=partner
    )
    return [*stages, pairing], [size], 3 * size


def _convolve(
    program: Program, x: Array, others: Sequence[Array], y: Array, geometry: Geometry, *, grids: Sequence[QParams],
    out: QParams, weight: Array, multiplier: Array, shift: Array, bias: Array | None = None,
    weight_zero: Array | None = None, then: Sequence[Fused] = (),
) -> None:  # fmt: skip
    """`then` has the ops that are fused in, and `others` their other operands."""
    source, window = grids[0], geometry.window
    centred = weight if weight_zero is None else centred_weight(weight, weight_zero)  # widened only a panel at a time
    centred = centred.reshape(-1, *centred.shape[-2:])
    groups, outputs, inputs = centred.shape
    depthwise = inputs == window.taps and outputs == 1
    fold = _folding(geometry, groups * outputs, depthwise)
    result = geometry.results(y, fold)
    lines = geometry.strip_lines(2 * window.stride[0] * geometry.pitch + result[0, 0].nbytes, weight.size)
    run = inputs // (window.kernel[0] if groups == window.dilation[1] == 1 else window.taps)
    form = choose_form(centred, source, run, lines if result.shape[2] == 1 else result.shape[2], depthwise)
    rows = geometry.starts(lines)[:, ::fold] * (4 if depthwise else form.dtype.itemsize)

    # The product reads whole words or tiles, so even an input that is in its form needs room after it.
    overrun = SLACK + (amx.ROWS * int(np.diff(rows.ravel()).max(initial=0)) if form.values == amx.DEPTH else 0)
    stages, planes, room = _staging(geometry, lines, form, x, source.zero_point[0])
    is_ready = x.dtype == form.dtype and form.planes == ((0, 0),) and not (depthwise or any(window.padding))
    if is_ready and readable_bytes(x) >= x.nbytes + overrun:
        stages, room = [], 0

    causes = weight, weight_zero, bias, multiplier, shift, source, out, form, fold, window, geometry.images[2:]
    finish, packed = program.once(
        lambda: _pack(program, geometry, form, fold, source, out, centred, bias, multiplier, shift), *causes
    )
    panels = [
        Panel(
            product=form.product(len(initial) // LANES),
            start=planes[term.plane],
            steps=program.table(term.steps),
            depth=len(term.steps),
            weights=program.address(term.weights),
            initial=program.address(initial),
            finish=finish.compiled(y.dtype).address,
            constants=program.address(constants),
            column=column,
            columns=columns,
        )
        for term, column, columns, initial, constants in packed
    ]
    followers = [follower(program, fused, y, other) for fused, other in zip(then, others)]
    strips = Strips(program, geometry, rows, stages, room + overrun, x.itemsize, result, followers)
    strips.add(panels, x, y, y.size * (inputs + _FINISHING_WORK))


@launches_stored("int_conv")
def conv(program: Program, x: Array, *buffers: Array, **constants: Any) -> None:
    window, of_linear = split_window(constants)
    _convolve(program, x, buffers[:-1], buffers[-1], Geometry.of(x.shape, window), **of_linear)


@launches_stored("int_linear")
def linear(program: Program, x: Array, *buffers: Array, **constants: Any) -> None:
    rows = buffers[-1].size // math.prod(constants["weight"].shape[:-1])
    _convolve(program, x, buffers[:-1], buffers[-1], Geometry.of((1, rows, 1, x.size // rows), POINTWISE), **constants)


@Kernel
def _avg_pool(
    x: Codes, y: Codes, multipliers: Longs, requantizer_fields: Longs, zero: int, batch: int, channels: int,
    sources: Ints, windows: int, taps: int, pixels: int,
) -> None:  # fmt: skip
    requantizer = read_requantizer(requantizer_fields, 0)
    for at in range(batch * windows):
        sample, window = divmod(at, windows)
        for i in range(0, channels, LANES):
            sums, n = splat(0), channels - i
            for tap in range(window * taps, (window + 1) * taps):
                if sources[tap] >= 0:
                    sums += convert(load(x, (sample * pixels + sources[tap]) * channels + i, n), np.int64) - zero
            store(y, at * channels + i, convert(shifted(sums * multipliers[window], requantizer), y), n)


@launches_stored("int_avg_pool")
def avg_pool(
    program: Program, x: Array, y: Array, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array,
    counted: Margins, **window: Any,
) -> None:  # fmt: skip
    layout = Layout.of(x.shape, Window(**window))
    constants = np.full(layout.windows, multiplier), group_requantizers(out, 1, np.array(1), shift)
    program.add(_avg_pool, x, y, *constants, grids[0].zero_point[0], len(x), x.shape[3], *layout)
