"""How a QAT step's time and memory grow when one size of the reference task is made ten times larger."""

import functools
import logging

import numpy as np

import minqat as mq
from benchmarks.speed import cnns
from benchmarks.speed.harness import medians
from benchmarks.speed.reference import prepared, reference_batch, reference_model
from benchmarks.speed.training import gigaflops
from minqat.forecast.scaling import fit_encoding
from minqat.forecast.split import TRAINING, TimeSplit
from minqat.forecast.tables.columns import Columns
from minqat.forecast.tables.panel import read_panel
from minqat.forecast.windows import Windows
from tests.support.models import quantile_loss


def _step(batch=64, **sizes):
    """A step, its arithmetic, and its plan's memory."""
    model = reference_model(**sizes)
    arrays, tuned = reference_batch(model, batch), prepared(model)
    step = mq.nn.TrainStep(quantile_loss(tuned), mq.nn.Adam(tuned.parameters(), clip_norm=1.0), threads=1)
    step(*arrays)
    return (
        lambda: step(*arrays),
        gigaflops(model, arrays),
        step.nbytes(*arrays),
    )


def _cutting(series, rows):
    rng = np.random.default_rng(0)
    table = {"series": np.repeat(np.arange(series), rows)} | {name: rng.random(series * rows) for name in "yabcd"}
    panel = read_panel(table, Columns("y", series=("series",), observed=tuple("abcd")))
    windows = Windows(panel, fit_encoding(panel, 168, 24, (0.5,), TimeSplit().training(panel)), TimeSplit())
    origins = windows.origins(TRAINING, 1)
    return lambda: windows.training_batch(rng.choice(origins, 64))


def show():
    logging.disable(logging.WARNING)
    print("| Ten times the | Arithmetic | Time | Plan's memory |\n|---|--:|--:|--:|")
    base, base_work, base_memory = _step()
    for name, size in {"batch": 640, "lookback": 1680, "hidden": 320}.items():
        larger, work, memory = _step(**{name: size})
        times = medians({"base": base, "larger": larger}, seconds=1, rounds=3)
        ratios = work / base_work, times["larger"] / times["base"], memory / base_memory
        print(f"| {name} | {' | '.join(f'{ratio:.1f}×' for ratio in ratios)} |", flush=True)
    cuts = {"base": _cutting(2, 17_000), "rows": _cutting(2, 170_000), "series": _cutting(20, 17_000)}
    times = medians({"step": base, **cuts}, seconds=2)
    for name in ("rows", "series"):  # these change only the cutting of a batch
        print(f"| {name} | 1.0× | {(times['step'] + times[name]) / (times['step'] + times['base']):.2f}× | 1.0× |")
    _show_images()


def _integer_cnn(batch=1, side=32):
    images = cnns.cnn_batch(batch, side)[0]
    mq.calibrate(qat := mq.prepare(cnns.our_cnn("plain"), images), [images])
    return functools.partial(mq.IntegerModel(mq.convert(qat).network, {}, threads=1), images)


def _show_images():
    """101 × 101 is ten times 32 × 32 pixels, less 0.4%."""
    print("\n| Time of | Ten times the batch | Ten times the pixels |\n|---|--:|--:|")
    makers = {f"A QAT step of the {name} CNN": functools.partial(cnns.our_cnn_step, name) for name in cnns.CNNS}
    for work, make in (makers | {"The plain CNN in integers": _integer_cnn}).items():
        batch = cnns.BATCH if work in makers else 1
        times = medians(
            {"base": make(), "batch": make(batch=10 * batch), "pixels": make(side=101)}, seconds=2, rounds=7
        )
        print(
            f"| {work} | {times['batch'] / times['base']:.1f}× | {times['pixels'] / times['base']:.1f}× |", flush=True
        )
