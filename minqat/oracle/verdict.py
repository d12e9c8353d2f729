"""What the rows say: the dialects that match, or else the best explanation and a failing row worked by hand."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.oracle import search
from minqat.oracle.counterexamples import separating_input, simplest, written
from minqat.oracle.dialects import Dialect, dialects
from minqat.oracle.layout import LAYOUTS, Columns, as_stored, count_rows, take
from minqat.oracle.rational import digits
from minqat.oracle.rules import predict
from minqat.oracle.search import Evidence


@dataclass(frozen=True)
class FailingRow:
    """`row` counts from 1. `steps` works it by the rule of `dialect`, which gives `expected`."""

    row: int
    inputs: Columns
    outputs: Columns
    dialect: str
    expected: Columns
    steps: tuple[str, ...]
    remarks: tuple[str, ...]


@dataclass(frozen=True)
class Verdict:
    """It is true if a named dialect matches: the one asked for, if one was. Print it to read the report."""

    op: str
    rows: int
    agreement: dict[str, int]  # the rows that each named dialect gets right
    asked: str | None
    explanation: Dialect  # the arithmetic that fits best
    rows_explained: int
    based_on: str  # the named dialect that is nearest to the explanation
    differences: list[str]  # from that dialect, other than faults
    failing: FailingRow | None
    notes: list[str]

    @property
    def matches(self) -> list[str]:
        return [name for name, rows in self.agreement.items() if rows == self.rows]

    @property
    def faults(self) -> list[str]:
        return self.explanation.faults

    @property
    def explained(self) -> bool:
        return self.rows_explained == self.rows

    @property
    def passed(self) -> bool:
        return self.asked in self.matches if self.asked else bool(self.matches)

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> dict[str, Any]:
        names = ["op", "rows", "passed", "matches", "faults", "explained", "rows_explained", "based_on", "differences"]
        summary = {name: getattr(self, name) for name in (*names, "asked", "agreement", "notes")}
        failing = self.failing and dataclasses.asdict(self.failing)
        for name in ("inputs", "outputs", "expected"):
            if failing:
                failing[name] = {column: _plain(value.tolist()) for column, value in failing[name].items()}
        return summary | {"choices": self.explanation.choices, "failing_row": failing}

    def __str__(self) -> str:
        width = max(map(len, self.agreement))
        table = [f"  {name:{width}}  {rows:>{len(f'{self.rows:,}')},}" for name, rows in self.agreement.items()]
        parts = [[f"{self.op}: of {_rows(self.rows)}, each dialect agrees with", *table], self._finding()]
        if self.failing:
            parts.append(_worked(self.failing))
        return "\n\n".join("\n".join(lines) for lines in (*parts, self.notes) if lines)

    def _finding(self) -> list[str]:
        if self.matches:
            other = "" if self.passed else f" It does not match {self.asked}."
            return [f"Matches {' and '.join(self.matches)}.{other}"]
        listed = [f"  - fault: {text}" for text in self.faults] + [f"  - choice: {text}" for text in self.differences]
        best = f"{self.based_on}, but for these:" if listed else f"{self.based_on}."
        if self.explained:
            kind = "" if self.faults else " No fault was found: the arithmetic is sound, but it is no library's."
            return [f"No named dialect matches.{kind}", f"All {_rows(self.rows)} are explained by {best}", *listed]
        left = self.rows - self.rows_explained
        return [
            f"No named dialect matches, and the result is unexplained: no known choice or fault fits {_rows(left)}.",
            f"The best explanation covers {self.rows_explained:,} of {_rows(self.rows)}. It is {best}",
            *listed,
        ]


def _rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    return [*map(_plain, value)] if isinstance(value, list) else value if np.isfinite(value) else str(value)


def _worked(failing: FailingRow) -> list[str]:
    return [
        f"The simplest failing row is row {failing.row}: {written(failing.inputs)}",
        f"By the rule of {failing.dialect}:",
        *(f"  {step}" for step in failing.steps),
        f"That gives {written(failing.expected)}",
        f"You have   {written(failing.outputs)}",
        *failing.remarks,
    ]


def judge(evidence: Evidence, asked: Dialect | None) -> Verdict:
    op, rows = evidence.op, count_rows(evidence.inputs)
    known = list(dict.fromkeys([*dialects(op), *([asked] if asked else [])]))
    # A block of another length is another format, and no row of it can agree.
    first = take(evidence.inputs, slice(1))
    possible = [each for each in known if _same_shapes(predict(op, first, each.choices), evidence.outputs)]
    agreement = {
        e.name: rows - int(np.count_nonzero(evidence.misses(e.choices))) if e in possible else 0 for e in known
    }
    possible.sort(key=lambda each: (-agreement[each.name], each != asked))
    matches = [each for each in possible if agreement[each.name] == rows]
    if matches:
        base = best = matches[0]
        notes, explained = list(_ambiguities(matches)), rows
        failing = None if asked is None or asked in matches else _failing(evidence, asked, best)
    else:
        picks = search.explain(evidence, possible)
        base, misses = search.nearest(picks, possible), evidence.misses(picks)
        best, explained = base.changed(picks), rows - int(np.count_nonzero(misses))
        sound = base.changed(search.mended(op, picks, possible))
        rule = sound if best.faults or misses.any() else asked or base
        failing = _failing(evidence, rule, best)
        notes = list(_doubts(evidence, best, misses, possible))
    changed = [name for name, option in best.options if option != base.choices[name]]
    differences = [text for text in map(best.describe, changed) if text not in best.faults]
    wanted = asked.name if asked else None
    return Verdict(op, rows, agreement, wanted, best, explained, base.name, differences, failing, notes)


def _same_shapes(ours: Columns, theirs: Columns) -> bool:
    return all(ours[name].shape[1:] == column.shape[1:] for name, column in theirs.items())


def _ambiguities(matches: Sequence[Dialect]) -> Iterator[str]:
    for first, second in itertools.combinations(matches, 2):
        row = separating_input(first, second)
        hint = f" This row would: {written(row)}" if row else ""
        yield f"These rows cannot tell {first.name} from {second.name}.{hint}"


def _doubts(evidence: Evidence, best: Dialect, misses: Array, known: Sequence[Dialect]) -> Iterator[str]:
    if not misses.any():
        for rival in itertools.islice(search.rivals(evidence, best.choices, known), 3):
            yield f"These rows would be explained as well by another fault: {rival}."
        return
    wrong = evidence.take(np.flatnonzero(misses)[:10_000])
    predicted = predict(evidence.op, wrong.inputs, best.choices)
    for name, column in wrong.outputs.items():
        if np.all(evidence.outputs[name] == column.flat[0]) and len(misses) > 1:
            yield f"Every {name} is {column.flat[0]:g}. Was the column filled in?"
        elif evidence.op not in ("block", "ste"):
            with np.errstate(all="ignore"):
                gaps, is_float = np.abs(predicted[name] - column), name in LAYOUTS[evidence.op].floats
                close = np.all(gaps <= (1e-5 * np.abs(column) if is_float else 1)) and gaps.any()
            if close and len(misses) > 1 and np.count_nonzero(misses) <= 10_000:
                how = "only in its last digits" if is_float else "by 1"
                yield f"Where {name} is unexplained, it is off {how}."


def _failing(evidence: Evidence, rule: Dialect, best: Dialect) -> FailingRow:
    """The simplest row that `rule` gets wrong.

    A row shows most if the best explanation gets it right, and if it is not the special case of an empty range.
    """
    wrong, rows = evidence.misses(rule.choices) > 0, evidence.inputs
    for telling in (evidence.misses(best.choices) == 0, rows["min"] < rows["max"] if "min" in rows else True):
        wrong = wrong & telling if np.any(wrong & telling) else wrong
    index = simplest(rows, np.flatnonzero(wrong))
    one = evidence.take(np.array([index]))
    inputs = {name: column[0] for name, column in one.inputs.items()}
    outputs = {name: column[0] for name, column in one.outputs.items()}
    expected = {
        name: column[0] for name, column in as_stored(rule.op, predict(rule.op, one.inputs, rule.choices)).items()
    }
    if rule.faults:  # the caller asked for a faulty dialect, which the exact reference does not speak
        return FailingRow(index + 1, inputs, outputs, rule.name, expected, (), ())
    worked = rule.exact(**inputs)
    own, remarks = worked.distance(), []
    for name, distance in worked.distance(**outputs).items():
        real = "x itself" if rule.op == "block" else digits(worked.real[name])
        gaps = f"{digits(distance)} from yours and {digits(own[name])} from the rule's"
        remarks.append(f"In real numbers {name} is {real}, which is {gaps}.")
    if rule.op == "block":  # the restored values follow from the bytes, unless they are all that is wrong
        shown = "restored" if np.array_equal(outputs["out"], expected["out"]) else "out"
        outputs, expected = {shown: outputs[shown]}, {shown: expected[shown]}
    return FailingRow(index + 1, inputs, outputs, rule.name, expected, worked.steps, tuple(remarks))
