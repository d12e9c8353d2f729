"""`compress`: from a float model and samples to an integer model that is known to be near it."""

from __future__ import annotations

import glob
import inspect
import itertools
import logging
import os
import shlex
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from minqat.compression.samples import (
    LABELS,
    GivenSamples,
    Port,
    Samples,
    in_batches,
    read_samples,
    require_categories,
)
from minqat.compression.scoring import Facts, Labelled, Score
from minqat.compression.tuning import fine_tune
from minqat.core.errors import require_type
from minqat.core.op import Array, Shape
from minqat.core.rewrite import Wiring
from minqat.core.tape import setting
from minqat.export.c.costs import sizes
from minqat.importers import import_model
from minqat.integer.conversion import integer_form
from minqat.integer.model import IntegerModel
from minqat.io.files import PathLike, checksum
from minqat.io.progress import Progress
from minqat.nn.module import Module
from minqat.ops.common import require
from minqat.quant.fake_quantize import FakeQuantize
from minqat.quant.fidelity import fidelities
from minqat.quant.passes.placement import WIDE
from minqat.quant.prepare import Prepared, evaluating, prepare
from minqat.quant.ptq.calibration import calibrate
from minqat.quant.ptq.witness import fingerprint
from minqat.quant.recipe import Recipe, parse_widths
from minqat.quant.sensitivity import TOO_UNLIKE, culprits, harms, widenable
from minqat.runtime.plan import Plan

log = logging.getLogger("minqat")

LEAST_SAMPLES = 4
ENOUGH_SAMPLES = 32
MOST_SAMPLES = 1024  # to calibrate on, and as many again to score on
SOURCE_KEY = "source"  # in a model's `about`
_FEW_CODES = 16
_PROBED = 32  # samples that measure what each rounding does
_TOLERATED = 0.004  # of the outputs' variation: the squared error that 8-bit activations may add, which is 24 dB


class Compressed(NamedTuple):
    """`metrics` is what `minqat compress --json` prints."""

    model: IntegerModel
    metrics: dict[str, Any]


def _recipe(weight_bits: int, activation_bits: int, overrides: Mapping[str, Any], trains: bool = False) -> Recipe:
    return Recipe(
        weight_bits=weight_bits,
        weight_learned=weight_bits < 8,
        activation_bits=activation_bits,
        activation_learned=activation_bits < 8 and trains,
        observer="mse",
        wide_headroom=2.0,
        simplify=True,
        overrides=dict(overrides),
    )


def identity(path: Path, imported: Module) -> Facts:
    """What tells a model's file from any other, or from itself with other external data."""
    return {"name": path.name, "crc32": zlib.crc32(np.array(fingerprint(imported), "<u4").tobytes(), checksum(path))}


def ports_of(model: Module, arrays: dict[str, Array] | list[Array] | None) -> list[Port]:
    """A Module that names no inputs takes the samples' names, in the order of its `forward` if they fit that."""
    names: Sequence[str] = model.input_names
    if not names and isinstance(arrays, dict):
        given, taken = [name for name in arrays if name != LABELS], list(inspect.signature(model.forward).parameters)
        names = taken[: len(given)] if set(taken[: len(given)]) == set(given) else given
        require(names, "The samples have no array for an input.")
    names = names or [f"input.{index}" for index in range(len(arrays or ()))]
    shapes, dtypes = (
        getattr(model, "input_shapes", None) if model.is_imported else None,
        map(np.dtype, model.input_dtypes),
    )
    return [Port(*fields) for fields in itertools.zip_longest(names, shapes or (), dtypes)]


def _is_taken_by_outliers(quantizer: FakeQuantize) -> bool:
    """Whether nearly all of its values, zeros aside, share a few codes."""
    assert quantizer.observer is not None
    for buckets, scale in zip(quantizer.observer.statistics.buckets(), np.ravel(quantizer.scale)):
        middles = (buckets.starts + buckets.stops) / 2
        if (counts := buckets.counts * (middles != 0)).any():
            low, high = np.quantile(middles, [0.01, 0.99], weights=counts, method="inverted_cdf")
            if max(high, 0) - min(low, 0) < _FEW_CODES * scale:
                return True
    return False


