"""Time rivals in turns, and say what they ran on."""

import platform
import timeit

import numpy as np

import minqat as mq
from benchmarks.speed.machine import cpu_name

GPU = mq.Device("cuda")


def median_ms(*functions, rounds=5, calls=10):
    """Each function's mean time over `calls`, in its median round. They take turns, so a slow spell hits them all."""
    times = [[timeit.timeit(function, number=calls) for function in functions] for _ in range(1 + rounds)]
    return (1000 * np.median(times[1:], 0) / calls).tolist()


def machine():
    driver = GPU.memory.driver
    gpu = f"{driver.name}, {'with' if driver.has_blas else 'without'} cuBLAS"
    return f"{gpu}; {cpu_name()}; Python {platform.python_version()}, NumPy {np.__version__}"
