"""What holds with no GPU and no CUDA tools."""

import logging
import os
import subprocess
import sys

import numpy as np
import pytest

import minqat as mq
from minqat.core import device
from minqat.kernels.cuda.order import Access, group_jobs
from minqat.kernels.cuda.program import LAUNCHERS
from minqat.runtime.backend import Backend
from tests.support.records import GPU_OPS


def test_every_op_has_a_cuda_kernel():
    assert set(LAUNCHERS) == set(GPU_OPS)


def test_devices_compare_by_kind_and_ordinal():
    parse = mq.Device.parse
    assert parse("cuda") == parse("cuda:0") == mq.Device("cuda", 0)
    assert len({parse(name) for name in ("cuda", "cuda:0", "cuda:1", "cpu", "numpy")}) == 4
    assert str(parse("cuda")) == "cuda:0"
    for name in ("gpu", "cuda:", "cuda:-1", "cpu:0"):
        with pytest.raises(mq.MinqatError, match="Choose from auto, cpu, cuda"):
            parse(name)


@pytest.mark.parametrize(
    ("setup", "message"),
    [("sys.modules['numba_cuda'] = None", "pip install 'minqat[cuda]'"), ("", "NVIDIA driver")],
    ids=["no extra", "no GPU"],
)
def test_cuda_says_what_is_missing_and_auto_takes_the_cpu(setup, message):
    if not setup:
        pytest.importorskip("numba_cuda")
    script = f"""
import sys, minqat as mq
{setup}
try:
    mq.nn.Linear(1, 1).to("cuda")
except mq.MinqatError as error:
    print(error)
print(mq.Device.parse("auto"))
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    error, chosen = result.stdout.splitlines()
    assert message in error and chosen == "cpu"


def test_auto_takes_a_gpu_that_opens_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(device, "backend", Backend)
    with caplog.at_level(logging.INFO, "minqat"):
        assert device._best_device.__wrapped__() == mq.Device("cuda", 0)
    assert "auto is cuda:0" in caplog.text


@pytest.mark.parametrize("seed", range(20))
def test_grouped_jobs_give_what_jobs_in_turn_give(seed):
    rng = np.random.default_rng(seed)
    kinds, starts = rng.integers(0, 3, 60).tolist(), rng.integers(0, 100, (60, 2)).tolist()
    accesses = [[Access(source, source + 4, False), Access(target, target + 4, True)] for source, target in starts]

    def run(order):
        memory = np.arange(104)
        for job in order:
            source, target = starts[job]
            memory[target : target + 4] = (memory[source : source + 4] * 31 + job) % 10007
        return memory.tolist()

    groups = group_jobs(kinds, accesses)
    assert len(groups) < 45 and all(len({kinds[job] for job in group}) == 1 for group in groups)
    for direction in (1, -1):
        assert run(job for group in groups for job in group[::direction]) == run(range(60))
