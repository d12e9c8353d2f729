"""Plan a network's RAM ahead of time: the order in which the parts of its layers run, and where every value lies.

A part runs only once a later one needs it, so a large value never exists whole. It lives in a *ring* that holds just
the lines that are still to be read. Rings and scratch arrays that are never in use at the same time share memory.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.op import Array
from minqat.export.c.program import Program
from minqat.export.c.tasks import TASKS, Lines, Pace, Read, Task, dtype_of, nbytes_of, runs
from minqat.export.c.text import block, loop
from minqat.integer.network import Layer
from minqat.integer.steps import Step, Steps, Value
from minqat.ops.common import require

_ALIGNMENT = 8
_MOST_PARTS = 50_000  # in a finer plan than one part for each layer
_PACES = [
    Pace(1, math.inf, 8192),
    Pace(64, 65536, 8192),
    *(Pace(lines, 5000, tile) for lines, tile in ((12, 4096), (6, 4096), (3, 2048), (1, 3072))),
    *(Pace(lines, 1300, 3072) for lines in (6, 1)),
    Pace(1, 400, 1024),
]
_CALL = 40  # instructions to start a part, roughly


@dataclasses.dataclass(eq=False)
class Buffer:
    dtype: np.dtype[Any]
    size: int  # in values. It is less than its value's where it is a ring
    live: int = 0  # a bit for each part in the order, set if it holds something that is needed then
    offset: int = 0  # in bytes

    @property
    def nbytes(self) -> int:
        return -(-self.size * self.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


@runs("load")
class Load(Task):
    """Brings in an input of bytes, which a caller may give as int8 or as int16."""

    def plan(self) -> None:
        self.cut(1)

    def write(self, c: Program) -> Lines:
        size, source = self.out.size // self.count, f"inputs->arrays[{c.schedule.inputs.index(self.out)}]"
        narrowing = loop("i", size, ["y[i] = (int8_t)x[i];"], "MQ_EACH")
        return [
            *self.pointers(c),
            *block("if (inputs->are_bytes)", [f"memcpy(y, (const int8_t *){source} + part * {size}, {size});"]),
            *block("else", [f"const int16_t *const x = (const int16_t *){source} + part * {size};", *narrowing]),
        ]


def _bits(starts: ArrayLike, ends: ArrayLike, length: int) -> int:
    """A number with the bits set from each start to its end, both included."""
    changes = np.bincount(starts, minlength=length + 2) - np.bincount(np.add(ends, 1), minlength=length + 2)
    return int.from_bytes(np.packbits(changes.cumsum() > 0, bitorder="little").tobytes(), "little")


def _needed(steps: Sequence[Step], outputs: Iterable[Value]) -> list[Step]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if wanted.intersection(step.outputs):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def paces_for(steps: Sequence[Step], pace: Pace) -> dict[Step, Pace]:
    """A layer runs in one part if its values are small, and so are all those before it, or else all those after it.

    Any other would make a large value wait whole, however small it is itself.
    """
    whole = set[Step]()
    for ordered, forwards in ((steps, True), (steps[::-1], False)):
        tainted = set[Value]()  # that a large value leads to or, going backwards, that lead to one
        for step in ordered:
            inputs = [value for value in step.inputs if value]
            reached, leaving = (inputs, step.outputs) if forwards else (step.outputs, inputs)
            if tainted.intersection(reached) or max(map(nbytes_of, (*inputs, *step.outputs))) > pace.whole_bytes:
                tainted.update(leaving)
            else:
                whole.add(step)
    return {step: pace._replace(lines=2**31) if step in whole else pace for step in steps}


class Schedule:
    def __init__(self, steps: Steps, pace: Pace) -> None:
        self.inputs, self.outputs = steps.inputs, steps.outputs
        self.source: dict[Value, Value] = {}  # of each reshape's result
        self.constants: dict[Value, Array] = {}
        loads = [
            Step(Layer("load", f"input.{number}", (), (), {}), [], [x])
            for number, x in enumerate(steps.inputs)
            if dtype_of(x) == np.int8
        ]
        self.tasks: list[Task] = []
        for step, own in paces_for(_needed([*loads, *steps.steps], steps.outputs), pace).items():
            if step.layer.op == "reshape":
                self.source[step.out] = self.root(step.inputs[0])
            elif step.layer.op == "constant":
                self.constants[step.out] = step["codes"]
            else:
                require(
                    step.layer.op in TASKS, f"Cannot export {step.layer.name} to C: {step.layer.op!r} has no C form."
                )
                self.tasks.append(TASKS[step.layer.op](step, own))
        self._maker = {value: task for task in self.tasks for value in task.step.outputs}
        self._readers: dict[Value, list[tuple[Task, Read]]] = defaultdict(list)
        for task in self.tasks:
            for read in task.reads:
                self._readers[self.root(read.value)].append((task, read))

    def root(self, value: Value) -> Value:
        return self.source.get(value, value)

    def finish(self) -> Schedule:
        self._put_in_order()
        self.tasks = [task for task in self.tasks if self._times[task]]
        self.buffers: dict[Value | tuple[Task, str], Buffer] = {}
        self._size_rings()
        for task in self.tasks:
            times = self._times[task]
            for arrays, ends in ((task.scratch, times), (task.state, times[-1:] * len(times))):
                for name, (dtype, size) in arrays.items():
                    self.buffers[task, name] = Buffer(np.dtype(dtype), size, _bits(times, ends, len(self.order)))
        self.counters = Buffer(
            np.dtype(np.uint16), sum(task.count > 1 for task in self.tasks), 2 ** len(self.order) - 1
        )
        self._place()
        self.cost = _CALL * len(self.order) + sum(task.repeated for task in self.tasks)
        return self

    # The order.

    def _blocker(self, task: Task) -> Task | None:
        """A task that has yet to make something which this one's next part reads."""
        for read in task.reads:
            value = self.root(read.value)
            if maker := self._maker.get(value):
                done = len(self._times[maker])
                made = value.size * done // maker.count if value not in maker.at_end or done == maker.count else 0
                if (span := read.span(len(self._times[task]))) and span.stop * read.size > made:
                    return maker
        return None

    def _run(self, first: Task) -> None:
        """Run a part. Then let any reader go on that makes the data no larger, so that it need not be kept."""
        pending = [first]
        while pending:
            task = pending.pop()
            if len(self._times[task]) < task.count and not self._blocker(task):
                self._times[task].append(len(self.order))
                self.order.append(task)
                pending += [task] * (task is not first)
                for value in task.step.outputs:
                    pending += [each for each, _ in self._readers[value] if nbytes_of(each.out) <= nbytes_of(value)]

    def _put_in_order(self) -> None:
        self.order: list[Task] = []
        self._times: dict[Task, list[int]] = {task: [] for task in self.tasks}
        wanted = [task for value in self.outputs if (task := self._maker.get(self.root(value)))]
        while wanted := [task for task in wanted if len(self._times[task]) < task.count]:
            chain = [min(wanted, key=lambda task: len(self._times[task]) / task.count)]
            done = [len(self._times[chain[0]])]  # so that a part which has run meanwhile is not asked for again
            while chain:
                if len(self._times[chain[-1]]) > done[-1]:
                    del chain[-1], done[-1]
                elif blocker := self._blocker(chain[-1]):
                    chain.append(blocker)
                    done.append(len(self._times[blocker]))
                else:
                    self._run(chain[-1])

    # The memory.

    def _overwritten(self, task: Task) -> Value | None:
        """An input that nothing else reads, and that is as large as the result."""
        for read in task.reads if task.may_overwrite else ():
            value = self.root(read.value)
            fits = (value.size, dtype_of(value)) == (task.out.size, dtype_of(task.out))
            is_own = all(each is task for each, _ in self._readers[value]) and value not in map(self.root, self.outputs)
            if fits and is_own and value in self._maker:
                return value
        return None

    def _size_rings(self) -> None:
        sharing: dict[Value, list[Value]] = {}  # each value, and all that lie where it does, from the first made
        for task in self.tasks:
            before = self._overwritten(task)
            for value in task.step.outputs:
                sharing[value] = sharing[before] if before else []
                sharing[value].append(value)
        for value, group in sharing.items():
            self.buffers[value] = self._ring(group) if value is group[0] else self.buffers[group[0]]

    def _ring(self, values: Sequence[Value]) -> Buffer:
        first, maker, end = values[0], self._maker[values[0]], len(self.order)
        written = np.array(self._times[maker][-1:] if first in maker.at_end else self._times[maker])
        size = first.size if first in maker.at_end else first.size // maker.count
        unit, stops = size, size * np.arange(1, len(written) + 1)
        # (when, the first value that is read). A part counts as reading what it writes.
        uses = [*zip(written.tolist(), (stops - size).tolist())]
        uses += [(end, 0) for value in self.outputs if self.root(value) in values]
        for task, read in (each for value in values for each in self._readers[value]):
            spans = [(time, read.span(part)) for part, time in enumerate(self._times[task])]
            uses += [(time, span.start * read.size) for time, span in spans if span]
            unit = math.lcm(unit, read.size)  # so that no piece runs over the ring's end
        times, starts = np.array(sorted(uses)).T
        oldest = np.minimum.accumulate(starts[::-1])[::-1]  # that is still to be read
        held = int((stops - oldest[np.searchsorted(times, written)]).max())
        live = _bits(written, times[np.searchsorted(oldest, stops) - 1], end)
        return Buffer(dtype_of(first), min(-(-held // unit) * unit, first.size), live)

    def _place(self) -> None:
        """Largest first, each at the lowest address that is free whenever it is in use."""
        placed: list[Buffer] = []
        for buffer in sorted(dict.fromkeys([self.counters, *self.buffers.values()]), key=lambda each: -each.nbytes):
            for other in sorted((each for each in placed if each.live & buffer.live), key=lambda each: each.offset):
                if other.offset < buffer.offset + buffer.nbytes:
                    buffer.offset = max(buffer.offset, other.offset + other.nbytes)
            placed.append(buffer)
        self.nbytes = max(_ALIGNMENT, *(each.offset + each.nbytes for each in placed))

    def peak(self) -> Task | None:
        """The task that runs when the most memory is in use."""
        length, used = len(self.order), np.zeros(len(self.order), np.int64)
        for buffer in set(self.buffers.values()):
            live = np.frombuffer(buffer.live.to_bytes(length // 8 + 1, "little"), np.uint8)
            used += np.unpackbits(live, count=length, bitorder="little") * np.int64(buffer.nbytes)
        return self.order[used.argmax()] if length else None


def best_schedule(steps: Steps) -> Schedule:
    """The fastest plan that takes little more memory than the smallest does."""
    drafts = (Schedule(steps, pace) for pace in _PACES)
    distinct = {tuple((each.count, *each.scratch.values()) for each in draft.tasks): draft for draft in drafts}
    plans = [draft.finish() for draft in distinct.values() if sum(each.count for each in draft.tasks) <= _MOST_PARTS]
    least = min(plan.nbytes for plan in plans)
    allowed = least + max(least // 2, 8192)
    return min((plan for plan in plans if plan.nbytes <= allowed), key=lambda plan: (plan.cost, plan.nbytes))
