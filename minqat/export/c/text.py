"""Python values as C source. Text from a user's file is only ever written through `string` and `identifiers`."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array, Shape

_WIDTH = 120
_MAX_IDENTIFIER = 40  # C99 tells names apart by their first 63 characters
_CONSTANT = re.compile(r"(?:const \w+|.* \*const) (\w+) = .*;")
_PLAIN = re.compile(rb"[A-Za-z0-9 _.,:;+=<>()\[\]{}|~!#$%&'@^-]")


def string(text: str) -> str:
    """A literal of UTF-8 bytes. It is safe inside a comment too: it has no *, /, ? or line end of its own."""
    pieces = (bytes([byte]) for byte in text.encode(errors="surrogatepass"))
    return '"' + "".join(byte.decode() if _PLAIN.match(byte) else f"\\{byte[0]:03o}" for byte in pieces) + '"'


def identifiers(names: Iterable[str]) -> list[str]:
    """Distinct stems. Each needs a suffix, so that it cannot be a keyword or a macro."""
    stems: dict[str, None] = {}
    for name in names:
        stem = "_".join(re.findall("[A-Za-z0-9]+", name)).lower()[:_MAX_IDENTIFIER]
        stem = stem if stem[:1].isalpha() else f"x{stem}"
        while stem in stems:
            stem += f"_{len(stems)}"
        stems[stem] = None
    return list(stems)


def type_of(dtype: np.dtype[Any]) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype.name, f"{dtype.name}_t")


def number(value: Any) -> str:
    """A real has as many digits as tell it from its neighbours. C++ before 2017 has no hexadecimal form."""
    if isinstance(value, np.float32):
        return f"{value:.8e}f"
    return f"{value:.16e}" if isinstance(value, float | np.floating) else str(int(value))


def literal(value: Any) -> str:
    """A whole number that is safe beside any operator."""
    return f"({int(value)})" if value < 0 else str(int(value))


def braces(items: Iterable[str], indent: str = "") -> str:
    """Items with no spaces in them, as many on a line as fit."""
    line = ", ".join(items)
    if len(line) <= _WIDTH // 2:
        return f"{{{line}}}"
    inner = indent + "    "
    # Faster than textwrap, which matters for a million weights.
    lines = re.findall(rf"(.{{1,{_WIDTH - len(inner)}}})(?: |$)", line)
    return "{\n" + "\n".join(inner + each for each in lines) + f"\n{indent}}}"


def numbers(array: Array, indent: str = "") -> str:
    return braces(map(number, array.flat) if array.dtype.kind == "f" else map(str, array.ravel().tolist()), indent)


def members(values: Iterable[str]) -> str:
    """A struct's initializer, a member to a line and in order, since C++ has no designators before 2020."""
    return "{\n" + textwrap.indent("".join(f"{value},\n" for value in values), "    ") + "}"


def struct(name: str, declarations: Iterable[str]) -> str:
    return "typedef struct {\n" + "".join(f"    {line}\n" for line in declarations) + f"}} {name};\n"


def mentions(statements: Iterable[str], name: str) -> bool:
    return bool(re.search(rf"\b{name}\b", "\n".join(statements)))


def function(signature: str, statements: Iterable[str]) -> str:
    """A constant that nothing reads, as where a size is 1, is left out. A compiler would warn of it."""
    kept: list[str] = []
    for statement in reversed(list(statements)):
        if not (declared := _CONSTANT.fullmatch(statement)) or mentions(kept, declared[1]):
            kept.insert(0, statement)
    return f"{signature} {{\n" + textwrap.indent("\n".join(kept), "    ") + "\n}\n"


def block(header: str, body: Iterable[str]) -> list[str]:
    return [function(header, body)[:-1]]


def loop(variable: str, count: int | str, body: Iterable[str], hint: str = "") -> list[str]:
    return block(f"{hint} for (size_t {variable} = 0; {variable} < {count}; {variable}++)".lstrip(), body)


def loops(counts: Iterable[tuple[str, int]], body: list[str]) -> list[str]:
    """Nested, from the outermost."""
    for variable, count in reversed(list(counts)):
        body = loop(variable, count, body)
    return body


def sweep(shape: Shape, strides: Sequence[Sequence[int]], statement: Callable[..., str]) -> list[str]:
    """The fewest loops over a shape. `statement` is given an index for each list of strides."""
    axes: list[tuple[int, Sequence[int]]] = []  # (size, each index's stride), innermost first
    for size, *steps in reversed(list(zip(shape, *strides))):
        if axes and all(step == axes[-1][0] * inner for step, inner in zip(steps, axes[-1][1])):
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, steps))
    terms = [[f"i{at} * {steps[n]}" for at, (_, steps) in enumerate(axes) if steps[n]] for n in range(len(strides))]
    body = [statement(*(" + ".join(term.removesuffix(" * 1") for term in each[::-1]) or "0" for each in terms))]
    for at, (size, _) in enumerate(axes):
        body = loop(f"i{at}", size, body, "" if at else "MQ_EACH")
    return body
