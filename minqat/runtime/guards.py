"""Guards: quick checks that nothing which a function can read has changed since its graph was captured.

Starting from the function, this follows closures, defaults, globals, imports, containers, and each attribute whose
name the code mentions. Every place on the way becomes a guard, which holds while the same object is there. A guard that
fails needlessly costs only a new capture, so the search errs on that side.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import operator
import os
import random
import site
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minqat.core.tensor import Tensor
from minqat.runtime import contents
from minqat.runtime.bytecode import mentions
from minqat.runtime.contents import PLAIN, Read

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_LEADING_TO_GENERATORS = ("numpy", "numpy.random", "random")
_BUILDING = {"__new__", "__init__", "__post_init__"}
_NEVER_COMPUTING = {"__repr__", "__str__", "__del__", "__getstate__", "__setstate__", "__deepcopy__", *_BUILDING}
_ANY_NAME = "*"  # among the names, once code reads attributes that it does not name
_MINQAT = str(Path(__file__).parents[1] / "_")[:-1]
_INSTALLED = ("<frozen", str(Path(random.__file__).parent), *site.getsitepackages(), str(site.USER_SITE))
_ARRAY_BYTES = 1 << 20  # compared at each call, besides as much as the graph's own constants take
_GONE = (LookupError, ValueError, ReferenceError)  # a list is shorter, or a variable was deleted


class Guard(NamedTuple):
    label: str  # as the user would write it
    read: Read
    value: Any
    is_setting: bool = False  # whether it is a number in a variable, an attribute or a container


class Guards:
    """`constant_bytes` is the size of the arrays that the function copied into its graph. `reads` are more guards."""

    def __init__(self, root: object, constant_bytes: int = 0, reads: Iterable[tuple[str, Read]] = ()) -> None:
        # Code that is found late may name an attribute of an object that was found early.
        search = _Search(root, frozenset(["forward"]), _ARRAY_BYTES + 2 * constant_bytes)
        while search.found_names > search.names:
            search = _Search(root, frozenset(search.found_names), _ARRAY_BYTES + 2 * constant_bytes)
        self.generators = search.generators
        self._guards = search.guards + [Guard(label, read, read()) for label, read in reads]
        self._reads, self._values = [each.read for each in self._guards], [each.value for each in self._guards]

    def broken(self) -> Guard | None:
        """A guard that no longer holds, if there is one."""
        try:
            now = list(map(operator.call, self._reads))
        except _GONE:
            return next((guard for guard in self._guards if not _holds(guard)), None)
        for index in itertools.compress(itertools.count(), map(operator.is_not, now, self._values)):
            if not _equal(now[index], self._values[index]):
                return self._guards[index]
        return None


def _holds(guard: Guard) -> bool:
    try:
        return _equal(guard.read(), guard.value)
    except _GONE:
        return False


def _equal(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, PLAIN) and bool(now == then))


class _Search:
    """Breadth first, so that the budget for arrays goes to the nearest."""

    def __init__(self, root: object, names: frozenset[str], array_bytes: int) -> None:
        self.names, self.found_names, self._array_bytes = names, set(names), array_bytes
        self.guards: list[Guard] = []
        self.generators: dict[str, Any] = {}  # by label
        self._packages = {_package(getattr(root, "func", root))}  # installed ones whose code counts as the user's
        self._seen: dict[int, object] = {}
        self._classes: set[type] = set()
        self._pending = deque([("", root, contents.ITEMS)])
        while self._pending:
            label, value, self._allowance = self._pending.popleft()
            if not isinstance(value, PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                with suppress(*_GONE):  # another thread is changing it
                    self._visit(label, value)

    def _follow(self, label: str, value: object) -> None:
        self._pending.append((label, value, contents.ITEMS if callable(value) else self._allowance))

    def _guard(self, label: str, read: Read, named: bool = False) -> None:
        value = read()
        # A tensor with no values is one that a capture has put aside, and that no later one may read.
        if not (isinstance(value, Tensor) and value.data is None):
            self.guards.append(Guard(label, read, value, named and isinstance(value, int | float)))
            self._follow(label, value)

    def _is_users(self, thing: object, file: str) -> bool:
        """A library's own globals and classes hold no setting of the user's, and following them would never end."""
        return not file.startswith(_MINQAT) and (not file.startswith(_INSTALLED) or _package(thing) in self._packages)

    def _named(self, available: Iterable[str]) -> set[str]:
        if _ANY_NAME in self.names:
            return {name for name in available if not str(name).startswith("_") or name in self.names}
        return set(self.names.intersection(available))

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, Tensor):  # a replay reads its values afresh
            if self.names & {"requires_grad", "parameters", "named_parameters"}:
                self._guard(f"{label}.requires_grad", functools.partial(getattr, value, "requires_grad"))
        elif isinstance(value, np.ndarray):
            self._guard(label, contents.array_read(value, self._affords(value)))
        elif isinstance(value, _GENERATORS):
            self.generators[label] = value
        elif isinstance(value, types.FunctionType):
            self._function(label, value)
        elif isinstance(value, types.ModuleType):
            self._python_module(label, value)
        elif isinstance(value, type):
            self._class(label, value, may_be_called=True)
        else:
            self._object(label, value)
            self._container(label, value)

    def _affords(self, array: np.ndarray) -> bool:
        if array.nbytes <= 16 * self._allowance:  # so that a data set does not crowd out a few class weights
            return True
        if affords := array.nbytes <= self._array_bytes:
            self._array_bytes -= array.nbytes
        return affords

    def _container(self, label: str, value: Any) -> None:
        if isinstance(value, dict | list | deque | tuple):
            reads, self._allowance = contents.item_reads(value, self._allowance)
            for suffix, read in reads:
                if isinstance(value, tuple):
                    self._follow(label + suffix, read())
                else:
                    self._guard(label + suffix, read, named=bool(suffix))
        elif isinstance(value, ContextVar):
            self._guard(label, functools.partial(value.get, None))
        elif isinstance(value, set):
            self._guard(label, lambda: hash(frozenset(value)))
        elif isinstance(value, contents.BUFFERS) and memoryview(value).nbytes <= _ARRAY_BYTES:
            self._guard(label, lambda: bytes(value))
        for part in contents.wrapped(value):
            self._follow(label, part)
        for array in contents.foreign_arrays(value, self.names):
            if array().dtype.kind != "O":
                self._guard(label, functools.partial(_current_bytes, array, self._affords(array())))

    def _function(self, label: str, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if cell != types.CellType():  # one that is still empty cannot have been read
                self._guard(name, functools.partial(getattr, cell, "cell_contents"), named=True)
        if not self._is_users(function, code.co_filename):
            return
        found = mentions(code)
        self.found_names |= found.attributes | ({_ANY_NAME} if found.reflects else set())
        by_name = found.attributes & function.__globals__.keys() if "globals" in found.global_names else frozenset()
        for name in sorted(found.global_names | by_name):
            self._guard(name, functools.partial(function.__globals__.get, name), named=True)
        for name in sorted(found.imports):
            with suppress(ImportError):
                name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
                self._follow(name, sys.modules.get(name))
                self._follow(top := name.partition(".")[0], sys.modules.get(top))
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, part):
                self._guard(f"{function.__name__}.{part}", functools.partial(getattr, function, part))
        if named := self._named(vars(function)):
            self._attributes(label, function, named)

    def _python_module(self, label: str, module: types.ModuleType) -> None:
        if module.__name__ in _LEADING_TO_GENERATORS:
            for name in sorted(self.names & vars(module).keys()):
                self._follow(f"{label}.{name}", vars(module)[name])
        elif module is os and self.names & {"environ", "getenv"}:
            self._follow("os.environ", os.environ)
        elif self._is_users(module, getattr(module, "__file__", None) or "<frozen"):
            # Any name would bring in all the module's functions, and all that they can reach.
            values = {name for name in self._named(vars(module)) if not callable(vars(module)[name])}
            self._attributes(label, module, values | (self.names & vars(module).keys()))

    def _class(self, label: str, kind: type, may_be_called: bool = False) -> None:
        if kind in self._classes and not may_be_called:
            return
        self._classes.add(kind)
        for base in kind.__mro__:
            if self._is_users(base, _file_of(base)):
                methods = {name for name, member in vars(base).items() if isinstance(member, types.FunctionType)}
                operators = {name for name in methods if name.startswith("__")} - _NEVER_COMPUTING
                named = (self._named(vars(base)) - methods) | (self.names & vars(base).keys())
                self._attributes(label, base, named | operators | (_BUILDING & methods if may_be_called else set()))

    def _object(self, label: str, value: Any) -> None:
        kind: type = type(value)
        if isinstance(value, contents.BUILT_IN) and kind.__module__ in ("builtins", "collections"):
            return
        attributes = list(vars(value)) if kind.__dictoffset__ else []
        if kind in (threading.local, *weakref.ProxyTypes):
            for name in sorted(self._named(dir(value))):
                self._guard(f"{label}.{name}", functools.partial(contents.unless_method, value, name), named=True)
            return
        if hasattr(kind, "_members"):  # a Module
            self._packages.add(_package(kind))
            own = self._named(attributes) if self._is_users(kind, _file_of(kind)) else self.names & set(attributes)
            named = own | _read_by_minqat(value)
        elif self._is_users(kind, _file_of(kind)) or "Namespace" in kind.__name__ or is_dataclass(kind):
            named = self._named(attributes)
        else:
            named = set(attributes if contents.holds_values(value) else self.names.intersection(attributes))
            named.update({"__wrapped__", "pyfunc", "py_func"}.intersection(attributes))  # what a decorator calls
        self._class(label, kind)
        if kind.__dictoffset__:
            self._attributes(label, value, named)
        for name in sorted(self._named(_slots(kind)) | self.names.intersection(_switches(kind))):
            self._guard(f"{label}.{name}", functools.partial(getattr, value, name, None), named=True)

    def _attributes(self, label: str, owner: object, names: Iterable[str]) -> None:
        self._guard(label, vars(owner).__len__)  # for an attribute that is not there yet
        for name in sorted(names, key=str):
            self._guard(f"{label}.{name}".lstrip("."), functools.partial(vars(owner).get, name), named=True)


def _current_bytes(array: Callable[[], np.ndarray], whole: bool) -> bytes:
    return contents.array_read(array(), whole)()


def _read_by_minqat(module: Any) -> set[str]:
    """The attributes of a Module that our own code may read under capture: its parts, and our layers' settings."""
    kind: type = type(module)
    members = {name.partition(".")[0] for name, _ in module._members()}
    if _layer_settings(kind):  # such as Sequential, which holds plain functions too
        members.update(name for name, value in vars(module).items() if callable(value))
    return (members | {"checkpointed"} | (_layer_settings(kind) & vars(module).keys())) - set(module._live)


@functools.lru_cache(1024)
def _layer_settings(kind: type) -> frozenset[str]:
    """Every name in those of a module's classes that are minqat's layers. Module itself names nothing but switches."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("minqat.") and hasattr(base, "forward")]
    members = [getattr(member, "fget", member) for base in ours[:-1] for member in vars(base).values()]
    codes = [member.__code__ for member in members if isinstance(member, types.FunctionType)]
    return frozenset(name for code in codes for name in (*code.co_names, *mentions(code).attributes))


@functools.lru_cache(1024)
def _slots(kind: type) -> frozenset[str]:
    names = {name for base in kind.__mro__ if "__slots__" in vars(base) for name in vars(base)}
    return frozenset(name for name in names if isinstance(getattr(kind, name), types.MemberDescriptorType))


def _switches(kind: type) -> Iterable[str]:
    """Those of a layer of ours. A replay reads them afresh, so they matter only where the user's code names them."""
    return getattr(kind, "_live", ()) if kind.__module__.startswith("minqat.") else ()


def _package(thing: object) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0]


def _file_of(kind: type) -> str:
    if kind.__module__ == "builtins":
        return "<frozen"
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
