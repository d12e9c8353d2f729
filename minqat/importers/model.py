"""The module that `import_model` returns."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minqat.core.errors import MinqatError, as_array, require_type, suggest
from minqat.core.op import Spec
from minqat.core.tape import context
from minqat.core.tensor import Tensor
from minqat.importers.foreign import ForeignGraph, Port
from minqat.importers.program import Program
from minqat.importers.translation import Translated, translate, translate_open_batch
from minqat.importers.values import REAL, MixingError
from minqat.nn.functional import require_indices
from minqat.nn.module import Module, Parameter
from minqat.ops.common import require

log = logging.getLogger("minqat")

OpenShape = tuple[int | None, ...]
_INDEX = np.dtype(np.int32)
_KEPT_GRAPHS = 8


class ImportedModel(Module):
    """Takes the source's inputs, in its order and layout, with any number of samples along axis 0.

    A source that does not keep its samples apart along axis 0 has a `batch_obstacle`, which says why. It is called just
    as the source is, or with several such inputs stacked along one more axis, which is what `prepare` needs.
    """

    is_imported = True
    _live = (*Module._live, "_program", "_graphs", "batch_obstacle", "_shapes")

    def __init__(self, source: ForeignGraph, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        self._weights: dict[str, Parameter] = {}
        self._shapes = _settled(source.inputs, shapes or {})  # with the source's own first axis
        self._program = program = Program(source, self._weights)
        self._graphs: dict[tuple[Spec, ...], Translated] = {}
        self.input_names, self.output_names = tuple(port.name for port in program.inputs), tuple(program.outputs)
        self.input_dtypes = tuple(_dtype_taken(port, port.name in program.counts) for port in program.inputs)
        self.batch_obstacle: str | None = None
        firsts = {shape[:1] for shape in self._shapes}
        if () in firsts or len(firsts - {(None,)}) > 1:
            self._give_up_batch("Its inputs do not share their first axis.")

        if all(None not in shape[1:] for shape in self._shapes):
            dtypes = [_INDEX if name in program.counts else REAL for name in self.input_names]
            whole = [tuple(size or self._batch or 1 for size in shape) for shape in self._shapes]
            if self.batch_obstacle or not self._by_sample([Spec(s[1:], dtype) for s, dtype in zip(whole, dtypes)]):
                self._translated(list(map(Spec, whole, dtypes)))

    @property
    def input_shapes(self) -> tuple[OpenShape, ...]:
        """Of one sample, with None for an axis that each call settles."""
        return tuple(shape if self.batch_obstacle else shape[1:] for shape in self._shapes)

    @property
    def _batch(self) -> int | None:
        return next((shape[0] for shape in self._shapes if shape and shape[0]), None)

    def _members(self) -> Iterator[tuple[str, Any]]:
        return iter(self._weights.items())

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if len(inputs) != len(self.input_names):
            raise MinqatError(f"The model takes the inputs {', '.join(self.input_names)}, but got {len(inputs)}.")
        return super().__call__(*map(self._held, self.input_names, inputs), **options)

    def _held(self, name: str, x: Any) -> Tensor:
        """Pixels may come as whole numbers, and categories as real ones."""
        is_index = name in self._program.counts
        if isinstance(x, Tensor) and (context.graph is not None or (x.dtype.kind == "i") == is_index):
            is_flags = x.dtype.kind == "f" and self._program.counts.get(name) == 2
            wanted = "whole numbers" if is_index else "real values"
            require(is_flags or (x.dtype.kind == "i") == is_index, f"Input {name!r} takes {wanted}, not {x.dtype}.")
            return x
        array = as_array(x, f"Input {name!r}")
        require(np.can_cast(array.dtype, np.float64), f"Input {name!r} must hold numbers, not {array.dtype}.")
        if is_index and array.dtype.kind not in "iu":
            require((array % 1 == 0).all(), f"Input {name!r} takes whole numbers.")
            array = array.astype(np.int64)
        return Tensor(array if is_index or array.dtype == np.float64 else array.astype(REAL), device=self.device)

    def forward(self, *inputs: Tensor) -> Any:
        for name, x in zip(self.input_names, inputs):
            if count := self._program.counts.get(name):
                require_indices(
                    x, count, f"Input {name!r} holds {'a mask' if count == 2 else 'indices'}, and its value"
                )
        outputs = self._run_by_sample(inputs) or self._run_whole(inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _run_by_sample(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...] | None:
        if self.batch_obstacle:
            return None
        self._require_shapes(inputs, stacked=True)
        if (translated := self._by_sample([Spec(x.shape[1:], x.dtype) for x in inputs])) is None:
            return None
        outputs: tuple[Tensor, ...] = translated.graph(*inputs)
        if self.output_names[0] in translated.moved and len(inputs[0]) == 1 and context.graph is None:
            return tuple(y.reshape(shape) for y, shape in zip(outputs, translated.shapes))  # just as the source does
        return outputs

    def _run_whole(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        is_stacked = inputs[0].ndim > len(self._shapes[0])
        if not is_stacked and context.graph is not None:
            raise MinqatError(
                f"The model does not take a batch along axis 0. {self.batch_obstacle} Export it with the batch first, "
                "or stack whole inputs along one more axis."
            )
        self._require_shapes(inputs, is_stacked)
        stacks = inputs if is_stacked else [x.reshape(1, *x.shape) for x in inputs]
        outputs = self._translated([Spec(x.shape[1:], x.dtype) for x in stacks]).graph(*stacks)
        return outputs if is_stacked else tuple(y.reshape(y.shape[1:]) for y in outputs)

    def _require_shapes(self, inputs: Sequence[Tensor], stacked: bool) -> None:
        for name, x, shape in zip(self.input_names, inputs, self.input_shapes):
            sizes = x.shape[stacked:]
            fits = x.ndim == stacked + len(shape) and all(each in (None, size) for each, size in zip(shape, sizes))
            wanted = ", ".join(["batch"] * stacked + [str(size or "any") for size in shape])
            require(fits and x.size, f"Input {name!r} must have shape ({wanted}), not {x.shape}.")
        require(not stacked or len(set(map(len, inputs))) == 1, "The inputs have different numbers of samples.")

    def _by_sample(self, samples: Sequence[Spec]) -> Translated | None:
        try:
            return self._translated(samples)
        except MixingError as error:
            self._give_up_batch(str(error).partition("\n")[0])
            return None

    def _give_up_batch(self, obstacle: str) -> None:
        self.batch_obstacle = obstacle
        self._graphs.clear()
        log.warning("The model does not take a batch along axis 0, so a sample is one whole input. %s", obstacle)

    def _translated(self, samples: Sequence[Spec]) -> Translated:
        if (key := tuple(samples)) not in self._graphs:
            if self.batch_obstacle or self._batch:
                result = translate(self._program, self._weights, key, None if self.batch_obstacle else self._batch)
            else:
                result = translate_open_batch(self._program, self._weights, key)
            if self.output_names[0] in result.moved and self._batch != 1:
                raise MixingError(f"Output {self.output_names[0]!r:.80} does not have the batch on axis 0.")
            if result.moved and not self._graphs:
                log.warning("These outputs get their batch on axis 0, unlike the source's: %s", ", ".join(result.moved))
            self._graphs = dict([*self._graphs.items(), (key, result)][-_KEPT_GRAPHS:])
        return self._graphs[key]


def _dtype_taken(port: Port, is_index: bool) -> str:
    if not is_index:
        return REAL.name
    return port.dtype.name if port.dtype.kind in "bi" else "int64"


def _settled(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> list[OpenShape]:
    require_type(shapes, Mapping, "shapes must be a dict from the names of inputs to their shapes")
    settled = {port.name: port.shape for port in ports}
    for name, given in shapes.items():
        require(name in settled, f"shapes names {name!r}, which is not an input. {suggest(str(name), settled)}")
        sizes, own = as_array(given, f"The shape of {name!r}"), settled[name][1:]
        fits = sizes.shape == (len(own),) and (not own or (sizes.dtype.kind in "iu" and sizes.min() > 0))
        if not fits or any(each not in (None, size) for each, size in zip(own, sizes)):
            wanted = ", ".join(str(size or "any") for size in own)
            raise MinqatError(f"Without its batch axis, input {name!r} has shape ({wanted}), and not {given!r}.")
        settled[name] = (*settled[name][:1], *sizes.tolist())
    return list(settled.values())
