"""Deep copies of modules whose functions refer to the copy.

`copy.deepcopy` shares functions. So in a copy of `Sequential(lambda x: x + self.fc(x))`, the lambda would go on using
the original's `fc`, and the copy's own would never learn.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, TypeVar

from minqat.nn.members import held_by
from minqat.runtime.plan import Plan

if TYPE_CHECKING:
    from minqat.nn.module import Module

Copied = TypeVar("Copied", bound="Module")
_PARTS = "minqat parts"  # in the memo: the ids of all that belongs to the modules being copied


def deep_copy(module: Copied, memo: dict[Any, Any]) -> Copied:
    """The outermost module does the work for all below it."""
    parts: set[int] = memo.setdefault(_PARTS, set())
    functions: list[FunctionType] = []
    if id(module) not in parts:
        modules = module.named_modules().values()
        parts.update(map(id, (*modules, *module._tensors().values())))
        for each in modules:
            for _, held in held_by(each, (FunctionType, MethodType, functools.partial, Plan)):
                _refers_to(held, parts, functions, set())
    functions = list({id(each): each for each in functions if id(each) not in memo}.values())

    # Functions and the module refer to each other, so the twins begin empty and are filled in last.
    for function in functions:
        cells = [CellType() if _refers_to(cell, parts, [], set()) else cell for cell in function.__closure__ or ()]
        twin = memo[id(function)] = FunctionType(function.__code__, function.__globals__, closure=tuple(cells))
        twin.__qualname__, twin.__dict__ = function.__qualname__, dict(function.__dict__)
    copied = copy._reconstruct(module, memo, *module.__reduce_ex__(4))  # type: ignore[attr-defined]  # the usual copy

    def counterpart(value: object) -> Any:
        return copy.deepcopy(value, memo) if _refers_to(value, parts, [], set()) else value

    for function in functions:
        twin = memo[id(function)]
        for cell, new_cell in zip(function.__closure__ or (), twin.__closure__ or ()):
            if new_cell is not cell:
                new_cell.cell_contents = counterpart(cell.cell_contents)
        twin.__defaults__ = tuple(map(counterpart, function.__defaults__ or ())) or None
        twin.__kwdefaults__ = {name: counterpart(value) for name, value in (function.__kwdefaults__ or {}).items()}
    return copied


def _refers_to(value: Any, parts: set[int], functions: list[FunctionType], seen: set[int]) -> bool:
    """Whether a value leads to one of the parts. Each function on the way to one is added to `functions`."""
    if id(value) in parts or id(value) in seen:
        return id(value) in parts
    inner: Iterable[Any] = ()
    if isinstance(value, FunctionType):
        inner = value.__closure__, value.__defaults__, value.__kwdefaults__
    elif isinstance(value, CellType) and value != CellType():
        inner = [value.cell_contents]
    elif isinstance(value, MethodType):
        inner = [value.__self__]
    elif isinstance(value, functools.partial):
        inner = value.func, value.args, value.keywords
    elif isinstance(value, Plan):
        inner = [value._function]
    elif isinstance(value, list | tuple | dict):
        inner = value.values() if isinstance(value, dict) else value
    found = [each for each in inner if _refers_to(each, parts, functions, seen | {id(value)})]
    if found and isinstance(value, FunctionType):
        functions.append(value)
    return bool(found)
