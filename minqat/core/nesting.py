"""Tuples within tuples, such as an LSTM's `(hiddens, (hidden, cell))`, as a flat list and back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

Nesting: TypeAlias = "tuple[Nesting, ...] | None"  # the same tuples, with None in place of each item


def flatten(nested: Any) -> tuple[list[Any], Nesting]:
    if not isinstance(nested, tuple | list):
        return [nested], None
    parts = [flatten(part) for part in nested]
    return [item for items, _ in parts for item in items], tuple(nesting for _, nesting in parts)


def nest(items: Iterable[Any], nesting: Nesting) -> Any:
    remaining: Iterator[Any] = iter(items)
    return next(remaining) if nesting is None else tuple(nest(remaining, part) for part in nesting)
