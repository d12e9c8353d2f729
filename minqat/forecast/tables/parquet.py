"""A Parquet file, or a folder of them, with the time zones that its writer recorded."""

from __future__ import annotations

import base64
import logging
import os
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from minqat.core.errors import MinqatError
from minqat.io import duckdb, flatbuffers

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

log = logging.getLogger("minqat")

SUFFIXES = (".parquet", ".pq")
_TIMESTAMP = 10  # in the union of types of Arrow's Schema.fbs


def read_parquet(database: DuckDBPyConnection, path: Path) -> tuple[DuckDBPyRelation, dict[str, str]]:
    """The rows, and the zone of each column that has one. Subfolders such as `shop=3` add a column."""
    files = _parts(path) if path.is_dir() else [path]
    partitioned = any("=" in str(file.relative_to(path).parent) for file in files)
    names = [duckdb.literal(duckdb.exact_path(file)) for file in files]
    options = f"union_by_name = true, hive_partitioning = {partitioned}, hive_types_autocast = false"
    listed = f"[{', '.join(names)}]"
    having = f"SELECT name, count(DISTINCT file_name) FROM parquet_schema({listed}) WHERE type NOT NULL GROUP BY name"
    for name, count in database.sql(having + " ORDER BY name").fetchall():
        if count < len(files):
            log.warning("Only %d of the %d files in %s have column %r.", count, len(files), path, name)
        if partitioned and any(part.startswith(f"{name}=") for part in path.absolute().parts):
            raise MinqatError(f"A folder on the way to {path} is named {name}=..., which would replace that column.")
    schemas = database.sql(f"SELECT DISTINCT value FROM parquet_kv_metadata({listed}) WHERE key = 'ARROW:schema'")
    zones: dict[str, str] = {}
    for name, zone in sorted({pair for (schema,) in schemas.fetchall() for pair in _zones(schema).items()}):
        if zones.setdefault(name, zone) != zone:
            log.warning("The files in %s have %r in %s and in %s. The first counts.", path, name, zones[name], zone)
    return database.sql(f"FROM read_parquet({listed}, {options})"), zones


def _parts(folder: Path) -> list[Path]:
    """In the order of their numbers, which is the order of the rows. Writers keep their own files under . and _."""
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        files += [Path(parent, name) for name in names if not name.startswith((".", "_"))]
    if not (files := list(filter(_is_parquet, files))):
        raise MinqatError(f"{folder} is a folder, and holds no Parquet file. Name a table in it.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def _is_parquet(file: Path) -> bool:
    """Hive gives its parts no suffix. One that cannot be opened is left for DuckDB to report."""
    if file.suffix.lower() in SUFFIXES or not file.is_file():
        return file.suffix.lower() in SUFFIXES
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(4) == b"PAR1"
    return True


def _zones(schema: bytes) -> dict[str, str]:
    """Parquet itself has only UTC. pandas, Polars and Arrow add their schema, as a message of Arrow's."""
    with suppress(ValueError, struct.error):
        message = flatbuffers.Table.root(base64.b64decode(schema)[8:])  # after a marker and a length
        fields = header.tables(1) if (header := message.table(2)) else []
        types = {field.text(0): field.table(3) for field in fields if field.number(2, "B") == _TIMESTAMP}
        return {name: kind.text(1) for name, kind in types.items() if kind and kind.text(1)}
    return {}
