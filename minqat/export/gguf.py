"""GGUF files: tensors under their own names, and metadata. The `gguf` package reads them and knows their types."""

from __future__ import annotations

import json
import math
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Shape
from minqat.export import gguf_metadata as metadata
from minqat.export.gguf_metadata import Fields
from minqat.formats.file import Entry
from minqat.formats.format import BlockedFormat, Format
from minqat.formats.names import FORMATS
from minqat.formats.tensor import QuantizedTensor
from minqat.io.files import require_file
from minqat.io.safetensors import Stored
from minqat.ops.blocks import BLOCK_FORMATS

GGUF_FORMATS = ("f32", "f16", "bf16", *BLOCK_FORMATS, "mxfp4")
# GGUF's types, with our name for each.
_OURS = {name: name for name in (*GGUF_FORMATS, "f64", "i8", "i16", "i32", "i64")} | {"mxfp4": "mxfp4_ggml"}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()} | {"mxfp4": "mxfp4"}
# For what GGUF has no type for: one that holds every value.
_WIDER = {"bool": "i8", "u8": "i16", "u16": "i32", "u32": "i64", "f8_e4m3": "f32", "f8_e5m2": "f32"}
_WIDE_DTYPES = {"i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64, "f32": np.float32}
_FILE_TYPES = {"f32": "ALL_F32", "mxfp4": "MOSTLY_MXFP4_MOE"}  # the others are MOSTLY_ and the type
_MAX_NAME_BYTES, _MAX_AXES = 63, 4  # of ggml's own reader; the package has no such limits
# What llama.cpp's own quantizer leaves alone, mostly because the ops that read it take only floats.
_RUN_AS_FLOATS = re.compile(
    r"\.bias$|^blk\..*(?<!weight)$|_norm\.weight|ffn_gate_inp\.|position_embd|token_types|altup|laurel|"
    r"per_layer_model_proj|ssm_conv1d|shortconv\.conv\.|time_mix_(first|[wvag]\d|decay_w\d|lerp_fused)\.|attn_rel_b\.|"
    r"sam\.(pos_embd|neck\.|net_)|\.rel_pos|\.patch_(embd|merger)"
)


def _package() -> Any:
    try:
        import gguf
    except ImportError:
        raise MinqatError("GGUF files need the gguf package: pip install 'minqat[gguf]'") from None
    return gguf


def is_gguf(path: Path) -> bool:
    return path.name.lower().endswith(".gguf")


def codec_for(codec: Format) -> Format:
    """The format as a GGUF file holds it."""
    if (kind := _THEIRS.get(codec.name, codec.name)) not in GGUF_FORMATS:
        raise MinqatError(f"GGUF has no type for {kind}. Choose from {', '.join(GGUF_FORMATS)}, or write safetensors.")
    if kind.upper() not in _package().GGMLQuantizationType.__members__:
        raise MinqatError(f"This gguf package is too old for {kind}: pip install --upgrade gguf")
    return FORMATS[_OURS[kind]]


def run_as_floats(entries: Mapping[str, Entry]) -> list[str]:
    """The matrices of a model that llama.cpp needs as they are."""
    return [name for name, entry in entries.items() if entry.cast and _RUN_AS_FLOATS.search(name)]


def stored_format(name: str, entry: Entry) -> str:
    """The type that a tensor has in a GGUF file."""
    if entry.format in _THEIRS:
        return _THEIRS[entry.format]
    if not entry.description and entry.format not in _WIDER:
        raise MinqatError(f"GGUF has no type that holds {name!r}, which is {entry.format}. Write safetensors.")
    return "f32" if entry.description else _WIDER[entry.format]


def is_widened(entry: Entry) -> bool:
    return entry.format not in _THEIRS


def stored_bytes(name: str, entry: Entry) -> int:
    if not is_widened(entry):
        return entry.nbytes
    return math.prod(entry.shape) * np.dtype(_WIDE_DTYPES[stored_format(name, entry)]).itemsize


def _stored_values(name: str, entry: Entry) -> Array:
    if entry.format == "mxfp4":  # into ggml's layout. Values on the grid stay as they are
        values, codec = QuantizedTensor(*entry.read(name)).dequantize(), FORMATS["mxfp4_ggml"]
        return codec.encode(values, codec.granularity(values.shape, None, None), None)["data"]
    if not is_widened(entry):
        return entry.parts["data"].read()
    if entry.description:
        return QuantizedTensor(*entry.read(name)).dequantize()
    return entry.parts["data"].read().astype(_WIDE_DTYPES[stored_format(name, entry)])


def _stored_name(name: str) -> str:
    """One that fits ggml's C strings. A checksum of the whole keeps shortened names apart."""
    if len(encoded := name.encode()) <= _MAX_NAME_BYTES and "\0" not in name:
        return name
    mark = f"{zlib.crc32(encoded):08x}~"
    return mark + encoded.replace(b"\0", b"")[len(mark) - _MAX_NAME_BYTES :].decode(errors="ignore")


def _stored_shape(shape: Shape) -> Shape:
    if 0 in shape[:-1] or (0 in shape and len(shape) > _MAX_AXES):  # ggml divides by every size but the last
        return (0,)
    return shape if len(shape) <= _MAX_AXES else (math.prod(shape[: 1 - _MAX_AXES]), *shape[1 - _MAX_AXES :])


def fields_of_texts(texts: Mapping[str, str]) -> Fields:
    return metadata.from_texts(texts, _package().GGML_QUANT_VERSION)


def fields_in_format(fields: Fields, codec: Format) -> Fields:
    """A file's metadata, once its matrices are in this format."""
    gguf, kind, fields = _package(), _THEIRS[codec.name], dict(fields)
    if metadata.FILE_TYPE in fields and metadata.is_model(fields):
        file_type = gguf.LlamaFileType[_FILE_TYPES.get(kind, f"MOSTLY_{kind.upper()}")]
        fields[metadata.FILE_TYPE] = metadata.number_field(file_type)
    if isinstance(codec, BlockedFormat):  # GGUF requires it of a quantized file
        fields.setdefault(metadata.QUANTIZATION_VERSION, metadata.number_field(gguf.GGML_QUANT_VERSION))
    return fields


def write_gguf(file: BinaryIO, entries: Mapping[str, Entry], fields: Fields, warn: Callable[[str], None]) -> None:
    gguf = _package()
    alignment, offset = metadata.alignment(fields, gguf.GGUF_DEFAULT_ALIGNMENT), 0
    listing: dict[str, bytes] = {}
    originals: dict[str, Any] = {}
    for name, entry in entries.items():
        key, shape = _stored_name(name), _stored_shape(entry.shape)
        if key in listing:
            raise MinqatError(f"The name {key!r} is needed for something else in the file. Rename that tensor.")
        if (key, shape) != (name, entry.shape):
            originals[key] = {"name": name, "shape": entry.shape}
        sizes, kind = shape[::-1] or (1,), gguf.GGMLQuantizationType[stored_format(name, entry).upper()]
        listing[key] = struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)
        offset += -(-stored_bytes(name, entry) // alignment) * alignment
    if originals:
        fields = fields | {metadata.ORIGINALS: metadata.text_field(json.dumps(originals))}
        warn(
            f"ggml takes names of up to {_MAX_NAME_BYTES} bytes, {_MAX_AXES} axes and no empty matrix, so "
            f"{next(iter(originals.values()))['name']!r} ({len(originals)} in all) is stored under another name or "
            f"shape. The key {metadata.ORIGINALS} has the true ones, and minqat restores them."
        )
    file.write(struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, len(listing), len(fields)))
    for key, content in (*fields.items(), *listing.items()):
        file.write(metadata.packed_text(key) + content)
    file.write(bytes(-file.tell() % alignment))
    for name, entry in entries.items():
        file.write(_stored_values(name, entry).reshape(-1).view(np.uint8).data)
        file.write(bytes(-file.tell() % alignment))


