"""Amounts of memory, and the ways to split a batch that need less and less of it."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from minqat.core.errors import MinqatError


class Split(NamedTuple):
    """How a batch is run. Together these fix the order of every sum, and so the bits of a step."""

    micro_batch: int
    threads: int

    def smaller(self, batch: int) -> Split | None:
        """The next smaller equal micro-batches or, once they are single samples, fewer threads."""
        if self.micro_batch > 1:
            return Split(next(size for size in range(self.micro_batch - 1, 0, -1) if batch % size == 0), self.threads)
        return Split(1, min(batch, self.threads) // 2) if min(batch, self.threads) > 1 else None

    def advice(self, share: int, ranks: int) -> str:
        """A sentence for the user, if the next smaller micro-batch is under half of this. Each rank runs a `share`."""
        smaller = self.smaller(share)
        if smaller is None or smaller.micro_batch >= self.micro_batch // 2:
            return ""
        return (
            f" Micro-batches are equal, and no size between {smaller.micro_batch} and {self.micro_batch} divides "
            f"{share}. A batch size with more divisors, such as {ranks * 2 ** round(math.log2(share))}, may run faster."
        )


def parse_bytes(amount: int | str, name: str = "max_memory") -> int:
    """A number of bytes, or text such as 500MB or 1.5GiB."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?) *(?:([kmgt])(i?))?b?", str(amount).strip().lower())
    nbytes = round(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")) if match else 0
    if not nbytes:
        raise MinqatError(f"{name} must be an amount above zero, such as 500MB or 2GiB, not {amount!r}.")
    return nbytes


def spelled(nbytes: int) -> str:
    """Rounded up, so that what a message says is needed is enough."""
    power = min((len(str(nbytes)) - 1) // 3, 4)
    return f"{-(-nbytes * 10 // 1000**power) / 10:g}{('B', 'kB', 'MB', 'GB', 'TB')[power]}"
