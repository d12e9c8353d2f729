"""The host's own time in a QAT step on a GPU, for which it needs none: python -m benchmarks.gpu.host

The real back end runs over a driver that does nothing, so what is left is Python.
"""

import contextlib
import time
from unittest import mock

import numpy as np

import minqat as mq
from benchmarks.gpu.timing import GPU, machine
from benchmarks.speed.reference import our_step, reference_batch, reference_model
from tests.support.models import calibrated


class IdleDriver:
    name, shared_bytes, has_blas = "No GPU", 64 << 10, False

    def __init__(self, ordinal):
        self._end = 0

    def allocate(self, nbytes):
        self._end += 1 << 40
        return self._end

    def pinned(self, nbytes):
        return np.zeros(nbytes, np.uint8)

    def download(self, target, address):
        target.reshape(-1).view(np.float32)[:] = 1  # a loss of 1, and ranges from -1 to 1

    def record(self, launch_all):
        return self.launch

    def launch(self, *_):
        pass

    upload = synchronize = free = launch


def milliseconds(step):
    """Of this thread's processor time, which other programs disturb less than the clock's."""
    start = time.thread_time()
    step()
    return 1000 * (time.thread_time() - start)


def main(rounds=300):
    with mock.patch("minqat.kernels.cuda.backend.open_driver", IdleDriver):
        GPU.memory.function = lambda kernel: None
    model = calibrated(reference_model().to("numpy"), mq.Recipe(update_every=2), batches=1).to(GPU)
    step, times = our_step(model, reference_batch(model.model), 1), []
    for _ in range(rounds):
        times.append([])
        for way in (contextlib.nullcontext(), mock.patch.object(mq.FakeQuantize, "take_jointly", None)):
            with way:
                times[-1] += [milliseconds(step), milliseconds(step)]  # the first of the two observes
    jointly, plain, in_turn, _ = np.median(times, 0)
    print(machine(), f"A step of the reference model, with {len(model.observed())} observers:", sep="\n")
    for title, ms in (("Not observing", plain), ("Observing", jointly), ("The same, fitting grids in turn", in_turn)):
        print(f"  {title}: {ms:.2f} ms")


if __name__ == "__main__":
    main()
