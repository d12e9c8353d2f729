"""Reading FlatBuffers tables. A field is named by its position in the schema."""

from __future__ import annotations

import struct
from typing import NamedTuple


class Table(NamedTuple):
    """A damaged buffer raises `struct.error`."""

    buffer: bytes
    position: int

    @classmethod
    def root(cls, buffer: bytes) -> Table:
        return cls(buffer, struct.unpack_from("<I", buffer)[0])

    def _read(self, kind: str, position: int) -> int:
        return struct.unpack_from(f"<{kind}", self.buffer, position)[0]

    def _field(self, field: int) -> int | None:
        """Where a field's value lies, unless it has its default."""
        vtable, entry = self.position - self._read("i", self.position), 4 + 2 * field
        offset = self._read("H", vtable + entry) if entry < self._read("H", vtable) else 0
        return self.position + offset if offset else None

    def _follow(self, position: int) -> int:
        return position + self._read("I", position)

    def number(self, field: int, kind: str) -> int:
        """`kind` is a format character of `struct`."""
        return 0 if (position := self._field(field)) is None else self._read(kind, position)

    def table(self, field: int) -> Table | None:
        return None if (position := self._field(field)) is None else Table(self.buffer, self._follow(position))

    def _vector(self, field: int, width: int) -> range:
        if (position := self._field(field)) is None:
            return range(0)
        start = self._follow(position) + 4
        return range(start, start + width * self._read("I", start - 4), width)

    def text(self, field: int) -> str:
        span = self._vector(field, 1)
        return self.buffer[span.start : span.stop].decode(errors="replace")

    def tables(self, field: int) -> list[Table]:
        return [Table(self.buffer, self._follow(position)) for position in self._vector(field, 4)]
