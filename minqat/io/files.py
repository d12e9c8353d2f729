"""Writing files whole or not at all, and safetensors with one JSON header."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from minqat.core.errors import MinqatError, require_type
from minqat.core.op import Array

PathLike: TypeAlias = str | os.PathLike[str]
_HEADER_KEY = "minqat"  # only one, because safetensors writes metadata keys in random order
_BLANK = b"0" * 64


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


def tensor_bytes(tensors: Mapping[str, Array], header: Mapping[str, Any] | None = None) -> bytes:
    metadata = None if header is None else {_HEADER_KEY: json.dumps(header, separators=(",", ":"))}
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    return safetensors.numpy.save(arrays, metadata)


def save_tensors(path: PathLike, tensors: Mapping[str, Array], header: Mapping[str, Any] | None = None) -> None:
    write_bytes(path, tensor_bytes(tensors, header))


def require_file(path: PathLike) -> None:
    require_type(path, str | os.PathLike, "A file to read must be given by its path")
    if Path(path).is_dir():
        raise MinqatError(f"{path} is a folder. Name a file in it.")
    if not Path(path).is_file():
        raise MinqatError(f"There is no file {path}.")


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    require_file(path)
    try:
        yield
    except MinqatError:
        raise
    except OSError as error:
        raise MinqatError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise MinqatError(f"{path} is not a whole safetensors file that NumPy can read: {error}") from None


def load_header(path: PathLike, max_header_bytes: int | None = None) -> dict[str, Any]:
    """Our header in a safetensors file: empty if someone else wrote the file. No tensor is read."""
    with _reading(path):
        with Path(path).open("rb") as raw:
            size = int.from_bytes(raw.read(8), "little")
        if max_header_bytes is not None and max_header_bytes < size <= Path(path).stat().st_size:
            raise MinqatError(f"{path}: Its header has {size:,} bytes, and the limit is {max_header_bytes:,}.")
        with safetensors.safe_open(path, "numpy") as file:
            return dict(json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}")))


def load_tensors(path: PathLike) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors of a safetensors file, and our header."""
    header = load_header(path)
    with _reading(path), safetensors.safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118


def checked_bytes(tensors: Mapping[str, Array], header: Mapping[str, Any]) -> bytes:
    """A file whose header ends with a checksum: the SHA-256 of all its bytes, while the checksum's own are zeros."""
    fields = {key: value for key, value in header.items() if key != "checksum"}
    content = tensor_bytes(tensors, fields | {"checksum": _BLANK.decode()})
    at = content.rindex(_BLANK, 0, 8 + int.from_bytes(content[:8], "little"))
    return content[:at] + hashlib.sha256(content).hexdigest().encode() + content[at + len(_BLANK) :]


def load_checked(
    path: PathLike, name: str, newest: int, max_header_bytes: int
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Read what `checked_bytes` made. A file of another kind is refused before its tensors are read."""
    require_format(path, load_header(path, max_header_bytes), name, newest)
    with _reading(path):
        # The header again, from the same read as the tensors: a run may have replaced the file meanwhile.
        content = Path(path).read_bytes()
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"]
        header = json.loads(metadata[_HEADER_KEY])
        checksum = str(header.get("checksum")).encode()
        if hashlib.sha256(content.replace(checksum, _BLANK, 1)).hexdigest().encode() != checksum:
            raise MinqatError(f"{path} has been altered or damaged: its checksum does not match.")
        return safetensors.numpy.load(content), header


def require_format(path: PathLike, header: Mapping[str, Any], name: str, newest: int) -> None:
    found, version = header.get("format"), header.get("version")
    if found != name:
        actual = f"a {found} file" if isinstance(found, str) else "tensors from save_state or from another program"
        raise MinqatError(f"{path} is {actual}, not a {name} file.")
    if type(version) is not int or not 1 <= version <= newest:
        raise MinqatError(f"{path} has format version {version}, and this minqat reads up to {newest}. Upgrade minqat.")
