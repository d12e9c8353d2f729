"""The command on consoles that cannot take its output, and under Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

from minqat.io import duckdb
from tests.support.runs import ENVIRONMENT


@pytest.fixture
def inspect(tmp_path):
    save_file({"重み": np.ones((2, 32), np.float32)}, tmp_path / "named.safetensors")
    return [sys.executable, "-m", "minqat", "inspect", tmp_path / "named.safetensors"]


def test_a_console_that_is_not_utf8_gets_escapes(inspect):
    result = subprocess.run(inspect, env=ENVIRONMENT | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (result.returncode, rb"\u91cd\u307f" in result.stdout) == (0, True), result.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")  # noqa: PTH110
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_full_output_is_one_message(inspect, flags):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = subprocess.run([*inspect, *flags], env=ENVIRONMENT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (2, "Error: Cannot write the output: No space left on device.\n")


def test_ctrl_c_in_a_query_is_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), duckdb.connect("a table") as database:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            database.execute("SELECT sum(hash(range)) FROM range(10000000000)")
    finally:
        signal.signal(signal.SIGINT, before)
