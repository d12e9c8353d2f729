"""safetensors files: a length, a JSON header, then the tensors' bytes.

The library checks a file, but its NumPy interface holds all tensors at once to write them, maps all that it reads
into memory, and cannot read float8. So `reading` and `write` go a tensor at a time. Our own formats keep their
fields in one JSON value among the metadata, which is called *our header* here.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Shape
from minqat.io.files import PathLike, require_file, write_bytes

_DTYPES = {
    "BOOL": "bool",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_EXTRA_DTYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_DTYPE_NAMES = {name: short for short, name in (_DTYPES | _EXTRA_DTYPES).items()}
_COPY_BYTES = 1 << 20
_HEADER_KEY = "minqat"
_BLANK_CHECKSUM = b"0" * 64


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in _DTYPES:
        return np.dtype(_DTYPES[name])
    if name not in _EXTRA_DTYPES:
        raise MinqatError(f"NumPy has no type for {name}.")
    import ml_dtypes  # here, so that `import minqat` does not load it

    return np.dtype(getattr(ml_dtypes, _EXTRA_DTYPES[name]))


class Stored(NamedTuple):
    """A tensor that is still in an open file. `dtype` is safetensors' name for it."""

    file: BinaryIO
    offset: int
    nbytes: int
    dtype: str
    shape: Shape

    def _bytes(self, start: int, stop: int) -> Array:
        content = np.empty(stop - start, np.uint8)
        self.file.seek(self.offset + start)
        if self.file.readinto(content) != content.size:  # type: ignore[attr-defined]
            raise MinqatError(f"{self.file.name} became shorter while it was being read.")
        return content

    def read(self) -> Array:
        return self._bytes(0, self.nbytes).view(numpy_dtype(self.dtype)).reshape(self.shape)

    def copy_to(self, file: BinaryIO) -> None:
        for start in range(0, self.nbytes, _COPY_BYTES):
            file.write(self._bytes(start, min(self.nbytes, start + _COPY_BYTES)).data)


def append(file: BinaryIO, array: Array) -> Stored:
    """Put an array at the end of a scratch file."""
    offset = file.seek(0, 2)
    file.write(np.ravel(array).view(np.uint8).data)
    return Stored(file, offset, array.nbytes, _DTYPE_NAMES[array.dtype.name], array.shape)


class Opened(NamedTuple):
    file: BinaryIO
    tensors: dict[str, Stored]  # unread, and in the order of the header
    metadata: dict[str, str]


@contextmanager
def reading(path: PathLike, max_header_bytes: int | None = None) -> Iterator[Opened]:
    require_file(path)
    with ExitStack() as stack:
        try:
            file = stack.enter_context(Path(path).open("rb"))
            length = int.from_bytes(file.read(8), "little")
            if max_header_bytes is not None and max_header_bytes < length <= Path(path).stat().st_size:
                raise MinqatError(f"{path}: Its header has {length:,} bytes, and the limit is {max_header_bytes:,}.")
            with safetensors.safe_open(path, "numpy"):
                header = json.loads(file.read(length))
        except OSError as error:
            raise MinqatError(f"Cannot read {path}: {error.strerror or error}.") from None
        except (safetensors.SafetensorError, json.JSONDecodeError) as error:
            raise MinqatError(f"{path} is not a whole safetensors file: {error}.") from None
        metadata, tensors = header.pop("__metadata__", None) or {}, {}
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            tensors[name] = Stored(file, 8 + length + start, stop - start, entry["dtype"], tuple(entry["shape"]))
        yield Opened(file, tensors, metadata)


