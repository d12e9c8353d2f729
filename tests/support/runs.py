"""A tiny training run, as arguments and as a command, and what it must leave behind."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import minqat as mq
from minqat.forecast.tables.spreadsheet import csv_text
from minqat.io.safetensors import load_tensors
from tests.support.paths import ROOT

TINY = {"target": "load", "lookback": 6, "horizon": 2, "hidden": 4, "heads": 2, "batch": 4, "steps": 4, "qat_steps": 3}
TINY |= {"device": "numpy"}
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}


def write_table(path, rows=120):
    rng, steps = np.random.default_rng(0), np.arange(rows)
    columns = {"load": (10 + 5 * np.sin(steps) + rng.random(rows)).round(3), "kind": rng.choice(["a", "b"], rows)}
    path.write_text(csv_text(columns))
    return path


def command(*arguments, **options):
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    return [sys.executable, "-m", "minqat", "train", "--no-report", *map(str, arguments), *flags]


def launch(arguments, **options):
    return subprocess.Popen(
        arguments, env=ENVIRONMENT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
    )


def finish(process, status=0, timeout=300):
    """Its standard output and error. A process that hangs is ended, and fails the test."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.terminate()
    assert status is None or process.returncode == status, errors
    return output, errors


def outcome(folder):
    """Every bit of a run's models, observers, losses and scores. Timings and paths are left out."""

    def timeless(value):
        if not isinstance(value, dict):
            return value
        return {key: timeless(each) for key, each in value.items() if key != "ms_per_step"}

    found = {"metrics": timeless(json.loads((folder / "metrics.json").read_text()))}
    for path in folder.rglob("*.safetensors"):
        found |= {(str(path.relative_to(folder)), k): v.tobytes() for k, v in load_tensors(path)[0].items()}
    return found | {"model": (folder / "model.safetensors").read_bytes()}


def stop(data, out, phase, step, number=signal.SIGINT, **options):
    """Send a real signal when the run reports this step. Returns the steps that it took."""
    taken = []

    def progress(now, done, steps, status):
        taken.extend([(now, done)] if status else [])
        if (now, done) == (phase, step):
            signal.raise_signal(number)

    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        mq.forecast.train(data, out=out, progress=progress, **options)
    return taken
