"""Time rivals in turns, so that a noisy machine slows them all alike."""

import statistics
import time
from typing import NamedTuple

import torch

THREADS = (1, 2)


class Row(NamedTuple):
    work: str
    ours: float
    peer_name: str
    peer: float
    unit: str = "ms"
    limit: str = ""  # our share of what the machine can do


def medians(contenders, seconds=3.0, rounds=9):
    """The median milliseconds of each function. A turn starts with a call that is not timed, to warm the caches."""
    repeats, times = {}, {name: [] for name in contenders}
    for name, function in contenders.items():
        function()
        start = time.perf_counter()
        function()
        repeats[name] = int(seconds / rounds / len(contenders) / (time.perf_counter() - start))
    for _ in range(rounds):
        for name, function in contenders.items():
            if repeats[name]:
                function()
            for _ in range(max(1, repeats[name])):
                start = time.perf_counter()
                function()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(each) for name, each in times.items()}


def at_each_thread_count(name, function):
    """A PyTorch function as one contender for each number of threads."""

    def run(threads):
        torch.set_num_threads(threads)
        return function()

    return {f"{name}, {n} thread{'s' * (n > 1)}": lambda n=n: run(n) for n in THREADS}


def fastest(times, *prefixes):
    name = min((name for name in times if name.startswith(prefixes)), key=times.get)
    return name, times[name]


def repeated(function, count):
    return lambda: [function() for _ in range(count)]
