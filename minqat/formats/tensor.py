"""An array in one of the formats, and how such arrays lie in a safetensors file."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minqat.core.errors import MinqatError, suggest
from minqat.core.op import Array, Shape
from minqat.formats.format import Format, IntegerFormat, Parts, find_format, integer_format
from minqat.formats.granularity import Granularity
from minqat.io import safetensors
from minqat.io.files import PathLike, replacing
from minqat.io.safetensors import Stored

METADATA_KEY = "minqat.quantized"
VERSION = 1


class QuantizedTensor:
    """What `quantize` returns. It holds only the stored bytes, and unpacks the rest when asked.

    `scale` and `zero_point` are scalars, vectors along `axis`, or have an entry for each group of each row.
    """

    def __init__(self, codec: Format, granularity: Granularity, parts: Parts) -> None:
        self._codec, self._granularity, self._parts = codec, granularity, parts
        self.format, self.bits, (self.qmin, self.qmax) = codec.name, codec.bits, codec.limits
        self.shape, self.axis, self.group_size = granularity.shape, granularity.axis, granularity.group_size

    @property
    def data(self) -> Array:
        """The values as they are stored: packed codes, narrow floats, or ggml's blocks."""
        return self._parts["data"]

    @property
    def codes(self) -> Array:
        return self._codec.codes(self._parts, self._granularity)

    @property
    def scale(self) -> Array:
        return self._codec.scale(self._parts, self._granularity)

    @property
    def zero_point(self) -> Array:
        return self._codec.zero_point(self._parts, self._granularity)

    @property
    def symmetric(self) -> bool:
        """Whether the format fixes the code of zero, so that no zero point or minimum is stored."""
        return self._codec.symmetric

    @property
    def T(self) -> QuantizedTensor:
        """Integers with their axes reversed. The scales follow their axis."""
        if not isinstance(self._codec, IntegerFormat) or self.group_size is not None:
            raise MinqatError(f"{self} cannot be transposed. Integers with a scale for each tensor or channel can.")
        granularity = Granularity(self.shape[::-1], None if self.axis is None else len(self.shape) - 1 - self.axis)
        return with_codes(QuantizedTensor(self._codec, granularity, self._parts), self.codes.T)

    @property
    def nbytes(self) -> int:
        """All that is stored, scales and zero points included."""
        return sum(part.nbytes for part in self._parts.values())

    @property
    def compression_ratio(self) -> float:
        """The size in float32 over `nbytes`."""
        return 4 * self._granularity.size / self.nbytes if self.nbytes else 1.0

    def dequantize(self) -> Array:
        """The values, in float32."""
        values = np.empty(self.shape, np.float32)
        for span, piece in decoded(self):
            values.reshape(-1)[span] = piece
        return values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.dequantize(), dtype)

    def save(self, path: PathLike, name: str = "tensor") -> None:
        """Write a checkpoint of this one tensor."""
        with replacing(path) as file:
            write_checkpoint(file, {name: shelve(self, io.BytesIO())}, {})

    @staticmethod
    def load(path: PathLike, name: str | None = None) -> QuantizedTensor:
        """Read what `save` wrote, or the named tensor of a checkpoint from `minqat quantize`."""
        with open_checkpoint(path) as (entries, _):
            found = {key: entry for key, entry in entries.items() if entry.description or entry.cast}
            if not found:
                raise MinqatError(f"{path} holds no quantized tensor.")
            if name is None and len(found) > 1:
                raise MinqatError(f"{path} holds {len(found)} tensors, so name one. {suggest('', found)}")
            if name is not None and name not in found:
                raise MinqatError(f"{path} has no quantized tensor {name!r}. {suggest(name, found)}")
            name = next(iter(found)) if name is None else name
            return found[name].quantized(name)

    def __repr__(self) -> str:
        granularity = f", axis={self.axis}" if self.axis is not None else f", group_size={self.group_size}"
        granularity = "" if self._granularity.scale_shape == () else granularity
        kind = self.format if self.symmetric or not self._codec.has_scales else f"affine {self.format}"
        return f"QuantizedTensor({kind}, shape={self.shape}{granularity}, nbytes={self.nbytes})"


def decoded(tensor: QuantizedTensor) -> Iterator[tuple[slice, Array]]:
    """`dequantize`, a piece at a time."""
    return tensor._codec.decode(tensor._parts, tensor._granularity)


def with_codes(tensor: QuantizedTensor, codes: Array) -> QuantizedTensor:
    """Other codes on the same integer grids."""
    assert isinstance(tensor._codec, IntegerFormat)
    return QuantizedTensor(
        tensor._codec, tensor._granularity, tensor._parts | {"data": tensor._codec.packed(codes.astype(np.int32))}
    )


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

    def quantized(self, name: str) -> QuantizedTensor:
        codec, granularity = _layout(self.description or {"format": self.format, "shape": self.shape})
        tensor = QuantizedTensor(codec, granularity, {role: part.read() for role, part in self.parts.items()})
        if not np.isfinite(tensor.scale).all() or (codec.has_scales and not (tensor.scale > 0).all()):
            raise MinqatError(f"The tensor {name!r} is damaged: it has a scale that {codec.name} cannot have.")
        return tensor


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


def write_checkpoint(file: BinaryIO, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    tensors: dict[str, Stored] = {}
    for name, entry in entries.items():
        for role, part in entry.parts.items():
            if (key := _part_name(name, role)) in tensors or key == "__metadata__":
                raise MinqatError(f"The name {key!r} is needed for something else in the file. Rename that tensor.")
            tensors[key] = part
    if described := {name: entry.description for name, entry in entries.items() if entry.description}:
        index = json.dumps({"version": VERSION, "tensors": described}, separators=(",", ":"))
        metadata = {**metadata, METADATA_KEY: index}
    safetensors.write(file, tensors, metadata)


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
