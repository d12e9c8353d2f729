"""The network itself in C: its types, and the one function that runs it on integers."""

from __future__ import annotations

from typing import NamedTuple

from minqat.core.errors import MinqatError
from minqat.export.c import text
from minqat.export.c.layers import WRITERS
from minqat.export.c.program import Program
from minqat.export.c.workspace import Workspace
from minqat.integer.layout import without_transposes
from minqat.integer.network import Network
from minqat.integer.steps import Steps, Value


class Port(NamedTuple):
    """An input or an output, and its members in the structs of codes and of real values."""

    name: str
    stem: str
    value: Value

    @property
    def is_real(self) -> bool:
        return self.value.codes_grid is not None

    @property
    def codes(self) -> str:
        return f"{self.stem}_codes" if self.is_real else f"{self.stem}_indices"

    @property
    def values(self) -> str:
        return f"{self.stem}_values" if self.is_real else self.codes

    def declaration(self, as_codes: bool) -> str:
        kind = "int32_t" if not self.is_real else "int16_t" if as_codes else "float"
        about = f"{text.string(self.name)}, shape {list(self.value.shape[1:])}"
        if as_codes and self.is_real and (grid := self.value.grid).groups == 1:
            about += f": {grid.scale[0]:.9g} * (code - {grid.zero_point[0]}), for codes {grid.lows[0]} to {grid.qmax}"
        return f"{kind} {self.codes if as_codes else self.values}[{self.value.size}]; /* {about} */"


def _ports(names: list[str], values: list[Value]) -> list[Port]:
    return list(map(Port, names, text.identifiers(names), values))


class CNetwork:
    def __init__(self, network: Network, name: str) -> None:
        steps = Steps(without_transposes(network))
        self.name, self.workspace = name, Workspace(steps)
        self.program = Program(self.workspace.places)
        self.inputs = _ports([each.name for each in network.inputs], steps.inputs)
        self.outputs = _ports(network.output_names, steps.outputs)
        c = self.program
        for port in self.inputs:
            c.places[port.value] = f"inputs->{port.codes}"
            if port.is_real:
                grid = port.value.grid
                fits = c.expression("is_on_grid", port.value, port.value.size, int(grid.lows[0]), grid.qmax)
                c.statements.append(f"if (!{fits}) return MINQAT_BAD_CODE;")
        for number, step in enumerate(steps.steps):
            if step.layer.op not in WRITERS:
                raise MinqatError(f"Cannot export {step.layer.name} to C: the op {step.layer.op!r} has no C form.")
            c.label, defined = f"layer_{number}", len(c.definitions)
            comment = f"/* {text.string(step.layer.name)}: {step.layer.op} to {list(step.out.shape)} */"
            c.statements.append(comment)
            WRITERS[step.layer.op](c, step)
            if len(c.definitions) > defined:
                c.definitions.insert(defined, f"\n{comment}")
        for port in self.outputs:
            c.statements.append(f"memcpy(outputs->{port.codes}, {c[port.value]}, sizeof outputs->{port.codes});")

    @property
    def _signature(self) -> str:
        name = self.name
        return f"int {name}_run(const {name}_input_codes *inputs, {name}_output_codes *outputs, {name}_workspace *work)"

    def declarations(self) -> list[str]:
        name, room = self.name, self.workspace.declarations()
        return [
            f"/* ---- The network, in {name}.c: integers only, one sample at a time ---- */\n",
            "/* All the memory that a call needs beyond a small stack. It may hold anything beforehand, and calls\n"
            " * that run at the same time need one each. */\n"
            f"#define {name.upper()}_WORKSPACE_BYTES {self.workspace.nbytes}\n"
            + text.struct(f"{name}_workspace", room),
            text.struct(f"{name}_input_codes", [port.declaration(True) for port in self.inputs]),
            text.struct(f"{name}_output_codes", [port.declaration(True) for port in self.outputs]),
            "/* Gives MINQAT_OK, MINQAT_BAD_CODE or MINQAT_BAD_CATEGORY, and writes `outputs` only with the first. */\n"
            f"{self._signature};\n",
        ]

    def source(self) -> list[str]:
        c = self.program
        unused = [] if any("work->" in statement for statement in c.statements) else ["(void)work;"]
        return [
            f'#include "{self.name}.h"\n#include "minqat_layers.h"',
            *c.definitions,
            "\n" + text.function(self._signature, [*unused, *c.statements, "return MINQAT_OK;"]),
        ]
