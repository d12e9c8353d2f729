"""A GGUF file's metadata. Values stay as their bytes, since the package cannot write back all that it reads."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

# By key: the value's type and the value, as they lie in the file.
Fields: TypeAlias = dict[str, bytes]

ARCHITECTURE, ALIGNMENT, FILE_TYPE = "general.architecture", "general.alignment", "general.file_type"
QUANTIZATION_VERSION = "general.quantization_version"
ORIGINALS = "minqat.originals"  # the names and shapes of tensors that had to be stored under others
_NO_MODEL = "tensors"  # the architecture of a file that is only a container
_ESCAPE = "safetensors."  # before a checkpoint's key that GGUF uses itself, or cannot hold
_OWN_KEYS = (ARCHITECTURE, ALIGNMENT, QUANTIZATION_VERSION, ORIGINALS, "")
_UINT32, _STRING = struct.pack("<I", 4), struct.pack("<I", 8)


def packed_text(text: str) -> bytes:
    return struct.pack("<Q", len(encoded := text.encode())) + encoded


def text_field(text: str) -> bytes:
    return _STRING + packed_text(text)


def number_field(number: int) -> bytes:
    return _UINT32 + struct.pack("<I", number)


def text_of(field: bytes) -> str | None:
    try:
        return field[12:].decode() if field.startswith(_STRING) else None
    except UnicodeDecodeError:
        return None


def alignment(fields: Fields, default: int) -> int:
    return struct.unpack("<I", fields[ALIGNMENT][4:])[0] if ALIGNMENT in fields else default


def is_model(fields: Fields) -> bool:
    """Whether llama.cpp may be meant to run the file. The later parts of a split model name no architecture."""
    return fields.get(ARCHITECTURE) != text_field(_NO_MODEL)


def _needs_escape(key: str) -> bool:
    """Escaped keys need it too, or two keys could become one. C ends a key at its first zero byte."""
    plain = re.sub(f"^({re.escape(_ESCAPE)})*", "", key).partition("\0")[0]
    return plain in _OWN_KEYS or plain.startswith("GGUF.")


def read_fields(reader: Any) -> Fields:
    fields = {}
    for key, field in reader.fields.items():
        if len(field.parts) > 1:  # the reader lists the header's three numbers too, with no key's parts
            start = field.offset + len(packed_text(key))
            stop = field.offset + sum(part.nbytes for part in field.parts)
            fields[key or _ESCAPE] = reader.data[start:stop].tobytes()
    return fields


def from_texts(metadata: Mapping[str, str], quantization_version: int) -> Fields:
    """A safetensors file's metadata."""
    fields = {ARCHITECTURE: text_field(_NO_MODEL), QUANTIZATION_VERSION: number_field(quantization_version)}
    return fields | {_ESCAPE * _needs_escape(key) + key: text_field(text) for key, text in metadata.items()}


def as_texts(fields: Fields, warn: Callable[[str], None]) -> dict[str, str]:
    """What a safetensors file can keep."""
    own = (ALIGNMENT, QUANTIZATION_VERSION, *([] if is_model(fields) else [ARCHITECTURE]))
    texts = {key: text_of(field) for key, field in fields.items() if key not in own}
    if lost := [key for key, text in texts.items() if text is None]:
        warn(f"safetensors keeps only metadata that is text, which leaves out {lost[0]!r} ({len(lost)} in all).")
    return {
        key.removeprefix(_ESCAPE) if _needs_escape(key) else key: text
        for key, text in texts.items()
        if text is not None
    }