@contextmanager
def open_gguf(path: Path) -> Iterator[tuple[dict[str, Entry], Fields]]:
    """A file's tensors, unread, and its metadata."""
    gguf = _package()
    require_file(path)
    try:
        reader = gguf.GGUFReader(path)
    except (OSError, ValueError, LookupError, ArithmeticError) as error:
        raise MinqatError(f"{path} is not a whole GGUF file: {error}") from None
    if reader.byte_order != "I":
        raise MinqatError(f"{path} is big-endian. Convert it with gguf-convert-endian first.")
    fields = metadata.read_fields(reader)
    outlines = _outlines(path, reader.tensors, fields.pop(metadata.ORIGINALS, None))
    with path.open("rb") as file:
        yield {name: _entry(tensor, shape, file) for tensor, (name, shape) in zip(reader.tensors, outlines)}, fields


def _outlines(path: Path, tensors: list[Any], originals: bytes | None) -> list[tuple[str, Shape]]:
    """Each tensor's true name and shape."""
    stored = {tensor.name: tuple(tensor.shape.tolist()[::-1]) for tensor in tensors}
    outlines = {key: (key, shape) for key, shape in stored.items()}
    try:
        for key, original in json.loads(metadata.text_of(originals) or "").items() if originals else ():
            name, shape = original["name"], tuple(original["shape"])
            fits = all(type(size) is int and size >= 0 for size in shape) and _stored_name(name) == key
            if key in stored:  # another tool may have taken it out
                if not fits or (_stored_shape(shape) or (1,)) != stored[key]:
                    raise ValueError(key)
                outlines[key] = name, shape
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise MinqatError(f"{path} is damaged: its key {metadata.ORIGINALS} does not fit its tensors.") from None
    return list(outlines.values())


def _entry(tensor: Any, shape: Shape, file: BinaryIO) -> Entry:
    kind, place = tensor.tensor_type.name.lower(), (file, int(tensor.data_offset), int(tensor.n_bytes))
    if kind not in _OURS:
        raise MinqatError(f"{tensor.name!r} is {kind}. Of GGUF's types, minqat reads {', '.join(_OURS)}.")
    if isinstance(codec := FORMATS.get(_OURS[kind]), BlockedFormat):
        data = codec.specs(codec.granularity(shape, None, None))["data"]
        return Entry({"data": Stored(*place, "U8", data.shape)}, {"format": codec.name, "shape": shape})
    return Entry({"data": Stored(*place, kind.upper(), shape)})
