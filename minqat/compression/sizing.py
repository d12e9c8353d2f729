"""Choose each weight's bits, for the best model whose file fits a size.

A weight's harm at 4 bits is measured. At other widths it is taken to follow the squared error of rounding, less what
compensation takes back, and harms are taken to add. The least sum within the size is then a knapsack problem.
"""

from __future__ import annotations

import functools
import glob
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minqat.compression.job import Job, Rounded
from minqat.compression.scoring import Facts
from minqat.compression.widths import BYTE, Overrides, Widths, small_ends
from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.quant.ptq.layers import Layer
from minqat.quant.recipe import matches
from minqat.runtime.memory import spelled

# The squared error of a normal weight, at the widths that a file packs. Those of 5 to 7 bits take a byte, as 8 do.
_NOISE = {2: 0.119, 3: 0.037, 4: 0.0115, BYTE: 7e-5}
_MOST_CHOICES = 4096  # that the search keeps, spread over the sizes
_COMPARED = 256  # samples
_TRIES = 4


class _Weight(NamedTuple):
    """Those of all the layers that share it."""

    names: list[str]
    size: int
    rows: int

    def nbytes(self, bits: int) -> int:
        """About what it takes in the file, with its zero points."""
        stored = bits if bits in _NOISE else -(-bits // BYTE) * BYTE
        return self.size * stored // BYTE + (self.rows + 100) * len(self.names) * (bits < BYTE)


def _weights(layers: Sequence[Layer], given: Overrides) -> list[_Weight]:
    """Those whose bits the user has left open."""
    by_twin: dict[object, _Weight] = {}
    for layer in layers:
        if not any("weight_bits" in bits and matches(layer.name, pattern) for pattern, bits in given.items()):
            new = _Weight([], layer.weight.size, layer.weight.size // layer.weight.shape[-1])
            by_twin.setdefault(layer.twin, new).names.append(layer.name)
    return list(by_twin.values())


def least_harm(sizes: Array, harms: Array, room: float) -> list[int]:
    """A column for each row of the two tables, with the least harm that fits, or else the least size."""
    spent, harm, chosen = np.zeros(1), np.zeros(1), np.zeros((1, 0), int)
    for own_sizes, own_harms in zip(sizes, harms):
        spent, harm = np.add.outer(spent, own_sizes).ravel(), np.add.outer(harm, own_harms).ravel()
        order = np.lexsort((harm, spent))
        front = order[np.diff(np.minimum.accumulate(harm[order]), prepend=np.inf) < 0]  # none is beaten on both counts
        front = front[np.unique(np.linspace(0, len(front) - 1, _MOST_CHOICES).astype(int))]
        earlier, column = np.divmod(front, len(own_sizes))
        spent, harm, chosen = spent[front], harm[front], np.column_stack([chosen[earlier], column])
    return chosen[max(int(np.searchsorted(spent, room, "right")) - 1, 0)].tolist()


class Search:
    """`tried` has the size and the score of each model that was built on the way."""

    def __init__(self, job: Job, widths: Widths, layers: Sequence[Layer], limit: int) -> None:
        self._job, self._widths, self._limit = job, widths, limit
        self._room = limit - (64 + limit // 1000 if job.trains else 0)  # training changes the digits of the scales
        self._weights, self._ends = _weights(layers, widths.overrides), small_ends(layers)
        self._options = [*(bits for bits in _NOISE if bits < widths.weights), widths.weights]
        self.tried: list[Facts] = []
        self._best: tuple[tuple[bool, float], Rounded, Facts] | None = None
        self._left: dict[str, float] = {}
        self._rest = 0  # the bytes of all but the open weights, as last seen

    def _single(self, bits: int) -> list[int]:
        """As `compress` has them at that width."""
        return [max(bits, BYTE) if glob.escape(each.names[0]) in self._ends else bits for each in self._weights]

    def _nbytes(self, choice: Sequence[int]) -> int:
        return self._rest + sum(weight.nbytes(bits) for weight, bits in zip(self._weights, choice))

    def _try(self, choice: Sequence[int], label: str) -> int:
        """Its size. It is kept if it fits and is the nearest to float so far, on samples that do not score it."""
        job, listed = self._job, zip(self._weights, choice)
        overrides = {glob.escape(name): {"weight_bits": bits} for weight, bits in listed for name in weight.names}
        rounded = job.rounded(self._widths.after(overrides))
        converted = job.converted(rounded.model)
        nbytes, self._left = converted.nbytes, rounded.left or self._left
        self._rest += nbytes - self._nbytes(choice)
        score = job.score(converted, job.scoring).facts(converted.network.output_names)
        self.tried.append(facts := {"weights": label, "bytes": nbytes, "score": score, "chosen": False})
        if nbytes <= self._limit:
            error = nbytes > self._room, job.distance(rounded.model, converted, job.fitting[-_COMPARED:])
            if self._best is None or error < self._best[0]:
                self._best = error, rounded, facts
        return nbytes

    @functools.cached_property
    def _harms(self) -> dict[str, float]:
        return self._job.harms(self._job.prepared(self._widths._replace(weights=4)), to_logits=True)

    def _mixed(self, room: int) -> list[int]:
        known = [self._harms[name] for each in self._weights for name in each.names if name in self._harms]
        typical = statistics.median(known or [1])  # for a recurrent weight, whose harm is not measured
        harms = [sum(self._harms.get(n, typical) * self._left.get(n, 1) for n in each.names) for each in self._weights]
        noises = [_NOISE.get(bits, _NOISE[BYTE] * 4.0 ** (BYTE - bits)) for bits in self._options]
        sizes = np.array([[each.nbytes(bits) for bits in self._options] for each in self._weights])
        return [self._options[at] for at in least_harm(sizes, np.outer(harms, noises), room - self._rest)]

    def _has_room(self) -> bool:
        return any(each["bytes"] <= self._room for each in self.tried)

    def best(self) -> Rounded:
        """The better of the widest single width that fits, and of a mixture."""
        seen: list[list[int]] = []
        for bits in reversed(self._options):  # those that are a little too large show what is given up
            choice = self._single(bits)
            if not seen or (not self._has_room() and choice not in seen and self._nbytes(choice) <= 1.3 * self._limit):
                seen.append(choice)
                self._try(choice, f"{bits} bits")
        least = [min(self._options, key=each.nbytes) for each in self._weights]
        if not self._has_room() and least not in seen:
            seen.append(least)
            self._try(least, "the smallest")
        if not self._best:
            smallest = min(each["bytes"] for each in self.tried)
            raise MinqatError(
                f"No model fits in {self._limit:,} bytes. The smallest has {smallest:,}, so allow {spelled(smallest)}."
            )
        room, tries = self._room, _TRIES if self.tried[0]["bytes"] > self._room else 0
        for _ in range(tries):  # each corrects the estimate of the bytes that are not weights
            if (choice := self._mixed(room)) in seen or self._try(choice, "mixed") <= self._room:
                break
            seen.append(choice)
            room -= 32
        _, rounded, facts = self._best
        facts["chosen"] = True
        return rounded
