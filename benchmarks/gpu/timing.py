"""Time rivals in turns, and say what they ran on."""

import os
import platform
import re
import timeit
from pathlib import Path

import numpy as np

import minqat as mq

GPU = mq.Device("cuda")


def median_ms(*functions, rounds=5, calls=10):
    """Each function's mean time over `calls`, in its median round. They take turns, so a slow spell hits them all."""
    times = [[timeit.timeit(function, number=calls) for function in functions] for _ in range(1 + rounds)]
    return (1000 * np.median(times[1:], 0) / calls).tolist()


def machine():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{named[1] if named else platform.processor() or platform.machine()} with {os.cpu_count()} threads"
    driver = GPU.memory.driver
    gpu = f"{driver.name}, {'with' if driver.has_blas else 'without'} cuBLAS"
    return f"{gpu}; {cpu}; Python {platform.python_version()}, NumPy {np.__version__}"