def too_coarse(found: Mapping[str, float], narrow: Mapping[str, FakeQuantize]) -> list[str]:
    """The activations to widen, for the rest to do little harm, or less than the weights do.

    Those that outliers have taken come whatever their harm: samples that the model is sure of can hide it.
    """
    chosen = [name for name, quantizer in narrow.items() if _is_taken_by_outliers(quantizer)]
    others = {name: harm for name, harm in found.items() if name in narrow and name not in chosen}
    remaining = sum(others.values())
    allowed = max(_TOLERATED, sum(harm for name, harm in found.items() if name not in narrow) / 2)
    for name, harm in others.items():
        if remaining > allowed:
            chosen.append(name)
            remaining -= harm
    return chosen


def _require_room_to_widen(model: Prepared) -> None:
    recipe = model.recipe
    asks_for_more = max(recipe.weight_bits, recipe.activation_bits) > 8 or any(
        "weight_bits" in each for each in recipe.overrides.values()
    )
    is_pinned = any(model.graph.is_batched(pin[0]) for pin in Wiring(model.graph).find("pin")) and not model.observed()
    require(
        not (asks_for_more and is_pinned),
        "The model came quantized and keeps its grids. For more bits, compress the float model that it was made from.",
    )


class _Job:
    def __init__(self, model: Module, samples: Samples, progress: Progress) -> None:
        self.model, self.samples, self.progress = model, samples, progress
        self.scoring, self.fitting = np.split(samples.shuffled(), [min(len(samples) // 4, MOST_SAMPLES)])
        self.teacher = Plan(model)

    def prepared(self, recipe: Recipe) -> Prepared:
        model = prepare(self.model, self.samples.example(), recipe).eval()
        model.model.input_names = tuple(port.name for port in self.samples.ports)
        require_categories(model.graph, self.samples)
        _require_room_to_widen(model)
        return model

    def calibrated(self, model: Prepared, phase: str) -> Prepared:
        if not model.is_calibrated:
            calibrate(model, map(self.samples.take, in_batches(self.fitting[:MOST_SAMPLES], phase, self.progress)))
        return model

    def harms(self, model: Prepared) -> dict[str, float]:
        self.progress("Measuring each rounding", 0, 1, "")
        inputs = self.samples.take(self.fitting[:_PROBED])
        outputs = self.teacher(*inputs)
        self.teacher.release()
        found = harms(model.graph, inputs, [each.yardstick for each in fidelities([(outputs, outputs)])])
        self.progress("Measuring each rounding", 1, 1, "")
        return found


def _advice(model: Prepared, names: Sequence[str], widths: tuple[int, int], qat_steps: int) -> str:
    if not (layers := dict.fromkeys(name.removesuffix(".weight") for name in widenable(model, names))):
        return f"Most of the error comes from {', '.join(names)}. {TOO_UNLIKE}"
    flags = " ".join(f"--wide {shlex.quote(glob.escape(name))}" for name in layers)
    others = " or ".join(["more --bits"] * (min(widths) < 8) + ["more --qat-steps" if qat_steps else "--qat-steps 300"])
    return f"Most of the error comes from {', '.join(names)}. Keep those at 16 bits with {flags}, or try {others}."


def _without_samples(model: Module, recipe: Recipe, qat_steps: int) -> IntegerModel:
    ports, needed = ports_of(model, None), "Give samples of its inputs, with --data or as `samples`."
    require(not qat_steps, f"Fine-tuning needs samples. {needed}")
    require(model.is_imported, f"A float model must be calibrated. {needed}")
    for port in ports:
        require(port.shape is not None and None not in port.shape, f"The shape of {port.name!r} is open. {needed}")
    prepared = prepare(model, tuple(np.zeros((1, *cast(Shape, port.shape)), port.dtype) for port in ports), recipe)
    why = (
        "is not wholly quantized" if min(recipe.weight_bits, recipe.activation_bits) >= 8 else "is to have under 8 bits"
    )
    require(prepared.is_calibrated, f"The model {why}, so it must be calibrated. {needed}")
    _require_room_to_widen(prepared)
    return integer_form(prepared)


def _with_samples(
    job: _Job, widths: tuple[int, int], overrides: dict[str, Any], qat_steps: int
) -> tuple[IntegerModel, Facts]:
    # What 8 bits cannot hold is found at 8 bits, whatever is asked for.
    trial_recipe = _recipe(max(widths[0], 8), max(widths[1], 8), overrides)
    model, labels = job.prepared(trial_recipe), job.samples.labels
    labelled = None if labels is None else Labelled(labels, model.graph.outputs[0].shape[1:])
    job.calibrated(model, "Calibrating")
    activations = {name: each for name, each in model.quantizers.items() if isinstance(each, FakeQuantize)}
    if narrow := {name: each for name, each in activations.items() if each.codes.bits < WIDE}:
        overrides |= {glob.escape(name): {"activation_bits": WIDE} for name in too_coarse(job.harms(model), narrow)}
    if (recipe := _recipe(*widths, overrides, qat_steps > 0)) != trial_recipe:
        del model
        model = job.calibrated(job.prepared(recipe), "Calibrating again")
    kept = (
        fine_tune(model, job.teacher, job.samples, job.fitting, labelled, qat_steps, job.progress) if qat_steps else 0
    )
    if qat_steps and not kept:
        log.info("Fine-tuning did not bring the model nearer to float, so it is as it was calibrated.")
    converted = integer_form(model)
    names = converted.network.output_names
    score = Score(job.teacher, converted, job.samples, in_batches(job.scoring, "Scoring", job.progress), labelled)
    warnings, at_fault = [], []
    if len(job.samples) < ENOUGH_SAMPLES:
        warnings.append(
            f"{len(job.samples)} samples are few: ranges may be too narrow, and the score is rough. Give 100 or more."
        )
    if unvarying := job.samples.unvarying():
        warnings.append(f"The input {', '.join(map(repr, unvarying))} is 0 in every sample, so its range is a guess.")
    if complaint := score.complaint(names):
        at_fault = culprits(job.harms(model))
        warnings.append(f"{complaint} {_advice(model, at_fault, widths, qat_steps)}")
    return converted, {
        "calibration_samples": min(len(job.fitting), MOST_SAMPLES),
        "qat_steps_kept": kept,
        "score": score.facts(names),
        "at_fault": at_fault,
        "warnings": warnings,
    }


def compress(
    model: Module | PathLike,
    samples: GivenSamples | None = None,
    bits: str = "w8a8",
    qat_steps: int = 0,
    *,
    wide: str | Sequence[str] = (),
    progress: Progress | None = None,
) -> Compressed:
    """A Module, or an ONNX or TFLite file, as an integer model with the same inputs, scored against the original.

    `samples` has an array for each input, by name or in order, and perhaps `labels`, or is a file of them. A model that
    is already quantized needs none. A quarter of them only score. Activations that 8 bits cannot hold get 16, and so do
    the layers that match `wide`. `qat_steps` fine-tunes against the float model. `progress(phase, done, all, status)`
    is called on the way.
    """
    widths, wide = parse_widths(bits), [wide] if isinstance(wide, str) else wide or ()
    require(isinstance(qat_steps, int | np.integer) and qat_steps >= 0, f"qat_steps cannot be {qat_steps!r}.")
    overrides: dict[str, Any] = {pattern: {"weight_bits": WIDE, "activation_bits": WIDE} for pattern in wide}
    recipe = _recipe(*widths, overrides)
    require_type(model, Module | str | os.PathLike, "compress takes a Module, or the path of an ONNX or TFLite file")
    require(not isinstance(model, Prepared), "compress takes a float model. Of a prepared one, that is its .model.")
    source = model if isinstance(model, Module) else import_model(model)
    origin = None if isinstance(model, Module) else identity(Path(model), source)
    facts: Facts = {"calibration_samples": 0, "qat_steps_kept": 0, "score": None, "at_fault": [], "warnings": []}
    if samples is None:
        converted = _without_samples(source, recipe, qat_steps)
    else:
        arrays = read_samples(samples)
        checked = Samples(arrays, ports_of(source, arrays), LEAST_SAMPLES)
        with evaluating(source), setting(gradients=True):
            converted, facts = _with_samples(
                _Job(source, checked, progress or (lambda *_: None)), widths, overrides, qat_steps
            )
    if origin:
        converted.about[SOURCE_KEY] = origin
    for warning in facts["warnings"]:
        log.warning("%s", warning)
    settings = {"bits": bits.lower(), "qat_steps": int(qat_steps), "overrides": overrides}
    return Compressed(converted, settings | facts | sizes(converted, converted.nbytes))
