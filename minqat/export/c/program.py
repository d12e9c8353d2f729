"""A network's C source as it is being written: its constants, its statements, and where each value lives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from minqat.core.op import Array
from minqat.export.c import text
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE
from minqat.integer.steps import Value

_MAX_INLINE = 8  # values of an array that is written where it is used


class Program:
    def __init__(self, places: Mapping[Value, str]) -> None:
        self.definitions: list[str] = []
        self.statements: list[str] = []
        self.places = dict(places)  # a C expression for the address of each value
        self.label = ""  # begins the names of the current layer's constants
        self.constant_bytes = 0
        self._defined: dict[object, str] = {}  # equal arrays and grids are defined once

    def __getitem__(self, value: Value | None) -> str:
        return "NULL" if value is None else self.places[value]

    def array(self, name: str, values: Array) -> str:
        key, kind = (values.dtype, values.tobytes()), text.type_of(values.dtype)
        if key not in self._defined:
            self._defined[key] = f"{self.label}_{name}"
            self.definitions.append(
                f"static const {kind} {self._defined[key]}[{values.size}] = {text.numbers(values)};"
            )
            self.constant_bytes += values.nbytes
        return self._defined[key]

    def define(self, kind: str, **fields: Any) -> str:
        """Define the current layer's struct, and give its address. Members that are None are left as zero."""
        members = text.members(self._members("", fields))
        self.definitions.append(f"static const mq_{kind} {self.label} = {members};")
        return f"&{self.label}"

    def call(self, function: str, *arguments: Value | str | int | None) -> None:
        self.statements.append(f"{self.expression(function, *arguments)};")

    def expression(self, function: str, *arguments: Value | str | int | None) -> str:
        listed = (str(each) if isinstance(each, str | int) else self[each] for each in arguments)
        return f"mq_{function}({', '.join(listed)})"

    def _members(self, prefix: str, fields: Mapping[str, Any]) -> dict[str, str]:
        return {name: self._member(prefix + name, value) for name, value in fields.items() if value is not None}

    def _member(self, name: str, value: Any) -> str:
        if isinstance(value, QParams):
            return f"&{self._grid(value)}"
        if isinstance(value, Mapping):
            return self._nested(f"{name}_", value)
        if not isinstance(value, np.ndarray):
            return text.number(value)
        if value.size > _MAX_INLINE:
            return self.array(name, value)
        self.constant_bytes += value.nbytes
        return f"(const {text.type_of(value.dtype)}[]){{{', '.join(map(text.number, value.flat))}}}"

    def _nested(self, prefix: str, fields: Mapping[str, Any]) -> str:
        return "{" + ", ".join(f".{key} = {each}" for key, each in self._members(prefix, fields).items()) + "}"

    def _grid(self, grid: QParams) -> str:
        key = grid.zero_point.tobytes(), grid.qmin, grid.qmax, grid.rectified  # integers need no scale
        if key not in self._defined:
            name = self._defined[key] = f"grid_{len(self._defined)}"
            fields = {"qmin": grid.qmin, "qmax": grid.qmax, "groups": grid.groups, "rectified": grid.rectified or None}
            members = self._nested(f"{name}_", fields | {"zero": grid.zero_point.astype(CODE)})
            self.definitions.append(f"static const mq_grid {name} = {members};")
        return self._defined[key]
