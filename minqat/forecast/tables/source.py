"""Open a text file, a Parquet file or a data frame in DuckDB, and find the names of its columns."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minqat.core.errors import MinqatError
from minqat.forecast.tables.columns import Columns, folded
from minqat.io import duckdb

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

Data = Any  # a path, a data frame, or a dict of arrays

_HEADER_WITHIN = 1000  # rows
_COMMENT = r"^#+(\s+\D|$)"  # "#2" may be the name of a shop, and "#N/A" a value


class Source(NamedTuple):
    rows: DuckDBPyRelation
    names: list[str]  # of its columns, up to the last one that has a name


def is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def open_source(database: DuckDBPyConnection, data: Data, columns: Columns, scratch: Path) -> Source:
    if not is_path(data):
        database.register("frame", _plain_frame(data))
        rows = database.table("frame")
    elif Path(data).suffix.lower() in (".parquet", ".pq"):
        rows = database.read_parquet(duckdb.exact_path(data), hive_partitioning=False)
    else:
        _copy_as_utf8(data, columns.encoding, copy := scratch / "table.csv")
        return _below_header(_all_rows(database, copy, columns.separator), columns)
    return Source(rows, rows.columns)


def _plain_frame(data: Data) -> Any:
    if isinstance(data, Mapping):
        arrays = {str(name): np.asarray(values) for name, values in data.items()}
        shapes = {name: values.shape for name, values in arrays.items()}
        if len(set(shapes.values())) != 1 or any(len(shape) != 1 for shape in shapes.values()):
            raise MinqatError(f"The columns must be flat and of one length, but their shapes are {shapes}.")
        return {name: x.astype("datetime64[us]") if x.dtype.kind == "M" else x for name, x in arrays.items()}
    if hasattr(data, "reset_index"):  # pandas, which often keeps the time in its index
        if any(data.index.names) or data.index.dtype.kind in "MO" or data.ndim == 1:
            copies = [name for name in data.index.names if data.ndim == 2 and name in data.columns]
            data = data.drop(columns=copies).reset_index()
        # DuckDB knows no periods, and would forget a time zone.
        return data.astype(
            {name: str for name, kind in data.dtypes.items() if hasattr(kind, "tz") or hasattr(kind, "freq")}
        )
    if not hasattr(data, "__arrow_c_stream__"):
        raise MinqatError(f"The table must be a path, a data frame or a dict of columns, not a {type(data).__name__}.")
    return data


def _copy_as_utf8(path: Data, encoding: str, copy: Path) -> None:
    """DuckDB alone knows three encodings, and one kind of line end in a file."""
    try:
        with Path(path).open(encoding=encoding) as text, copy.open("w", encoding="utf-8", newline="") as target:
            shutil.copyfileobj(text, target)
    except FileNotFoundError:
        raise MinqatError(f"There is no file {path}.") from None
    except OSError as error:
        raise MinqatError(f"Cannot read {path} into the temporary folder: {error.strerror}.") from None
    except LookupError:
        raise MinqatError(f"There is no text encoding {encoding!r}. Common ones are cp1252 and utf-16.") from None
    except UnicodeError:
        raise MinqatError(
            f"{path} is not {encoding} text. Give --encoding, such as cp1252 or utf-16, or save it as CSV or Parquet."
        ) from None


def _all_rows(database: DuckDBPyConnection, path: Path, separator: str | None) -> DuckDBPyRelation:
    """DuckDB finds the separator and no more. Left to guess at headers and comments, it skips rows without a word."""
    return database.read_csv(
        duckdb.exact_path(path),
        sep=separator,
        quotechar='"',
        escapechar='"',
        comment="",
        header=False,
        all_varchar=True,
        null_padding=True,
        parallel=False,
        hive_partitioning=False,
    )


def _below_header(rows: DuckDBPyRelation, columns: Columns) -> Source:
    top = [[(cell or "").strip() for cell in row] for row in rows.limit(_HEADER_WITHIN).fetchall()]
    if not any(map(any, top)):
        raise MinqatError("The table has no rows.")
    header = _header_row(top, {folded(name) for name in columns.used})
    names = top[header][: max(index for index, name in enumerate(top[header]) if name) + 1]
    if (target := folded(columns.target)) not in map(folded, names):
        for cell in itertools.chain(*top):
            if target in map(folded, re.split("[,;|\t]", cell)) and target != folded(cell):
                raise MinqatError(
                    f"The names in {cell[:80]!r} were read as one column. Give --separator, or look for a stray "
                    "double quote in the file."
                )
    first, *others = map(duckdb.quoted, rows.columns)
    alone = f"coalesce({', '.join(others)}) IS NULL" if len(names) > 1 else "false"
    comment = f"starts_with({first}, '#') AND ({alone} OR regexp_matches({first}, '{_COMMENT}'))"
    return Source(rows.limit(2**61, header + 1).filter(f"({comment}) IS NOT TRUE"), names)


def _header_row(rows: Sequence[list[str]], wanted: set[str]) -> int:
    """The first row that has most of the wanted names. Among equals, a title or a comment comes last."""
    filled = [0 if re.match(_COMMENT, row[0]) else sum(map(bool, row)) for row in rows]
    widest = max(filled)
    ranks = [(len(wanted & set(map(folded, row))), 2 * n > widest, any(row)) for row, n in zip(rows, filled)]
    return ranks.index(max(ranks))
