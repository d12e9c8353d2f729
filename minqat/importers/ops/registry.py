"""The table of translations. A function's signature says what it supports, so that a model is checked before it runs.

Its parameters are the op's inputs in order, then its attrs by name. An input that is annotated `Operand` may be
anything, a `Weight` may not depend on the model's inputs, and any other must be a fixed array. An attr that is
annotated `Literal` may have only those values.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from minqat.core.op import Array
from minqat.importers.foreign import ForeignNode

Ints: TypeAlias = Array | tuple[int, ...]  # an input in one opset is often an attr in another
Role: TypeAlias = Literal["operand", "weight", "fixed"]
Reach: TypeAlias = Literal["activations", "masks", "constants"]  # the most that an op can work on
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Translation:
    function: Callable[..., Any]
    reach: Reach
    results: int | None  # how many outputs it can give, if there is a limit
    ignored: tuple[str, ...]  # attrs that do not change its result
    note: str

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        hints = get_type_hints(self.function)
        return {name: get_args(hint) for name, hint in hints.items() if get_origin(hint) is Literal}

    def parameter(self, position: int) -> inspect.Parameter:
        positional = [each for each in self._signature.parameters.values() if each.kind < each.KEYWORD_ONLY]
        return positional[min(position, len(positional) - 1)]

    def role(self, position: int) -> Role:
        annotation = self.parameter(position).annotation
        return "operand" if "Operand" in annotation else "weight" if "Weight" in annotation else "fixed"

    def objections(self, node: ForeignNode) -> Iterator[str]:
        """What is wrong with a node's attrs, and with its number of inputs."""
        attrs = self.attrs(node)
        for name, value in attrs.items():
            if name not in self._signature.parameters:
                yield f"the attribute {name!r:.40} is not supported"
            elif name in self.choices and value not in self.choices[name]:
                yield f"{name}={value!r:.40} is not supported"
        try:
            self._signature.bind(
                *given_inputs(node), **{k: attrs[k] for k in attrs.keys() & self._signature.parameters}
            )
        except TypeError as error:
            yield f"this form is not supported ({error})"

    def attrs(self, node: ForeignNode) -> dict[str, Any]:
        return {name: value for name, value in node.attrs.items() if name not in self.ignored}


TRANSLATIONS: dict[str, Translation] = {}


def translates(
    *ops: str, reach: Reach = "activations", results: int | None = 1, ignores: str = "", note: str = ""
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys(ops, Translation(function, reach, results, tuple(ignores.split()), note)))
        return function

    return register


def given_inputs(node: ForeignNode) -> tuple[str, ...]:
    """Without the absent ones at the end."""
    return node.inputs[: max((at + 1 for at, name in enumerate(node.inputs) if name), default=0)]


def ints(values: Ints | int) -> list[int]:
    if np.size(values) > 1024:
        raise ValueError(f"{np.size(values):,} numbers are given for a few sizes or axes")
    return [int(each) for each in np.ravel(values)]
