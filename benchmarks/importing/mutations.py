"""Damaged model files: each must be imported or refused, quickly and within a cap on memory.

python -m benchmarks.importing.mutations COUNT FILE ...
"""

import logging
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import minqat as mq
from tests.support.foreign_mutations import mutated, use

MEMORY = 3 << 30  # of address space


def main(count, *files):
    logging.disable(logging.WARNING)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    outcomes, slowest = Counter(), (0.0, 0)
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(count)):
            source = Path(files[seed % len(files)])
            path = Path(folder, f"mutated{source.suffix}")
            path.write_bytes(mutated(source, np.random.default_rng(seed)))
            started = time.perf_counter()
            try:
                use(path)
                outcomes["ran"] += 1
            except mq.MinqatError as error:
                outcomes["ran out of memory" if "allocate" in str(error) else "refused"] += 1
            except Exception:
                outcomes["crashed"] += 1
                print(f"Seed {seed}, {source.name}: {traceback.format_exc(-3)}")
            slowest = max(slowest, (time.perf_counter() - started, seed))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{dict(outcomes)}; the slowest took {slowest[0]:.1f} s (seed {slowest[1]}); the peak was {peak} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