def write(file: BinaryIO, tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> None:
    """The header keeps the order given. The data goes widest type first, which aligns every tensor."""
    laid_out = sorted(tensors, key=lambda name: -tensors[name].nbytes // max(1, int(np.prod(tensors[name].shape))))
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    header |= {name: {"dtype": tensor.dtype, "shape": tensor.shape} for name, tensor in tensors.items()}
    offset = 0
    for name in laid_out:
        header[name]["data_offsets"] = [offset, offset := offset + tensors[name].nbytes]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in laid_out:
        tensors[name].copy_to(file)


def to_bytes(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> bytes:
    """A whole file. The same arguments give the same bytes."""
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    content = safetensors.numpy.save(arrays, dict(metadata) or None)
    if len(metadata) < 2:
        return content
    end = _header_end(content)
    header = json.loads(content[8:end]) | {"__metadata__": dict(metadata)}  # the library has shuffled these keys
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(end - 8)
    return content[:8] + text + content[end:]


def _header_end(content: bytes) -> int:
    return 8 + int.from_bytes(content[:8], "little")


def _as_metadata(header: Mapping[str, Any] | None) -> dict[str, str]:
    return {} if header is None else {_HEADER_KEY: json.dumps(header, separators=(",", ":"))}


def _our_header(path: PathLike, metadata: Mapping[str, str]) -> dict[str, Any]:
    """Empty if someone else wrote the file."""
    try:
        return dict(json.loads(metadata.get(_HEADER_KEY, "{}")))
    except (TypeError, ValueError, RecursionError) as error:
        raise MinqatError(f"{path} is not a whole safetensors file of minqat's: {error}") from None


def _read_all(path: PathLike, tensors: Mapping[str, Stored]) -> dict[str, Array]:
    try:
        return {name: tensors[name].read() for name in sorted(tensors)}
    except (OSError, ValueError) as error:
        raise MinqatError(f"Cannot read {path}: {error}") from None


def load_arrays(path: PathLike) -> tuple[dict[str, Array], dict[str, str]]:
    """All the tensors of any file, and its metadata."""
    with reading(path) as (_, tensors, metadata):
        return _read_all(path, tensors), metadata


def load_header(path: PathLike, max_header_bytes: int | None = None) -> dict[str, Any]:
    with reading(path, max_header_bytes) as opened:
        return _our_header(path, opened.metadata)


def load_tensors(path: PathLike) -> tuple[dict[str, Array], dict[str, Any]]:
    """All the tensors of a file, and our header."""
    arrays, metadata = load_arrays(path)
    return arrays, _our_header(path, metadata)


def save_tensors(path: PathLike, tensors: Mapping[str, Array], header: Mapping[str, Any] | None = None) -> None:
    write_bytes(path, to_bytes(tensors, _as_metadata(header)))


def checked_bytes(tensors: Mapping[str, Array], header: Mapping[str, Any]) -> bytes:
    """A file whose header ends with a checksum: the SHA-256 of all its bytes, while the checksum's own are zeros."""
    fields = {key: value for key, value in header.items() if key != "checksum"}
    content = to_bytes(tensors, _as_metadata(fields | {"checksum": _BLANK_CHECKSUM.decode()}))
    at = content.rindex(_BLANK_CHECKSUM, 0, _header_end(content))
    return content[:at] + hashlib.sha256(content).hexdigest().encode() + content[at + len(_BLANK_CHECKSUM) :]


def load_checked(
    path: PathLike, name: str, newest: int, max_header_bytes: int
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Read what `checked_bytes` made. A file of another kind is refused before its tensors are read.

    All of it comes through one open file, so a run that replaces the file meanwhile does no harm.
    """
    with reading(path, max_header_bytes) as (file, tensors, metadata):
        header = _our_header(path, metadata)
        require_format(path, header, name, newest)
        checksum = str(header.get("checksum")).encode()
        file.seek(0)
        start = file.read(8)
        start += file.read(_header_end(start) - 8)
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(start.replace(checksum, _BLANK_CHECKSUM, 1)))  # type: ignore[call-overload]
        if digest.hexdigest().encode() != checksum:
            raise MinqatError(f"{path} has been altered or damaged: its checksum does not match.")
        return _read_all(path, tensors), header


def require_format(path: PathLike, header: Mapping[str, Any], name: str, newest: int) -> None:
    found, version = header.get("format"), header.get("version")
    if found != name:
        actual = f"a {found} file" if isinstance(found, str) else "tensors from save_state or from another program"
        raise MinqatError(f"{path} is {actual}, not a {name} file.")
    if type(version) is not int or not 1 <= version <= newest:
        raise MinqatError(f"{path} has format version {version}, and this minqat reads up to {newest}. Upgrade minqat.")
