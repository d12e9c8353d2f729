"""Writing files whole or not at all."""

from __future__ import annotations

import glob
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from minqat.core.errors import MinqatError, require_type

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it is on disk. It honours the umask."""
    target = Path(path)
    partial = target.parent / f".{target.name}.{secrets.token_hex(4)}.partial"
    try:
        if target.exists() and not target.is_file():  # renaming would put a file in the place of a device or a pipe
            raise MinqatError(f"Cannot write {target}: it is not a plain file.")
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise MinqatError(f"Cannot write {target}: {error.strerror}.") from error
    finally:
        if partial.exists():
            partial.unlink()


def remove_partials(path: PathLike) -> None:
    """Clear away what a process left that was killed while `replacing` this file."""
    for partial in Path(path).parent.glob(f".{glob.escape(Path(path).name)}.*.partial"):
        partial.unlink(missing_ok=True)


def make_folder(path: PathLike) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MinqatError(f"Cannot make the folder {path}: {error.strerror}.") from error


def write_bytes(path: PathLike, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def require_file(path: PathLike) -> None:
    require_type(path, str | os.PathLike, "A file to read must be given by its path")
    if Path(path).is_dir():
        raise MinqatError(f"{path} is a folder. Name a file in it.")
    if not Path(path).is_file():
        raise MinqatError(f"There is no file {path}.")


def require_writable(path: PathLike) -> None:
    """Before long work, so that its result is not lost."""
    folder = Path(path).parent
    if Path(path).is_dir():
        raise MinqatError(f"{path} is a folder. Name the file to write.")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise MinqatError(f"Cannot write {path}: there is no folder {folder} that can be written to.")


def checksum(path: PathLike) -> int:
    total = 0
    with Path(path).open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total


def is_same_file(first: PathLike, second: PathLike) -> bool:
    """Whether two names lead to one file, through symbolic or hard links, or would once it is written."""
    try:
        return Path(first).samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def refuse_to_replace(out: PathLike, what: str, *inputs: PathLike) -> None:
    """No command overwrites its own input. `what` says what the inputs are, as in "the table"."""
    for path in inputs:
        if is_same_file(out, path):
            raise MinqatError(f"The output would replace {path}, which is {what}. Choose another -o.")
