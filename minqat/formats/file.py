"""How quantized tensors lie in a safetensors file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Shape
from minqat.formats.format import Format, Parts
from minqat.formats.granularity import Granularity
from minqat.formats.integers import IntegerFormat, integer_format
from minqat.formats.names import find_format
from minqat.io import safetensors
from minqat.io.files import PathLike
from minqat.io.safetensors import Stored

if TYPE_CHECKING:
    from minqat.formats.tensor import QuantizedTensor


METADATA_KEY = "minqat.quantized"
VERSION = 1


class Entry(NamedTuple):
    """A tensor of a checkpoint, still on disk. One that any reader understands has only data, and no description."""

    parts: dict[str, Stored]
    description: dict[str, Any] | None = None

    @property
    def cast(self) -> bool:
        """Whether it is plain values in a format that has no scale."""
        return not self.description and self.parts["data"].dtype in ("F32", "F16", "BF16")

    @property
    def format(self) -> str:
        return self.description["format"] if self.description else self.parts["data"].dtype.lower()

    @property
    def shape(self) -> Shape:
        return tuple(self.description["shape"]) if self.description else self.parts["data"].shape

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def read(self, name: str) -> tuple[Format, Granularity, Parts]:
        """The arguments of its `QuantizedTensor`."""
        codec, granularity = _layout(self.description or {"format": self.format, "shape": self.shape})
        parts = {role: part.read() for role, part in self.parts.items()}
        scale = codec.scale(parts, granularity)
        if not np.isfinite(scale).all() or (codec.has_scales and not (scale > 0).all()):
            raise MinqatError(f"The tensor {name!r} is damaged: it has a scale that {codec.name} cannot have.")
        return codec, granularity, parts


def _layout(description: Mapping[str, Any]) -> tuple[Format, Granularity]:
    codec, shape = find_format(description["format"]), tuple(description["shape"])
    if not all(type(size) is int and size >= 0 for size in shape):
        raise MinqatError(f"{shape} is not a shape.")
    if isinstance(codec, IntegerFormat):
        codec = integer_format(codec.bits, codec.grid.signed, description["symmetric"])
    return codec, codec.granularity(shape, description.get("axis"), description.get("group_size"))


def shelve(tensor: QuantizedTensor, scratch: BinaryIO) -> Entry:
    """Move a tensor's bytes to a scratch file. A plain cast needs no description."""
    codec, parts = tensor._codec, {role: safetensors.append(scratch, part) for role, part in tensor._parts.items()}
    if Entry(parts).cast:
        return Entry(parts)
    symmetric = codec.symmetric if isinstance(codec, IntegerFormat) else None
    description: dict[str, Any] = {"format": codec.name, "shape": tensor.shape, "symmetric": symmetric}
    description |= {"axis": tensor.axis, "group_size": tensor.group_size}
    return Entry(parts, {key: value for key, value in description.items() if value is not None})


def _part_name(name: str, role: str) -> str:
    # Not a dot: models have parameters called `weight.scale`.
    return name if role == "data" else f"{name}:{role}"


def stored_tensors(entries: Mapping[str, Entry]) -> dict[str, Stored]:
    """Every part, by its name in the file."""
    tensors: dict[str, Stored] = {}
    for name, entry in entries.items():
        for role, part in entry.parts.items():
            if (key := _part_name(name, role)) in tensors or key == "__metadata__":
                raise MinqatError(f"The name {key!r} is needed for something else in the file. Rename that tensor.")
            tensors[key] = part
    return tensors


def write_checkpoint(file: BinaryIO, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    if described := {name: entry.description for name, entry in entries.items() if entry.description}:
        index = json.dumps({"version": VERSION, "tensors": described}, separators=(",", ":"))
        metadata = {**metadata, METADATA_KEY: index}
    safetensors.write(file, stored_tensors(entries), metadata)


@contextmanager
def open_checkpoint(path: PathLike) -> Iterator[tuple[dict[str, Entry], dict[str, str]]]:
    """The tensors of any safetensors file, each with its parts gathered, and the metadata that is not ours."""
    with safetensors.reading(path) as (_, tensors, metadata):
        entries = {name: Entry({"data": tensor}) for name, tensor in tensors.items()}
        try:
            index = json.loads(metadata.pop(METADATA_KEY)) if METADATA_KEY in metadata else None
            if index is not None and index["version"] != VERSION:
                raise MinqatError(f"its format version is {index['version']}, not {VERSION}. Upgrade minqat.")
            for name, description in index["tensors"].items() if index else ():
                codec, granularity = _layout(description)
                parts = {}
                for role, spec in codec.specs(granularity).items():
                    part = parts[role] = tensors[key := _part_name(name, role)]
                    if (part.shape, safetensors.numpy_dtype(part.dtype)) != spec:
                        raise MinqatError(f"{key!r} must be {spec.dtype} of shape {spec.shape}.")
                    if key != name:
                        del entries[key]
                entries[name] = Entry(parts, {**description, "format": codec.name})
        except KeyError as error:
            raise MinqatError(f"Cannot read the quantized tensors of {path}: {error} is missing.") from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise MinqatError(f"Cannot read the quantized tensors of {path}: {error}") from None
        yield entries, metadata
