"""The time and the peak memory of `minqat compress`, on its samples and on ten times as many.

python -m benchmarks.compress.memory MODEL SAMPLES
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATING = """
import sys, numpy as np
np.savez(sys.argv[2], **{name: values.repeat(10, 0) for name, values in np.load(sys.argv[1]).items()})
"""

if __name__ == "__main__":
    model, samples = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        more, out = Path(scratch, "more.npz"), Path(scratch, "model.safetensors")
        for path in (Path(samples), more):
            started = time.perf_counter()
            command = [sys.executable, "-m", "minqat", "compress", model, "--data", path, "-o", out]
            subprocess.run(command, capture_output=True, check=True)
            seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
            print(f"{path.stat().st_size >> 20} MiB of samples: {seconds:.0f} s, and a peak of {peak >> 10} MiB")
            if path != more:  # in another process, since a child starts with its parent's peak
                subprocess.run([sys.executable, "-c", REPEATING, samples, more], check=True)
