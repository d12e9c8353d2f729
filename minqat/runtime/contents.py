"""How a guard reads what a container or an array holds, at a cost that stays small beside a step's."""

from __future__ import annotations

import array
import ctypes
import functools
import gc
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minqat.core.device import Device
from minqat.core.tensor import Tensor

PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, np.generic, np.dtype, Device)
BUILT_IN = (dict, list, tuple, set, deque)
BUFFERS = (bytearray, array.array, ctypes.Array, ctypes._SimpleCData)
ITEMS = 1024  # that get a guard each, in a large container and all within it
_SMALL = 64  # a container of up to this many items is always followed whole
_AT_ONCE = 64  # plain values that are compared in the time that one guard takes
_SAMPLED = 256  # values of an array that is past the budget
_WHOLE_FRAME = {"values", "to_numpy", "iloc", "loc", "iat", "at"}

Read = Callable[[], Any]


def item_reads(items: dict[Any, Any] | Sequence[Any], allowance: int) -> tuple[list[tuple[str, Read]], int]:
    """Reads that cover a container, each with a suffix for its label, and the allowance of each item's own items."""
    reads: list[tuple[str, Read]] = [("", items.__len__)]
    if isinstance(items, OrderedDict):
        reads.append(("", lambda: hash(tuple(items))))
    is_dict = isinstance(items, dict)
    keys: Sequence[Any] = list(dict.keys(items)) if isinstance(items, dict) else range(len(items))
    get = functools.partial(dict.get, items) if is_dict else items.__getitem__
    if type(items) in BUILT_IN and 16 < len(keys) <= _AT_ONCE * allowance:
        snapshot = type(items)(items)  # type: ignore[call-arg]
        if all(isinstance(value, PLAIN) for value in (snapshot.values() if isinstance(snapshot, dict) else snapshot)):
            return [*reads, ("", lambda: items == snapshot)], allowance
    if len(keys) > _SMALL:
        stride = (len(keys) - 1) // allowance + 1
        layers = [key for key in keys[: 8 * ITEMS] if callable(get(key)) or isinstance(get(key), Tensor)]
        keys = list(dict.fromkeys([*keys[::stride], *layers])) if stride > 1 else keys
        allowance = max(1, allowance // len(keys))
    return [*reads, *((f"[{key!r:.40}]", functools.partial(get, key)) for key in keys)], allowance


def array_read(values: np.ndarray, whole: bool) -> Read:
    return values.tobytes if whole else lambda: values.flat[:: values.size // _SAMPLED + 1].tobytes()


def foreign_arrays(value: Any, names: Collection[str]) -> Iterator[Callable[[], np.ndarray]]:
    """The arrays behind a pandas or a PyTorch object. Of a frame, only the columns that the code can mean."""
    package = type(value).__module__.partition(".")[0]
    if package == "torch" and hasattr(value, "is_cpu") and value.is_cpu and "bfloat" not in str(value.dtype):
        yield lambda: value.detach().numpy()
    elif package == "pandas" and type(value).__name__ == "Series":
        yield value.to_numpy
    elif package == "pandas" and type(value).__name__ == "DataFrame":
        yield lambda: np.array(value.shape)
        for column in value.columns[:_SMALL] if _WHOLE_FRAME.intersection(names) else filter(names.__contains__, value):
            yield lambda column=column: value[column].to_numpy()  # type: ignore[misc]


def unless_method(owner: object, name: str) -> object:
    """An attribute. A method is a new object at each read, so its function stands for it."""
    value = getattr(owner, name, None)
    return getattr(value, "__func__", None) if isinstance(value, types.MethodType | types.BuiltinMethodType) else value


def holds_values(value: object) -> bool:
    """Whether a library's object is a container, so that its methods may read any of its attributes."""
    return isinstance(value, Mapping | Sequence) or isinstance(getattr(type(value), "value", None), property)


def wrapped(value: object) -> Iterator[object]:
    """What is reached through a method, a partial, a property, a weak reference or a view of a dict."""
    if isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, functools.cached_property):
        yield value.func
    elif isinstance(value, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod):
        yield from (getattr(value, "__self__", None), getattr(value, "__func__", None))
    elif isinstance(value, weakref.ref):
        yield value()
    elif isinstance(value, types.MappingProxyType | type({}.values()) | type({}.items())):
        yield from gc.get_referents(value)
