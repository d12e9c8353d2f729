"""Finding what a module holds: in its attributes, and in the lists, tuples and dicts among them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def joined(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def held_by(owner: object, kinds: type | tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    """Each object of these kinds, in order, with a name such as "blocks.0"."""
    searched = kinds, list, tuple, dict
    pending = [entry for entry in reversed(vars(owner).items()) if isinstance(entry[1], searched)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, kinds):
            yield name, value
        else:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(joined(name, key), item) for key, item in items if isinstance(item, searched)][::-1]
