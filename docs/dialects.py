"""Writes dialects.md from the oracle's own tables. With --print, prints it instead. A test keeps the page current."""

import itertools
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from minqat import oracle
from minqat.oracle.choices import CHOICES
from minqat.oracle.counterexamples import written
from minqat.oracle.layout import LAYOUTS

INTRODUCTION = """# Dialects

A dialect is one library's arithmetic for one op, down to the last bit. [The oracle](oracle.md) checks outputs
against them. `python docs/dialects.py` generates this page from the code.

s is the scale and z the zero point. Arithmetic is float32 unless stated. Each op's first dialect is its default.

A pair's *smallest separating input* is the one with the fewest digits, among short decimals on and beside the ties of
int8. Every file of vectors starts with these rows, so it separates every pair whatever its seed.

A dialect is made of *choices*. `dialect.replace(ties="away")` changes one, and `check` searches their combinations,
along with the known faults."""

REMARKS = {
    "quantize": "`onnx` is what minqat itself does. `litert-reference` is also what `roundf` in C and `round` in Rust "
    "give. LiteRT's own reference kernel casts to int32 before it clamps, so beyond 2³¹ the oracle reports that fault "
    "in it. The dialect is the rule without the fault.",
    "ste": "The straight-through estimator: whether the gradient passes at x.",
    "qparams": "DynamicQuantizeLinear has only affine uint8. On other grids `onnx` is the same rule, and its symmetric "
    "scale is that of ONNX Runtime's quantization tools.",
    "requantize": "sa, sw and so are the input, weight and output scales. A Q31 multiplier is M's mantissa rounded to "
    "31 bits. `litert-reference-conv` is gemmlowp's rule, and TFLite Micro's default.",
    "nudged": "s = (max - min) / (2^bits - 1) and z = -min / s, clamped and rounded. The range is then moved so that 0 "
    "is exact.",
    "block": "ggml's formats. The bytes of a block are d as float16, min as float16 in the `_1` formats, the fifth "
    "bits in the `q5` formats, and the codes. The formats differ in length, so every row separates every pair.",
    "dot": "On AVX2, ONNX Runtime and PyTorch saturate each pair of products by default. The oracle reports that as a "
    "fault.",
}


def table(*rows: Iterable[str]) -> str:
    header, *body = (list(row) for row in rows)
    lines = [f"| {' | '.join(row)} |" for row in (header, *body)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def rule(dialect: oracle.Dialect) -> str:
    """The choices in which an op's dialects differ, and those that are not the plain ones."""
    peers, choices = oracle.dialects(dialect.op), CHOICES[dialect.op]
    shown = [name for name, choice in choices.items() if any(p.choices[name] != choice.options[0] for p in peers)]
    if dialect.choices.get("mask") == "value":
        shown = ["mask"]
    leading = list(choices)[: {"block": 0}.get(dialect.op, 1)]
    return "; ".join(map(dialect.describe, dict.fromkeys(leading + shown))).replace("*", "×")


def separations(op: str) -> Iterator[list[str]]:
    for pair in itertools.combinations(oracle.dialects(op), 2):
        inputs = oracle.separating_input(*pair)
        shown = {name: value for name, value in inputs.items() if name not in ("qmin", "qmax")}
        results = [dialect(**inputs) for dialect in pair]
        outputs = [
            ", ".join(map(str, result)) if isinstance(result, tuple) else str(np.asarray(result)) for result in results
        ]
        yield [f"`{pair[0].name}`", f"`{pair[1].name}`", written(shown), *outputs]


def options(op: str) -> Iterator[list[str]]:
    for name, choice in CHOICES[op].items():
        if op != "quantize" and choice in CHOICES["quantize"].values() and len(choice.sound) > 1:
            yield [f"`{name}`", "", "as in `quantize`"]
        elif len(choice.sound) > 1 and name != "format":
            for index, (option, text) in enumerate(choice.sound.items()):
                yield ["" if index else f"`{name}`", f"`{option}`", text.replace("*", "×")]


def section(op: str) -> Iterator[str]:
    dialects = oracle.dialects(op)
    yield f"## {op}"
    yield textwrap.fill(REMARKS[op], 120)
    yield table(["Dialect", "Rule", "Confirmed on"], *([f"`{d.name}`", rule(d), d.confirmed_on] for d in dialects))
    if len(dialects) > 1 and not LAYOUTS[op].wide:
        yield table(["First", "Second", "Smallest separating input", "First gives", "Second gives"], *separations(op))
    if rows := list(options(op)):
        yield table(["Choice", "Option", "Meaning"], *rows)
    faults = (text.partition(":")[0] for choice in CHOICES[op].values() for text in choice.faults.values())
    yield textwrap.fill(f"Known faults: {'; '.join(dict.fromkeys(faults))}.", 120)


page = "\n\n".join([INTRODUCTION, *(part for op in LAYOUTS for part in section(op))]) + "\n"
if "--print" in sys.argv:
    sys.stdout.buffer.write(page.encode())
else:
    Path(__file__).with_suffix(".md").write_text(page, "utf-8")
