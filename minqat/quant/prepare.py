"""`prepare` a float model for quantization, `calibrate` it, and `compare` what training then gains."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from minqat.core.errors import MinqatError, require_type, suggest
from minqat.core.graph import Graph, capture
from minqat.core.op import Array, Spec
from minqat.core.tape import no_grad
from minqat.core.tensor import Tensor, held_as
from minqat.nn.module import Module
from minqat.quant.fake_quantize import FakeQuantize, Quantizer
from minqat.quant.learned import LearnedFakeQuantize, LearnedWeightQuantizer
from minqat.quant.passes.folding import fold_batch_norms
from minqat.quant.passes.placement import Placement
from minqat.quant.recipe import Recipe, matches
from minqat.runtime.plan import Plan

Batch = Any  # an array or a tensor, or a tuple of them for a model with several inputs


class Prepared(Module):
    """A copy of a model whose graph has fake quantizers in it. It trains like any module."""

    def __init__(self, model: Module, graph: Graph, quantizers: dict[str, Quantizer], recipe: Recipe) -> None:
        self.model, self.quantizers, self.graph, self.recipe = model, quantizers, graph, recipe

    def _observed(self) -> list[FakeQuantize]:
        return [q for q in self.quantizers.values() if isinstance(q, FakeQuantize) and q.observer]

    def _calibrated(self) -> list[FakeQuantize | LearnedWeightQuantizer]:
        """The quantizers whose grids `calibrate` sets."""
        return [*self._observed(), *(q for q in self.quantizers.values() if isinstance(q, LearnedWeightQuantizer))]

    @property
    def is_calibrated(self) -> bool:
        return all(quantizer.is_calibrated for quantizer in self._calibrated())

    @property
    def quantizing(self) -> bool:
        """Whether any quantizer rounds. Setting it switches them all."""
        return any(quantizer.quantizing for quantizer in self.quantizers.values())

    @quantizing.setter
    def quantizing(self, on: bool) -> None:
        for quantizer in self.quantizers.values():
            quantizer.quantizing = on

    @property
    def observing(self) -> bool:
        """Whether training moves any activation's grid. Setting it switches them all."""
        return any(quantizer.observing for quantizer in self._observed())

    @observing.setter
    def observing(self, on: bool) -> None:
        for quantizer in self._observed():
            quantizer.observing = on

    def forward(self, *inputs: Tensor) -> Any:
        if self.quantizing and not self.is_calibrated:
            raise MinqatError("The prepared model has no ranges yet. Call calibrate(model, batches) first.")
        for x in inputs:
            require_type(x, Tensor, "An input must be a Tensor or a NumPy array")
        require_like_example(self.graph, inputs)
        # Learned grids listen only to `calibrate`, which captures a plan of its own. Others need not pay for them.
        graph, learned = copy.copy(self.graph), LearnedFakeQuantize | LearnedWeightQuantizer
        graph.reports = [r for r in graph.reports if not isinstance(r.listener, learned) or r.listener.listening]
        return graph(*inputs)


def require_like_example(graph: Graph, inputs: Sequence[Tensor | Array]) -> None:
    for index, (x, example) in enumerate(zip(inputs, graph.inputs)):
        if x.shape[1:] != example.shape[1:] or x.ndim != example.ndim:
            wanted = ", ".join(["batch", *map(str, example.shape[1:])])
            raise MinqatError(f"Input {index} must have shape ({wanted}), like the example, not {x.shape}.")


def _arrays(batch: Batch) -> list[Array]:
    return [np.asarray(part) for part in (batch if isinstance(batch, tuple | list) else [batch])]


def _example_arrays(model: Module, example: Batch) -> list[Array]:
    if isinstance(example, Recipe):
        raise MinqatError("An example batch comes before the recipe: prepare(model, example, recipe).")
    arrays = _arrays(example)
    if not all(array.ndim for array in arrays):
        raise MinqatError("Every array of the example needs a batch axis.")
    try:
        inspect.signature(model.forward).bind(*arrays)
    except TypeError as error:
        raise MinqatError(
            f"The example must be a NumPy array for each input of forward, and it has {len(arrays)}: {error}."
        ) from None
    return arrays


