"""A Parquet file, or a folder of them, with the time zones that its writer recorded."""

from __future__ import annotations

import base64
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from minqat.core.errors import MinqatError
from minqat.io import duckdb, flatbuffers

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

SUFFIXES = (".parquet", ".pq")
_TIMESTAMP = 10  # in the union of types of Arrow's Schema.fbs


def read_parquet(database: DuckDBPyConnection, path: Path) -> tuple[DuckDBPyRelation, dict[str, str]]:
    """The rows, and the zone of each column that has one. Subfolders such as `shop=3` add a column."""
    files = _parts(path) if path.is_dir() else [path]
    partitioned = any("=" in str(file.relative_to(path).parent) for file in files)
    names = [duckdb.literal(duckdb.exact_path(file)) for file in files]
    options = f"union_by_name = true, hive_partitioning = {partitioned}, hive_types_autocast = false"
    schemas = database.sql(f"SELECT value FROM parquet_kv_metadata({names[0]}) WHERE key = 'ARROW:schema'").fetchall()
    return database.sql(f"FROM read_parquet([{', '.join(names)}], {options})"), _zones(schemas[0][0]) if schemas else {}


def _parts(folder: Path) -> list[Path]:
    """In the order of their numbers, which is the order of the rows. Writers keep their own files under . and _."""
    files = [
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in SUFFIXES and file.is_file()
        if not any(part.startswith((".", "_")) for part in file.relative_to(folder).parts)
    ]
    if not files:
        raise MinqatError(f"{folder} is a folder, and holds no Parquet file. Name a table in it.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _zones(schema: bytes) -> dict[str, str]:
    """Parquet itself has only UTC. pandas, Polars and Arrow add their schema, as a message of Arrow's."""
    with suppress(ValueError, struct.error):
        message = flatbuffers.Table.root(base64.b64decode(schema)[8:])  # after a marker and a length
        fields = header.tables(1) if (header := message.table(2)) else []
        types = {field.text(0): field.table(3) for field in fields if field.number(2, "B") == _TIMESTAMP}
        return {name: kind.text(1) for name, kind in types.items() if kind and kind.text(1)}
    return {}
