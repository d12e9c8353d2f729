"""safetensors files, a tensor at a time.

The library checks a file, but its NumPy interface holds all tensors at once to write them, maps all that it reads
into memory, and cannot read float8. The layout is a length, a JSON header, then the tensors' bytes.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Shape
from minqat.io.files import PathLike, require_file

_DTYPES = {
    "BOOL": "bool",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_EXTRA_DTYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_DTYPE_NAMES = {name: short for short, name in (_DTYPES | _EXTRA_DTYPES).items()}
_COPY_BYTES = 1 << 20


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


@contextmanager
def reading(path: PathLike) -> Iterator[tuple[dict[str, Stored], dict[str, str]]]:
    """A file's tensors, unread and in the order of its header, and its metadata."""
    require_file(path)
    try:
        with safetensors.safe_open(path, "numpy"):
            file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise MinqatError(f"Cannot read {path}: {error}.") from None
    except safetensors.SafetensorError as error:
        raise MinqatError(f"{path} is not a whole safetensors file: {error}.") from None
    with file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        metadata, tensors = header.pop("__metadata__", None) or {}, {}
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            tensors[name] = Stored(file, 8 + length + start, stop - start, entry["dtype"], tuple(entry["shape"]))
        yield tensors, metadata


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