def prepare(model: Module, example: Batch, recipe: Recipe | None = None) -> Prepared:
    """A copy of `model` with a fake quantizer wherever the integer model will round.

    `example` is one batch, of which only the shapes and dtypes matter. Batch norms are folded into their layers
    with the running statistics that they have now, so train the float model first.
    """
    if isinstance(model, Prepared):
        raise MinqatError("The model is already prepared. To change its recipe, prepare its .model again.")
    require_type(model, Module, "The first argument of prepare(model, example, recipe) must be a Module")
    require_type(recipe, Recipe | None, "The third argument of prepare(model, example, recipe) must be a Recipe")
    recipe, training, model = recipe or Recipe(), model.training, copy.deepcopy(model)
    arrays = _example_arrays(model, example)

    def specs(batch: int) -> list[Spec]:
        return [Spec((batch, *array.shape[1:]), held_as(array, model.device)) for array in arrays]

    # Odd sizes, so that the batch axis is not mistaken for another or broadcast against one.
    try:
        graph = capture(model.train(), specs(101), model.device)
    except MinqatError as error:
        if "(101," not in str(error):
            raise
        raise MinqatError(f"{error} Here 101 stands for the batch axis, which comes first in the example.") from None
    _require_same(graph, capture(model, specs(103), model.device), "the batch size")
    _require_same(graph, capture(model.eval(), specs(101), model.device), "train or eval mode")

    wide = [f"{path}.{scope}".lstrip(".") for path, part in model.named_modules().items() for scope in part.wide_scopes]
    placement = Placement(fold_batch_norms(graph, model.device), recipe, wide)
    prepared = Prepared(model, capture(placement, specs(101), model.device), placement.quantizers, recipe)
    names = placement.names
    for pattern in recipe.overrides:
        if not any(matches(name, pattern) for name in names):
            scopes = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
            raise MinqatError(f"The override for {pattern!r} matches nothing in the model. {suggest(pattern, scopes)}")
    return prepared.to(model.device).train(training)


def _require_same(graph: Graph, other: Graph, cause: str) -> None:
    def outline(each: Graph) -> Iterator[tuple[Any, ...]]:
        for node in each.needed():
            constants = [t.numpy() for t in node.operands if t.data is not None and t.key not in shared]
            yield node.name, node.attrs, [(constant.shape, constant.tobytes()) for constant in constants]

    shared = set.intersection(*[{t.key for node in each.nodes for t in node.operands} for each in (graph, other)])
    for ours, theirs in itertools.zip_longest(outline(graph), outline(other)):
        if ours != theirs:
            raise MinqatError(
                f"At {(ours or theirs)[0]}, the model's ops depend on {cause}, so no one graph describes it."
            )


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    training = model.training
    model.eval()
    try:
        with no_grad():
            yield
    finally:
        model.train(training)


def calibrate(
    model: Prepared,
    batches: Iterable[Batch],
    *,
    threads: int | None = None,
    max_memory: int | str | None = None,
    mpi: bool = False,
) -> None:
    """Set every activation's range afresh from the first `recipe.calibration_batches` batches.

    They run in float with dropout off, and count equally. Arrays past the model's inputs, such as labels, are
    ignored. If a batch is refused, the model stays as it was. The options are those of `Plan`.
    """
    if not isinstance(model, Prepared):
        raise MinqatError("Only a prepared model can be calibrated. Call prepare(model, example) first.")
    batches = [batches] if hasattr(batches, "__array__") else batches
    require_type(batches, Iterable, "calibrate takes a batch or a list of batches")
    before, switches = model.state_dict(), [quantizer.quantizing for quantizer in model.quantizers.values()]
    run, count = Plan(model, threads=threads, max_memory=max_memory, mpi=mpi), 0
    try:
        model.quantizing = False
        for quantizer in model._calibrated():
            quantizer.calibrating(True)
        with evaluating(model):
            for batch in itertools.islice(batches, model.recipe.calibration_batches):
                run(*_arrays(batch)[: len(model.graph.inputs)])
                count += 1
        if not count:
            raise MinqatError("There were no batches to calibrate on.")
    except BaseException:
        _end_calibration(model, switches)
        model.load_state_dict(before)
        raise
    _end_calibration(model, switches)


def _end_calibration(model: Prepared, switches: Sequence[bool]) -> None:
    for quantizer in model._calibrated():
        quantizer.calibrating(False)
    for each, on in zip(model.quantizers.values(), switches):
        each.quantizing = on


class Comparison(NamedTuple):
    """Errors, where lower is better."""

    float_error: float
    ptq_error: float
    qat_error: float

    @property
    def gain(self) -> float:
        """The share of PTQ's error that QAT removes: 1/3 for an error of 2 against 3."""
        return error_reduction(self.ptq_error, self.qat_error)


def error_reduction(before: float, after: float) -> float:
    return 1 - after / before if before else -np.inf if after else 0.0


def compare(model: Module, trained: Prepared, batches: Iterable[Batch], error: Callable[[Module], Any]) -> Comparison:
    """Score the float `model`, a copy that is only calibrated on `batches` (PTQ), and `trained` (QAT).

    `error(module)` runs in eval mode and returns a number.
    """
    require_type(trained, Prepared, "compare takes the float model and then the prepared one")
    example = tuple(np.zeros((1, *x.shape[1:]), x.dtype) for x in trained.graph.inputs)
    calibrated = prepare(model, example, trained.recipe)
    calibrate(calibrated, batches)
    errors = []
    for module in (model, calibrated, trained):
        with evaluating(module):
            errors.append(float(error(module)))
    return Comparison(*errors)
