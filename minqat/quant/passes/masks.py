"""The pass that turns a mask which is added to a softmax's scores into structure: the `hide` op.

An observer that saw -1e9 would spread its grid over that, and every real score would round to zero.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minqat.core.graph import Graph, capture, replay_node
from minqat.core.op import Array
from minqat.core.rewrite import Wiring
from minqat.core.tape import Node, setting
from minqat.core.tensor import State, Tensor, call
from minqat.nn.composite import expand_as
from minqat.nn.functional import clamp

HUGE = 1e3  # a score that is lowered by this much is hidden
_ARITHMETIC = ("add", "subtract", "multiply", "divide")
_MOVES = ("reshape", "transpose", "slice")


def is_additive_mask(values: Array) -> bool:
    return values.dtype.kind == "f" and bool(values.any() and ((values == 0) | (values <= -HUGE)).all())


def _gives_flags(node: Node, wiring: Wiring) -> bool:
    """A mask, or a fixed table of 0 and 1, which is how an imported model tells padding by its id."""
    if node.op.name == "embedding" and not wiring.is_learned(node[1]) and node[1].shape[1] == 1:
        return bool(np.isin(wiring.evaluate(node[1]), (0, 1)).all())
    return bool(node.op.role and node.op.role.is_mask)


class MaskInputs(NamedTuple):
    """The numbers of the real inputs that may be masks, by the look of an example."""

    additive: tuple[int, ...] = ()  # of 0 and huge negative numbers
    flags: tuple[int, ...] = ()  # of 0 and 1. One is a mask only if it becomes a huge number that joins scores

    @staticmethod
    def of(example: Sequence[Array]) -> MaskInputs:
        flags = [index for index, x in enumerate(example) if x.dtype.kind in "bf" and ((x == 0) | (x == 1)).all()]
        return MaskInputs(tuple(index for index, x in enumerate(example) if is_additive_mask(x)), tuple(flags))


class _Switch(NamedTuple):
    """A tensor that is `off` where `flags` is 0, and `on` where it is 1."""

    flags: Tensor
    off: float = 0.0
    on: float = 1.0

    @property
    def is_boolean(self) -> bool:
        return {self.off, self.on} <= {0, 1}


class _Masked(NamedTuple):
    """A tensor that is `rest`, or 0 for None, plus a huge negative number where `hidden` is 1 or more."""

    rest: Tensor | None
    hidden: Tensor


class _MaskFinder:
    """Replays every node as it is, and beside that follows what is made of masks. What no result needs is dropped."""

    def __init__(self, graph: Graph, masks: MaskInputs) -> None:
        self._graph, self._wiring, self._masks = graph, Wiring(graph), masks
        self._new: dict[object, Tensor] = {}  # like the next two, by the keys of the old graph
        self._switches: dict[object, _Switch] = {}
        self._masked: dict[object, _Masked] = {}
        self.found = False

    def __call__(self, *inputs: Tensor) -> Any:
        for index, (old, new) in enumerate(zip(self._graph.inputs, inputs)):
            if index in self._masks.additive:
                self._masked[old.key] = _Masked(None, -clamp(new, -1, 0))
            elif index in self._masks.flags:
                self._switches[old.key] = _Switch(new)
        return self._graph.interpret(inputs, self._run)

    def _run(self, node: Node, arguments: list[Any]) -> Sequence[Tensor]:
        self._new.update((old.key, new) for old, new in zip(node.inputs, arguments) if old is not None)
        result = node.outputs[0]
        with setting(scope=node.name.rpartition(".")[0]):
            if node.op.name == "softmax" and (masked := self._masked.get(node[0].key)) and _is_whole(masked, result):
                before = self._wiring.producer(node[0])
                self.found |= not (before and before.op.name == "hide" and before[0].key not in self._masked)
                arguments = [call("hide", *masked)]
            outputs = replay_node(node, arguments)
            if self._graph.is_batched(result):
                if switch := self._as_switch(node, outputs[0]):
                    self._switches[result.key] = switch
                if masked := _from_switch(switch) if switch else self._as_masked(node):
                    self._masked[result.key] = masked
        return outputs

    def _fixed(self, tensor: Tensor) -> Array | None:
        if self._graph.is_batched(tensor) or self._wiring.is_learned(tensor):
            return None
        return self._wiring.evaluate(tensor)

    def _number(self, tensor: Tensor) -> Array | None:
        return self._fixed(tensor) if tensor.size == 1 else None

    def _is_boolean(self, tensor: Tensor) -> bool:
        if switch := self._switches.get(tensor.key):
            return switch.is_boolean
        return (values := self._fixed(tensor)) is not None and bool(np.isin(values, (0, 1)).all())

    def _as_switch(self, node: Node, result: Tensor) -> _Switch | None:
        switches = [self._switches.get(tensor.key) for tensor in node.operands]
        if _gives_flags(node, self._wiring):
            return _Switch(result)
        if not (switch := next(filter(None, switches), None)):
            return None
        if node.op.name in _MOVES or (node.op.name == "take" and node.attrs["indices"].min() >= 0):
            return switch._replace(flags=replay_node(node, [switch.flags])[0])
        if node.op.name not in _ARITHMETIC:
            return None
        numbers = [self._number(tensor) for tensor in node.operands]
        if any(number is not None for number in numbers):
            ends = [np.array(switch[1:], np.float32) if number is None else number.ravel() for number in numbers]
            return _Switch(switch.flags, *node.op.evaluate(*ends)[0].tolist())
        return _Switch(result) if node.op.name == "multiply" and all(map(self._is_boolean, node.operands)) else None

    def _term(self, tensor: Tensor, sign: int = 1) -> _Masked | None:
        """One side of a sum, times its sign, if there is a mask in it."""
        if switch := self._switches.get(tensor.key):
            return _from_switch(_Switch(switch.flags, sign * switch.off, sign * switch.on))
        values = self._fixed(tensor)
        if values is None or not (hidden := sign * values <= -HUGE).any() or hidden.all():
            return self._masked.get(tensor.key) if sign == 1 else None
        rest = np.where(hidden, 0, sign * values)
        return _Masked(State(rest, tensor.dtype) if rest.any() else None, State(hidden, tensor.dtype))

    def _as_masked(self, node: Node) -> _Masked | None:
        if node.op.name in ("add", "subtract"):
            return self._sum(node, 1 if node.op.name == "add" else -1)
        masked = self._masked.get(node[0].key) if node.operands else None
        if node.op.name == "hide":
            scores, hidden = (self._new[tensor.key] for tensor in node.operands)
            return _Masked(masked.rest, masked.hidden + abs(hidden)) if masked else _Masked(scores, hidden)
        if masked is None:
            return None
        if node.op.name in ("multiply", "divide") and (number := self._number(node[1])) is not None:
            rest = None if masked.rest is None else replay_node(node, [masked.rest, self._new[node[1].key]])[0]
            return masked._replace(rest=rest) if 1 / 32 <= number.item() <= 32 else None  # still huge, and negative
        if node.op.name in _MOVES and masked.rest is None and masked.hidden.shape == node[0].shape:
            return _Masked(None, replay_node(node, [masked.hidden])[0])
        if node.op.name in _MOVES and _is_whole(masked, node[0]):
            assert masked.rest is not None
            return _Masked(
                *(replay_node(node, [each])[0] for each in (masked.rest, expand_as(masked.hidden, masked.rest)))
            )
        return None

    def _sum(self, node: Node, sign: int) -> _Masked | None:
        terms = [self._term(node[0]), self._term(node[1], sign)]
        if not any(terms if sign == 1 else terms[1:]):
            return None
        rests = [
            term.rest if term else self._unfilled(*sides)
            for term, sides in zip(terms, (node.operands, node.operands[::-1]))
        ]
        present = [rest for rest in rests if rest is not None]
        hidden = functools.reduce(operator.add, [term.hidden for term in terms if term])
        return _Masked(functools.reduce(operator.add, present) if present else None, hidden)

    def _unfilled(self, scores: Tensor, mask: Tensor) -> Tensor:
        """`masked_fill` zeroes the scores that it hides, which they no longer need."""
        product = self._wiring.match(scores, "multiply")
        if product and product[0][0].shape == scores.shape and self._is_one_where_seen(product[0][1], mask):
            scores = product[0][0]
        return self._new[scores.key]

    def _is_one_where_seen(self, factor: Tensor, mask: Tensor) -> bool:
        kept, added = self._switches.get(factor.key), self._switches.get(mask.key)
        if kept and added:
            return kept.flags is added.flags and (kept.on if added.off else kept.off) == 1
        factors, terms = self._fixed(factor), self._fixed(mask)
        return factors is not None and terms is not None and bool(((factors == 1) | (terms <= -HUGE)).all())


def _is_whole(masked: _Masked, tensor: Tensor) -> bool:
    return masked.rest is not None and masked.rest.shape == tensor.shape


def _from_switch(switch: _Switch) -> _Masked | None:
    if switch.off == 0 and switch.on <= -HUGE:
        return _Masked(None, switch.flags)
    return _Masked(None, 1 - switch.flags) if switch.on == 0 and switch.off <= -HUGE else None


def masks_as_structure(graph: Graph, masks: MaskInputs) -> tuple[Graph, list[int]]:
    """The same function, where it matters. Also those of the additive inputs that are used as nothing else."""
    if not any(node.op.name == "softmax" for node in graph.nodes):
        return graph, []
    finder = _MaskFinder(graph, masks)
    found = capture(finder, [x.spec for x in graph.inputs], graph.inputs[0].device)
    if not finder.found:
        return graph, []
    readers = [Wiring(found).consumers(found.inputs[index]) for index in masks.additive]
    only_masks = [[reader and reader.op.name for reader in each] == ["clip"] for each in readers]
    return found, list(itertools.compress(masks.additive, only_masks))


def mask_reaches(graph: Graph) -> dict[object, float]:
    """By key, how far from zero each tensor can go that is made of masks alone, such as a count of tokens.

    The samples that calibrate a model may all be shorter than those that it will be given.
    """
    wiring, reaches = Wiring(graph), dict[object, float]()
    probes: dict[object, Array] = {}  # three samples: all flags set, only the first, and all but the first
    for node in wiring.nodes:
        result, batched = node.outputs[0], [tensor for tensor in node.operands if graph.is_batched(tensor)]
        if _gives_flags(node, wiring):
            first = np.arange(math.prod(result.shape[1:])) == 0
            probes[result.key] = np.array([first | True, first, ~first], result.dtype).reshape(3, *result.shape[1:])
        elif batched and all(tensor.key in probes and tensor.shape[:1] == result.shape[:1] for tensor in batched):
            is_fixed = all(graph.is_batched(tensor) or not wiring.is_learned(tensor) for tensor in node.operands)
            if is_fixed and node.op.role and node.op.role.kind != "vanishes":
                probes[result.key] = wiring.evaluate(result, probes)
        if result.key in probes:
            reaches[result.key] = float(np.abs(np.nan_to_num(probes[result.key], posinf=0, neginf=0)).max())
    return {key: reach if reach < 1e30 else 0.0 for key, reach in reaches.items()}
