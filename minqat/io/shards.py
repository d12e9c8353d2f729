"""The index of a checkpoint in several safetensors files: JSON whose `weight_map` gives each tensor's shard."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from minqat.core.errors import MinqatError
from minqat.io.files import require_file
from minqat.io.safetensors import Stored

_ENDING = ".safetensors.index.json"


class Index(NamedTuple):
    path: Path
    content: dict[str, Any]

    @property
    def shards(self) -> list[str]:
        """The names of the files, which lie beside the index."""
        return sorted(set(self.content["weight_map"].values()))

    def require_contents(self, held: Mapping[str, Collection[str]]) -> None:
        """`held` has the names of each shard's tensors."""
        for name, shard in self.content["weight_map"].items():
            if name not in held[shard]:
                raise MinqatError(f"{self.path} says that {name!r} is in {shard}, but it is not.")

    def shards_beside(self, other: Path) -> list[Path]:
        """Where another index's shards go. One of another name has shards of that name, so it can share a folder."""
        if other.name == self.path.name:
            return [other.with_name(shard) for shard in self.shards]
        stem, count = other.stem.removesuffix(".index").removesuffix(".safetensors"), len(self.shards)
        return [other.with_name(f"{stem}-{n:05}-of-{count:05}.safetensors") for n in range(1, count + 1)]

    def rewritten(self, held: Mapping[str, Mapping[str, Stored]]) -> bytes:
        """The index of other shards, with all else that this one says."""
        weight_map = dict(sorted((name, shard) for shard, tensors in held.items() for name in tensors))
        total_size = sum(tensor.nbytes for tensors in held.values() for tensor in tensors.values())
        metadata = (self.content.get("metadata") or {}) | {"total_size": total_size}
        return json.dumps(self.content | {"metadata": metadata, "weight_map": weight_map}, indent=2).encode() + b"\n"


def is_index(path: Path) -> bool:
    """Whether the name is an index's."""
    return path.suffix.lower() == ".json"


def file_in(folder: Path) -> Path:
    """A folder's one index or, if it has none, its one safetensors file."""
    found = sorted(folder.glob(f"*{_ENDING}")) or sorted(folder.glob("*.safetensors"))
    if len(found) != 1:
        held = f"several checkpoints, or shards with no index, such as {found[0].name}" if found else "no checkpoint"
        raise MinqatError(f"{folder} is a folder that holds {held}. Name a file.")
    return found[0]


def read_index(path: Path) -> Index | None:
    """None if the file is not an index by its name, or is a safetensors file whatever its name."""
    require_file(path)
    if not is_index(path):
        return None
    try:
        with path.open("rb") as file:
            if b"\0" in file.read(8):  # the length of a header. No text has one
                return None
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise MinqatError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise MinqatError(f"{path} is not a whole index of shards: {error}.") from None
    if not isinstance(content, dict) or not isinstance(content.get("weight_map"), dict):
        raise MinqatError(f"{path} is not an index of shards: it has no weight_map. Name the *{_ENDING} file.")
    if not isinstance(content.get("metadata") or {}, dict):
        raise MinqatError(f"{path} is not an index of shards: its metadata is not an object.")
    for shard in content["weight_map"].values():
        # The output's shards take these names, so a path among them could lead out of the output's folder.
        if not isinstance(shard, str) or not shard or Path(shard).name != shard:
            raise MinqatError(f"{path} names the shard {shard!r}, which is not the name of a file beside it.")
    return Index(path, content)
