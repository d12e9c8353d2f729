"""Guards: quick checks that nothing which a function can read has changed since its graph was captured.

Starting from the function, this follows closures, defaults, globals, containers, and each attribute whose name the
code mentions. Every place on the way becomes a guard, which holds while the same object is there. A guard that fails
needlessly costs only a new capture, so the search errs on that side.
"""

from __future__ import annotations

import dis
import functools
import itertools
import operator
import random
import site
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minqat.core.device import Device
from minqat.core.tensor import Tensor

_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, np.generic, np.dtype, Device)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS = (dict, list, tuple, set, deque)
_LEADING_TO_GENERATORS = ("numpy", "numpy.random", "random")
_CALLED_UNNAMED = ("forward", "__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__enter__")
_MINQAT = str(Path(__file__).parents[1] / "_")[:-1]
_INSTALLED = ("<frozen", str(Path(random.__file__).parent), *site.getsitepackages(), str(site.USER_SITE))
_ARRAY_BYTES = 1 << 20  # compared at each call, besides as much as the graph's own constants take
_ITEMS = 4096  # of one container
_SAMPLED = 256  # values of an array that is past the budget


class Guard(NamedTuple):
    label: str  # as the user would write it
    read: Callable[[], Any]
    value: Any
    is_setting: bool = False  # whether it is a number in a variable or an attribute


class Guards:
    """`constant_bytes` is the size of the arrays that the function copied into its graph."""

    def __init__(self, root: object, constant_bytes: int = 0, written: Iterable[Tensor] = ()) -> None:
        # Code that is found late may name an attribute of an object that was found early.
        search = _Search(root, frozenset(_CALLED_UNNAMED), _ARRAY_BYTES + 2 * constant_bytes)
        while search.found_names > search.names:
            search = _Search(root, frozenset(search.found_names), _ARRAY_BYTES + 2 * constant_bytes)
        for tensor in written:
            search.guard("a tensor that the function assigns to", functools.partial(getattr, tensor, "changed"))
        self.generators, self._guards = search.generators, search.guards
        self._reads, self._values = [each.read for each in self._guards], [each.value for each in self._guards]

    def broken(self) -> Guard | None:
        """A guard that no longer holds, if there is one."""
        try:
            now = list(map(operator.call, self._reads))
        except (LookupError, ValueError):  # a list is shorter, or a variable was deleted
            return next(guard for guard in self._guards if not _holds(guard))
        for index in itertools.compress(itertools.count(), map(operator.is_not, now, self._values)):
            if not _equal(now[index], self._values[index]):
                return self._guards[index]
        return None


def _holds(guard: Guard) -> bool:
    try:
        return _equal(guard.read(), guard.value)
    except (LookupError, ValueError):
        return False


def _equal(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, _PLAIN) and bool(now == then))


