"""Finding the layers of a checkpoint that another tool has quantized.

Such a layer is codes, with float tensors that say what they mean. A file does not say how: a matrix of scales may
multiply or divide, and its blocks' size is kept elsewhere. So the layer is kept whole, and never guessed at.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from minqat.formats.file import Entry

# Integers, and floats of 8 bits or fewer. int64 holds indices, and bool holds masks.
_CODE_TYPES = re.compile(r"[iu](8|16|32)|f[468](_.*)?")
# Names that only a quantizer gives, and words that mean the same in a layer that has codes.
_SCALE_NAMES = re.compile(
    r"(?<![a-z])((weight|input|output|activation)_(global_)?(scale|zero_point)(_inv|_2|_ub)?|scale_(inv|weight|input))$"
    r"|quantizer\.[^.]*$"
)
_NOT_CODES = re.compile(r"(index|ids|mask)$")
_SCALE_WORDS = re.compile(r"scal(e|ing)|zero|shift|biases|absmax|amax|codebook|quant_map|scb")


def _holds_codes(name: str, entry: Entry) -> bool:
    is_typed_so = not entry.description and bool(entry.shape) and bool(_CODE_TYPES.fullmatch(entry.format))
    return is_typed_so and not _NOT_CODES.search(name)


def _layer(name: str, entries: Mapping[str, Entry]) -> str:
    """A name's scope, less the parts that lie within a tensor, as in `weight.absmax` and `weight._data._data`."""
    scope = name.partition("._")[0] if "._" in name else name.rpartition(".")[0]
    return scope.rpartition(".")[0] if scope in entries or scope.endswith(".weight") else scope


def _is_scale_of(name: str, codes: str, layer: str, entries: Mapping[str, Entry]) -> bool:
    is_named_so = bool(_SCALE_WORDS.search(name.removeprefix(layer).lower()))
    if not layer:  # tensors with no scope may be unrelated, unless their names say otherwise
        is_near = name.startswith(codes.partition("_")[0]) or name.isalpha()
        return (is_named_so and is_near) or name.startswith(f"{codes}_")
    # Whatever its name, a float matrix beside a matrix of codes may hold their scales.
    return is_named_so or (entries[name].cast and min(len(entries[name].shape), len(entries[codes].shape)) > 1)


def quantized_layers(entries: Mapping[str, Entry]) -> set[str]:
    """The names of the codes that have scales, and of the tensors that go with them."""
    layers: dict[str, list[str]] = {}
    for name in (name for name, entry in entries.items() if not entry.description):
        layers.setdefault(_layer(name, entries), []).append(name)
    found: set[str] = set()
    for layer, names in layers.items():
        for codes in (name for name in names if _holds_codes(name, entries[name])):
            scales = [name for name in names if name != codes and _is_scale_of(name, codes, layer, entries)]
            below = (name for name in entries if layer and name.startswith(f"{layer}.") and name != codes)
            if scales := scales or [name for name in below if _SCALE_WORDS.search(name.removeprefix(layer).lower())]:
                found.update([codes, *scales])
    return found


def lone_scales(entries: Mapping[str, Entry]) -> set[str]:
    """The tensors that are scales by their names alone. Their codes may be in another shard, or cast to floats."""
    return {name for name, entry in entries.items() if not entry.description and _SCALE_NAMES.search(name)}
