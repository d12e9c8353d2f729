"""GGUF files, written and read through the `gguf` package: a container of tensors under their own names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.formats.file import Entry
from minqat.formats.tensor import QuantizedTensor
from minqat.io.files import require_file
from minqat.io.safetensors import Stored
from minqat.ops.blocks import BLOCK_FORMATS

GGUF_FORMATS = ("f32", "f16", "bf16", *BLOCK_FORMATS)
_NATIVE = (*GGUF_FORMATS, "f64", "i8", "i16", "i32", "i64")
# For what GGUF has no type for: one that holds every value.
_WIDER = {"bool": "i8", "u8": "i16", "u16": "i32", "u32": "i64", "f8_e4m3": "f32", "f8_e5m2": "f32"}
_WIDE_DTYPES = {"i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64, "f32": np.float32}
_OWN_KEYS = ("general.architecture", "general.alignment", "general.quantization_version")
_ESCAPE = "safetensors."  # before a checkpoint's key that GGUF uses itself
_MAX_NAME_BYTES, _MAX_AXES = 63, 4  # of ggml's C loader; the Python reader has no such limits


def _package() -> Any:
    try:
        import gguf
    except ImportError:
        raise MinqatError("GGUF files need the gguf package: pip install 'minqat[gguf]'") from None
    return gguf


def require_writable(format: str) -> None:
    if format not in GGUF_FORMATS:
        raise MinqatError(
            f"GGUF has no type for {format}. Choose from {', '.join(GGUF_FORMATS)}, or write safetensors."
        )
    _package()


def _is_reserved(key: str) -> bool:
    return key in _OWN_KEYS or key.startswith("GGUF.")


def _unescaped(key: str) -> str:
    return plain if _is_reserved(plain := key.removeprefix(_ESCAPE)) else key


def stored_format(name: str, entry: Entry) -> str:
    """The type that a tensor has in a GGUF file."""
    if entry.format in _NATIVE:
        return entry.format
    if not entry.description and entry.format not in _WIDER:
        raise MinqatError(f"GGUF has no type that holds {name!r}, which is {entry.format}. Write safetensors.")
    return "f32" if entry.description else _WIDER[entry.format]


def stored_bytes(name: str, entry: Entry) -> int:
    if (format := stored_format(name, entry)) == entry.format:
        return entry.nbytes
    return int(np.prod(entry.shape)) * np.dtype(_WIDE_DTYPES[format]).itemsize


def _stored_values(name: str, entry: Entry) -> Array:
    if (format := stored_format(name, entry)) == entry.format:
        return entry.parts["data"].read()
    return (
        QuantizedTensor(*entry.read(name)).dequantize()
        if entry.description
        else entry.parts["data"].read().astype(_WIDE_DTYPES[format])
    )


def write_gguf(
    file: BinaryIO, entries: Mapping[str, Entry], metadata: Mapping[str, str], warn: Callable[[str], None]
) -> None:
    gguf = _package()
    # The package opens its file by name.
    with closing(gguf.GGUFWriter(file.name, "tensors")) as writer:
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            writer.add_key_value(_ESCAPE + key if _is_reserved(key) else key, value, gguf.GGUFValueType.STRING)
        for name, entry in entries.items():
            kind = gguf.GGMLQuantizationType[stored_format(name, entry).upper()]
            # Any dtype but uint8 tells the writer that the shape counts values, not bytes.
            writer.add_tensor_info(name, entry.shape or (1,), np.dtype(np.float32), stored_bytes(name, entry), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, entry in entries.items():
            writer.write_tensor_data(_stored_values(name, entry).reshape(-1).view(np.uint8))
    if beyond := [n for n, e in entries.items() if len(n.encode()) > _MAX_NAME_BYTES or len(e.shape) > _MAX_AXES]:
        warn(
            f"ggml's C loader takes names of up to {_MAX_NAME_BYTES} bytes and {_MAX_AXES} axes, so it will refuse "
            f"this file for {beyond[0]!r} ({len(beyond)} in all). The gguf package reads it."
        )


@contextmanager
def open_gguf(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[dict[str, Entry], dict[str, str]]]:
    """A file's tensors, unread, and those of its metadata that are text."""
    gguf = _package()
    require_file(path)
    try:
        reader = gguf.GGUFReader(path)
        fields = {key: field for key, field in reader.fields.items() if not _is_reserved(key)}
        texts = {key: field.contents() for key, field in fields.items() if field.types == [gguf.GGUFValueType.STRING]}
    except (OSError, ValueError, LookupError, ArithmeticError) as error:
        raise MinqatError(f"{path} is not a whole GGUF file: {error}") from None
    if reader.byte_order != "I":
        raise MinqatError(f"{path} is big-endian. Convert it with gguf-convert-endian first.")
    if lost := [key for key in fields if key not in texts]:
        warn(f"Only metadata that is text is carried over, which leaves out {lost[0]!r} ({len(lost)} in all).")
    metadata = {_unescaped(key): text for key, text in texts.items()}
    with path.open("rb") as file:
        yield {tensor.name: _entry(tensor, file) for tensor in reader.tensors}, metadata


def _entry(tensor: Any, file: BinaryIO) -> Entry:
    format, shape = tensor.tensor_type.name.lower(), tuple(tensor.shape.tolist()[::-1])
    place = file, int(tensor.data_offset), int(tensor.n_bytes)
    if format not in _NATIVE:
        raise MinqatError(f"{tensor.name!r} is {format}. Of GGUF's types, minqat reads {', '.join(_NATIVE)}.")
    if format in BLOCK_FORMATS:
        return Entry({"data": Stored(*place, "U8", tensor.data.shape)}, {"format": format, "shape": shape})
    return Entry({"data": Stored(*place, format.upper(), shape)})
