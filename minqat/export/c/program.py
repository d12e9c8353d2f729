"""A network's C source as it is being written: its constants, and where each value lies."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minqat.core.op import Array
from minqat.export.c import text
from minqat.export.c.tasks import dtype_of
from minqat.integer.fixed_point import narrowest
from minqat.integer.steps import Value

if TYPE_CHECKING:
    from minqat.export.c.schedule import Buffer, Schedule


class Program:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.definitions: list[str | tuple[str, Array, str]] = []  # an array becomes text only in `source`
        self.label = ""  # begins the names of the current layer's constants
        self.constant_bytes = 0
        self._defined: dict[object, str] = {}  # equal arrays are defined once

    def array(self, name: str, values: Array, dtype: DTypeLike | None = None, aligned: bool = False) -> str:
        """A constant array, by default as narrow as its values allow. An `aligned` one starts at a multiple of 4."""
        values = narrowest(values) if dtype is None else values.astype(dtype)
        key = values.dtype, hashlib.sha256(np.ascontiguousarray(values).data).digest(), aligned
        if key not in self._defined:
            label = f"{self.label}_{name}"
            label += f"_{len(self._defined)}" if {label, f"{label}.values"} & set(self._defined.values()) else ""
            kind = text.type_of(values.dtype)
            self._defined[key] = f"{label}.values" if aligned else label
            self.definitions.append(
                (f"static const union {{ {kind} values[{values.size}]; int32_t aligned; }} {label} = {{", values, "};")
                if aligned
                else (f"static const {kind} {label}[{values.size}] = ", values, ";")
            )
            self.constant_bytes += values.nbytes
        return self._defined[key]

    def source(self) -> list[str]:
        return [
            each if isinstance(each, str) else each[0] + text.numbers(each[1]) + each[2] for each in self.definitions
        ]

    def each(self, name: str, values: ArrayLike, index: str) -> str:
        """One of these numbers: a literal if they are all the same."""
        flat = np.ravel(values)
        return text.literal(flat[0]) if (flat == flat[0]).all() else f"{self.array(name, flat)}[{index}]"

    def centred(self, code: str, value: Value, group: str = "0") -> str:
        """How many steps from zero a code is."""
        zero = self.each("zero", value.grid.zero_point, group)
        return f"(int32_t){code}" if zero == "0" else f"((int32_t){code} - {zero})"

    def address(self, buffer: Buffer) -> str:
        return f"work->memory.{buffer.dtype.name} + {buffer.offset // buffer.dtype.itemsize}"

    def at(self, value: Value, size: int, index: str) -> str:
        """The address of one of a value's pieces of `size`."""
        value, schedule = self.schedule.root(value), self.schedule
        held = value.size
        if value in schedule.buffers:
            start, held = self.address(schedule.buffers[value]), schedule.buffers[value].size
        elif value in schedule.constants:
            start = self.array("codes", schedule.constants[value], dtype_of(value), aligned=True)
        elif value in schedule.inputs and dtype_of(value) != np.int8:
            start = f"(const {text.type_of(dtype_of(value))} *)inputs->arrays[{schedule.inputs.index(value)}]"
        else:  # no part that runs reads it, so it was never made
            return f"work->memory.{dtype_of(value).name}"
        index = index if index.isidentifier() else f"({index})"
        return start if held == size else f"{start} + {index}{f' % {held // size}' * (held < value.size)} * {size}"

    def pointer(self, name: str, value: Value, size: int, index: str, writable: bool = False) -> str:
        return (
            f"{'const ' * (not writable)}{text.type_of(dtype_of(value))} *const {name} = {self.at(value, size, index)};"
        )