class _Search:
    """Breadth first, so that the budget for arrays goes to the nearest."""

    def __init__(self, root: object, names: frozenset[str], array_bytes: int) -> None:
        self.names, self.found_names, self._array_bytes = names, set(names), array_bytes
        self.guards: list[Guard] = []
        self.generators: dict[str, Any] = {}  # by label
        self._packages: set[str] = set()  # installed ones that the function or a module's class comes from
        self._seen: dict[int, object] = {}
        self._pending = deque([("", root)])
        self._adopt(getattr(root, "func", root))
        while self._pending:
            label, value = self._pending.popleft()
            if not isinstance(value, _PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(label, value)

    def guard(self, label: str, read: Callable[[], Any], named: bool = False) -> None:
        value = read()
        self.guards.append(Guard(label, read, value, named and isinstance(value, int | float)))
        self._pending.append((label, value))

    def _adopt(self, thing: object) -> None:
        self._packages.add(_package(thing))

    def _is_users(self, thing: object, file: str) -> bool:
        """A library's own globals and classes hold no setting of the user's, and following them would never end."""
        return not file.startswith(_MINQAT) and (not file.startswith(_INSTALLED) or _package(thing) in self._packages)

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, Tensor):  # a replay reads its values afresh
            if "requires_grad" in self.names:
                self.guard(f"{label}.requires_grad", functools.partial(getattr, value, "requires_grad"))
        elif isinstance(value, np.ndarray):
            self._array(label, value)
        elif isinstance(value, _GENERATORS):
            self.generators[label] = value
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.ModuleType):
            self._python_module(label, value)
        elif isinstance(value, type):
            self._class(label, value)
        else:
            self._container(label, value)
            self._pending += [(label, part) for part in _wrapped(value)]
            self._object(label, value)

    def _array(self, label: str, array: np.ndarray) -> None:
        if array.nbytes <= self._array_bytes:
            self._array_bytes -= array.nbytes
            self.guard(label, array.tobytes)
        else:
            self.guard(label, lambda: array.flat[:: array.size // _SAMPLED + 1].tobytes())

    def _container(self, label: str, items: Any) -> None:
        if isinstance(items, dict | list | deque):
            self.guard(label, items.__len__)
            keys = list(items) if isinstance(items, dict) else range(len(items))
            read = functools.partial(dict.get, items) if isinstance(items, dict) else items.__getitem__
            for key in _sampled(keys):
                self.guard(f"{label}[{key!r:.40}]", functools.partial(read, key))
        elif isinstance(items, set):
            self.guard(label, lambda: hash(frozenset(items)))
        elif isinstance(items, tuple):
            self._pending += [(f"{label}[{index}]", items[index]) for index in _sampled(range(len(items)))]

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if cell != types.CellType():  # one that is still empty cannot have been read
                self.guard(name, functools.partial(getattr, cell, "cell_contents"), named=True)
        if self._is_users(function, code.co_filename):
            global_names, attribute_names = _names_in(code)
            self.found_names |= attribute_names
            for name in global_names:
                self.guard(name, functools.partial(function.__globals__.get, name), named=True)
            self._pending += [("a default", function.__defaults__), ("a default", function.__kwdefaults__)]

    def _python_module(self, label: str, module: types.ModuleType) -> None:
        named = sorted(self.names & vars(module).keys())
        if module.__name__ in _LEADING_TO_GENERATORS:
            self._pending += [(f"{label}.{name}", vars(module)[name]) for name in named]
        elif self._is_users(module, getattr(module, "__file__", None) or "<frozen"):
            self._attributes(label, module, named)

    def _class(self, label: str, kind: type) -> None:
        for base in kind.__mro__:
            if self._is_users(base, _file_of(base)):
                self._attributes(label, base, sorted(self.names & vars(base).keys()))

    def _object(self, label: str, value: Any) -> None:
        kind = type(value)
        self._pending.append((label, kind))
        if isinstance(value, _CONTAINERS) and kind.__module__ in ("builtins", "collections"):
            return
        named = set(self.names.intersection(vars(value) if kind.__dictoffset__ else ()))
        if _is_module(value):
            self._adopt(kind)
            named.update(_read_by_minqat(value))
        if kind.__dictoffset__:
            self._attributes(label, value, sorted(named))
        for name in sorted(self.names & _slots_and_switches(kind)):
            self.guard(f"{label}.{name}", functools.partial(getattr, value, name, None), named=True)

    def _attributes(self, label: str, owner: object, names: Iterable[str]) -> None:
        self.guard(label, vars(owner).__len__)  # for an attribute that is not there yet
        for name in names:
            self.guard(f"{label}.{name}".lstrip("."), functools.partial(vars(owner).get, name), named=True)


def _is_module(value: object) -> bool:
    return any(base.__module__ == "minqat.nn.module" for base in type(value).__mro__)  # which lies above this package


def _read_by_minqat(module: Any) -> set[str]:
    """The attributes of a Module that our own code may read under capture. Of a user's class, it reads only a few."""
    # Every module has two of our classes among its bases, and a third if it is one of our layers.
    is_our_layer = sum(base.__module__.startswith("minqat.") for base in type(module).__mro__) > 2
    members = {name.partition(".")[0] for name, _ in module._members()}
    return (set(vars(module)) if is_our_layer else members | {"checkpointed"}) - set(module._live)


def _slots_and_switches(kind: type) -> set[str]:
    """The attributes that are in no __dict__, and that are cheap and safe to read."""
    slots = {name for base in kind.__mro__ if "__slots__" in vars(base) for name in vars(base)}
    slots = {name for name in slots if isinstance(getattr(kind, name), types.MemberDescriptorType)}
    return slots | set(getattr(kind, "_live", ()) if kind.__module__.startswith("minqat.") else ())


def _sampled(keys: Sequence[Any]) -> Sequence[Any]:
    return keys[:: len(keys) // _ITEMS + 1]


def _wrapped(value: object) -> Iterator[object]:
    """What is called when a method, a partial or a property is."""
    if isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod):
        yield from (getattr(value, "__self__", None), getattr(value, "__func__", None))


def _package(thing: object) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0]


def _file_of(kind: type) -> str:
    if kind.__module__ == "builtins":
        return "<frozen"
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals and the attributes that some code, or code within it, reads. A string may be for `getattr`."""
    instructions = list(dis.get_instructions(code))
    global_names = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    reading = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
    attribute_names = {each.argval for each in instructions if each.opname in reading}
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.isidentifier():
            attribute_names.add(constant)
        elif isinstance(constant, types.CodeType):
            inner_globals, inner_attributes = _names_in(constant)
            global_names.update(inner_globals)
            attribute_names |= inner_attributes
    return tuple(sorted(global_names)), frozenset(attribute_names)
