"""This checkout's speed against an earlier commit's: python -m benchmarks.against_release FOLDER

FOLDER holds that commit's files, as from `git worktree add FOLDER COMMIT`. Each version runs in a process of its own,
and the two take turns, so that a slow spell of the machine hits both. The work uses only public names.
"""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 12
SECONDS = 0.3  # of each turn


def distilling(teacher, student, inputs, target):
    """A step as that version's `minqat train` takes it: with the teacher in it, or asked once in several steps."""
    import minqat as mq

    def loss(known, observed, target, taught=None):
        if taught is None:
            with mq.no_grad():
                taught = teacher(known, observed)
        forecast = student(known, observed)
        return mq.nn.pinball_loss(forecast, target, (0.1, 0.5, 0.9)) + abs(forecast - taught).mean() / 2

    step = mq.nn.TrainStep(loss, mq.nn.Adam(student.parameters(), 1e-4, clip_norm=1.0), threads=1)
    if not (Path(mq.__file__).parent / "forecast/training/lessons.py").exists():
        return functools.partial(step, *inputs, target)
    from minqat.forecast.training.lessons import PASSES

    plan, steps = mq.Plan(teacher, threads=1), itertools.count()
    taught = functools.lru_cache(1)(lambda _: plan(*inputs))
    return lambda: step(*inputs, target, taught(next(steps) // PASSES))


def jobs():
    import numpy as np

    import minqat as mq

    rng, sizes = np.random.default_rng(0), (24, 7, 2, 2)
    model = mq.forecast.TFT(168, 24, known_categories=sizes, observed_reals=5)
    inputs = rng.integers(0, sizes, (64, 192, 4)), rng.standard_normal((64, 168, 5), np.float32)
    target = rng.standard_normal((64, 24), np.float32)
    mq.calibrate(qat := mq.prepare(model, inputs), [inputs])

    def loss(known, observed, target):
        return mq.nn.pinball_loss(qat(known, observed), target, (0.1, 0.5, 0.9))

    mq.convert(qat).save("model.safetensors")
    found = {}
    for threads in (1, 2):
        step = mq.nn.TrainStep(loss, mq.nn.Adam(qat.parameters(), 1e-4, clip_norm=1.0), threads=threads)
        found[f"QAT step, {threads} threads"] = functools.partial(step, *inputs, target)
    found["QAT step with distillation, 1 thread"] = distilling(model.eval(), qat, inputs, target)
    deployed = mq.load("model.safetensors", threads=1)
    for batch in (1, 64):
        found[f"Forecast, batch {batch}"] = functools.partial(deployed, *[x[:batch] for x in inputs])
    return found


def serve():
    """Time each job that is named on standard input."""
    work = jobs()
    for job in work.values():
        job()
    print(*work, sep="|", flush=True)
    for name in sys.stdin:
        job, start, calls = work[name.strip()], time.perf_counter(), 0
        while calls % 10 or time.perf_counter() < start + SECONDS:  # observers learn at every tenth step
            job()
            calls += 1
        print((time.perf_counter() - start) / calls, flush=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        workers = []
        for source in (Path(sys.argv[1]), Path(__file__).parents[1]):
            environment = os.environ | {"PYTHONPATH": str(source.resolve()), "OPENBLAS_NUM_THREADS": "1"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers.append(subprocess.Popen([sys.executable, "-P", __file__], cwd=folder, env=environment, **pipes))
            names = workers[-1].stdout.readline().strip().split("|")

        def seconds(worker, name):
            print(name, file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        print("| Work | Then | Now | Now over then, median of rounds |\n|---|--:|--:|--:|")
        for name in names:
            rounds = [[seconds(worker, name) for worker in workers] for _ in range(ROUNDS)]
            then, now = (1000 * statistics.median(times) for times in zip(*rounds))
            print(f"| {name} | {then:.2f} ms | {now:.2f} ms | {statistics.median(b / a for a, b in rounds):.3f} |")
        for worker in workers:
            worker.communicate()


if __name__ == "__main__":
    main() if sys.argv[1:] else serve()
