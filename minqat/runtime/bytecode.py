"""What some Python code can read, going by the names in its bytecode."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_READING = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_REFLECTING = {"vars", "globals", "__dict__", "asdict", "astuple", "attrgetter", "model_dump"}


class Mentions(NamedTuple):
    global_names: frozenset[str]
    attributes: frozenset[str]  # with each string, since one may be for `getattr`, or name a column
    imports: frozenset[str]  # a relative one starts with its dots
    reflects: bool  # whether it reads attributes that it does not name, as `vars(args)` does


@functools.lru_cache(4096)
def mentions(code: types.CodeType) -> Mentions:
    """By some code, and by the code within it."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    global_names, attributes, imports, reflects = set(), set(_strings(code.co_consts)), set(), False
    for index, each in enumerate(instructions):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.add(each.argval)
            reflects |= each.argval == "getattr" and not _names_its_attribute(instructions[index + 2 : index + 12])
        elif each.opname in _READING:
            attributes.add(each.argval)
        elif each.opname == "IMPORT_NAME":
            imports.add("." * instructions[index - 2].argval + each.argval)
    for inner in (mentions(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)):
        global_names |= inner.global_names
        attributes |= inner.attributes
        imports |= inner.imports
        reflects |= inner.reflects
    reflects |= bool(_REFLECTING & (global_names | attributes))
    return Mentions(frozenset(global_names), frozenset(attributes), frozenset(imports), reflects)


def _strings(constants: Sequence[object] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


def _names_its_attribute(after_object: Sequence[dis.Instruction]) -> bool:
    """Whether a call of `getattr` goes on with a plain string, and at most a simple default."""
    names = [each.opname for each in after_object if each.opname != "LOAD_ATTR"]
    call = next((index for index, name in enumerate(names) if not name.startswith("LOAD_")), 0)
    return call in (1, 2) and names[0] == "LOAD_CONST" and names[call] in ("PRECALL", "CALL")
