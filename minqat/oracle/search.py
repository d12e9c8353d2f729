"""Finds the combination of choices and faults that best explains someone's outputs.

There are too many combinations to try. So the search walks downhill from the named dialects on a sample of the
rows, tries its answer on all of them, adds rows that it got wrong to the sample, and walks again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from minqat.core.op import Array
from minqat.oracle.choices import CHOICES
from minqat.oracle.counterexamples import differing
from minqat.oracle.dialects import Dialect
from minqat.oracle.layout import LAYOUTS, Columns, count_rows, pieces, take
from minqat.oracle.rules import predict

Picks: TypeAlias = dict[str, str]
_SAMPLE_ROWS, _SAMPLE_VALUES, _ROUNDS = 768, 2**12, 6
_LAST_BITS = 1 / 64  # the cost of a float that is wrong only in its last bits, where a plain miss costs 1
# When some rows stay unexplained, a departure from a named dialect is reported only on this much evidence.
_LEAST_ROWS, _LEAST_SHARE = 5, 0.75


@dataclass(frozen=True)
class Evidence:
    op: str
    inputs: Columns
    outputs: Columns

    def take(self, rows: Array) -> Evidence:
        return Evidence(self.op, take(self.inputs, rows), take(self.outputs, rows))

    def misses(self, picks: Picks) -> Array:
        """For each row, 0 if the picks give its outputs, and otherwise more the further off they are."""
        parts = pieces(self.inputs | self.outputs)
        return np.concatenate([self._misses(predict(self.op, piece, picks), piece) for piece in parts])

    @np.errstate(all="ignore")
    def _misses(self, predicted: Columns, seen: Columns) -> Array:
        total = np.zeros(count_rows(seen))
        for name in self.outputs:
            ours, theirs = predicted[name], seen[name]
            if ours.shape != theirs.shape:
                return total + 1
            wrong = ours != theirs
            if not wrong.any():
                continue
            if name in LAYOUTS[self.op].floats:
                wrong &= ~(np.isnan(theirs) & (np.isnan(ours) | ((ours == 0) & (name == "out_scale"))))
                cost = wrong * np.where(np.abs(ours - theirs) <= 1e-5 * np.abs(theirs), _LAST_BITS, 1)
            else:  # where we predict NaN, a cast could give anything
                cost = (wrong & ~np.isnan(ours)) * np.where(np.abs(ours - theirs) == 1, 0.5, 1)
            total += cost if cost.ndim == 1 else cost.max(1) + cost.mean(1)
        return total


def nearest(picks: Picks, known: Sequence[Dialect]) -> Dialect:
    return min(known, key=lambda dialect: _distance(picks, dialect))


def _distance(picks: Picks, dialect: Dialect) -> int:
    return sum(picks[name] != option for name, option in dialect.options)


def _faulty(op: str, picks: Picks) -> list[str]:
    return [name for name, option in picks.items() if CHOICES[op][name].is_fault(option)]


def mended(op: str, picks: Picks, known: Sequence[Dialect]) -> Picks:
    """The picks without their faults."""
    sound = nearest(picks, known).choices
    return picks | {name: sound[name] for name in _faulty(op, picks)}


def explain(evidence: Evidence, known: Sequence[Dialect]) -> Picks:
    """The simplest picks that explain every row, with no fault if that is possible. Failing that, the best supported.

    `known` is in order of how well each dialect does, best first.
    """
    for with_faults in (False, True):
        picks, misses = _Search(evidence, known, with_faults).run()
        if not misses.any():
            return picks
    return _supported(evidence, picks, known)


def rivals(evidence: Evidence, picks: Picks, known: Sequence[Dialect]) -> Iterator[str]:
    """Other faults that would explain every row just as well as one of these."""
    op, sound = evidence.op, mended(evidence.op, picks, known)
    search = _Search(evidence, known, with_faults=True)
    sample = evidence.take(search.first_sample(sound))
    named = {CHOICES[op][name].describe(picks[name]).partition(":")[0] for name in _faulty(op, picks)}
    for replaced in _faulty(op, picks):
        for name, choice in CHOICES[op].items():
            for option, text in choice.faults.items():
                other, kind = picks | {replaced: sound[replaced]} | {name: option}, text.partition(":")[0]
                if kind not in named and not sample.misses(other).any() and not evidence.misses(other).any():
                    named.add(kind)
                    yield text


class _Search:
    def __init__(self, evidence: Evidence, known: Sequence[Dialect], with_faults: bool) -> None:
        self.evidence, self.known, self.with_faults, self.choices = evidence, known, with_faults, CHOICES[evidence.op]
        self.size = min(_SAMPLE_ROWS, max(32, _SAMPLE_VALUES // next(iter(evidence.inputs.values()))[0].size))
        self.rng, fitted = np.random.default_rng(0), _fitted(evidence, with_faults)
        self.places = {(n, option): i for n, choice in self.choices.items() for i, option in enumerate(choice.options)}
        self.options = {
            name: [*(choice.options if with_faults else choice.sound), *fitted.get(name, [])]
            for name, choice in self.choices.items()
            if name != "format"  # the length of a block has settled that
        }

    def _some(self, rows: Array, count: int) -> Array:
        return rows if len(rows) <= count else self.rng.choice(rows, count, replace=False)

    def first_sample(self, picks: Picks) -> Array:
        misses = self.evidence.misses(picks)
        anywhere = self._some(np.arange(len(misses)), self.size)
        return np.union1d(anywhere, self._some(np.flatnonzero(misses), self.size // 4))

    def run(self) -> tuple[Picks, Array]:
        picks = self.known[0].choices
        sample = self.first_sample(picks)
        found: list[tuple[Picks, Array]] = []
        for _ in range(_ROUNDS):
            picks = self._descend(self.evidence.take(sample), picks)
            if any(picks == earlier for earlier, _ in found):
                break
            found.append((picks, misses := self.evidence.misses(picks)))
            unseen = np.setdiff1d(np.flatnonzero(misses), sample, assume_unique=True)
            # Once the sample cannot be explained, more rows can only show a fault that the first were too few for.
            hopeless = len(found) > 1 or not self.with_faults or picks == self.known[0].choices or misses.mean() > 0.5
            if not unseen.size or (misses[sample].any() and hopeless):
                break
            sample = np.union1d(sample, self._some(unseen, self.size // 4))
        return min(found, key=lambda each: each[1].sum())

    def _descend(self, sample: Evidence, picks: Picks) -> Picks:
        """Take the best move while one helps. Larger moves are tried only when the smaller ones fail."""

        def cost(picks: Picks) -> tuple[float, int, int, int, int]:
            places = [self.places.get(pick) for pick in picks.items()]
            departures = min(_distance(picks, dialect) for dialect in self.known)
            faults, fitted, lateness = len(_faulty(sample.op, picks)), places.count(None), sum(filter(None, places))
            return sample.misses(picks).sum(), faults, fitted, departures, lateness

        picks = min([picks, *(dialect.choices for dialect in self.known)], key=cost)
        while True:
            for moves in self._moves(sample, picks):
                best = min(itertools.chain([picks], moves), key=cost)
                if best != picks:
                    picks = best
                    break
            else:
                return picks

    def _moves(self, sample: Evidence, picks: Picks) -> Iterator[Iterator[Picks]]:
        singly = [[name] for name in self.options]
        starts = [mended(sample.op, picks, self.known), *(dialect.choices for dialect in self.known)]
        yield itertools.chain(self._changes(picks, singly), starts[:1])
        yield (move for start in starts if start != picks for move in self._changes(start, singly))
        wrong = np.flatnonzero(sample.misses(picks))
        if wrong.size:
            # A move that mends none of the rows that are wrong is dropped after a look at a few of them.
            few = sample.take(self._some(wrong, 32))
            before = few.misses(picks).sum()
            for groups in ([list(self.options)[:3]], list(itertools.combinations(self.options, 2))):
                yield (move for move in self._changes(picks, groups) if few.misses(move).sum() < before)

    def _changes(self, picks: Picks, groups: Sequence[Sequence[str]]) -> Iterator[Picks]:
        for names in groups:
            for options in itertools.product(*(self.options[name] for name in names)):
                if sum(picks[name] != option for name, option in zip(names, options)) >= min(2, len(names)):
                    yield picks | dict(zip(names, options))


def _fitted(evidence: Evidence, with_faults: bool) -> dict[str, list[str]]:
    """Options made of numbers in the outputs. One row could be chance, so each number must be in two."""

    def repeated(values: Array, value: float) -> bool:
        return int(np.count_nonzero(values == value)) > 1

    inputs, fitted = evidence.inputs, {}
    if evidence.op == "qparams":
        scales = evidence.outputs["out_scale"]
        usable = (scales > 0) & np.isfinite(scales)
        for name, values in (("floor", scales[usable]), ("empty", scales[usable & (inputs["min"] == inputs["max"])])):
            numbers = [*values[:1], *np.unique(values)[[0, -1]]] if values.size else []
            fitted[name] = list(dict.fromkeys(str(number) for number in numbers if repeated(values, number)))
    elif evidence.op in ("quantize", "requantize") and with_faults:
        grids, which = np.unique(inputs["qmin"] * 2**32 + (inputs["qmax"] + 2**31), return_inverse=True)
        bounds: dict[str, list[str]] = {"low": [], "high": []}
        for index, grid in enumerate(grids[:32].tolist()):
            codes, ends = evidence.outputs["out"][which == index], [grid >> 32, grid % 2**32 - 2**31]
            for name, seen, end in zip(bounds, (codes.min(), codes.max()), ends):
                if seen != end and repeated(codes, seen) and codes.min() < codes.max():
                    bounds[name].append(f"{seen:.0f} on {ends}")
        fitted = {name: [", ".join(parts)] for name, parts in bounds.items() if parts}
    return fitted


def _supported(evidence: Evidence, picks: Picks, known: Sequence[Dialect]) -> Picks:
    """Noise can be fitted too. Keep only those departures that get right most of the rows on which they act."""
    base, op = nearest(picks, known).choices, evidence.op
    pending = [name for name in picks if picks[name] != base[name]]
    while pending:
        name = pending.pop()
        without = picks | {name: base[name]}
        acts = np.concatenate(
            [differing(predict(op, p, picks), predict(op, p, without)) for p in pieces(evidence.inputs)]
        )
        rows = evidence.take(np.flatnonzero(acts))
        right = acts.any() and np.count_nonzero(rows.misses(picks) < np.minimum(rows.misses(without), 0.25))
        if right < max(_LEAST_ROWS, _LEAST_SHARE * acts.sum()):
            picks = without
            pending = [name for name in picks if picks[name] != base[name]]
    misses = evidence.misses(picks)
    helps = np.mean(misses < 0.25) >= _LEAST_SHARE and misses.sum() < evidence.misses(known[0].choices).sum()
    return picks if helps else known[0].choices
