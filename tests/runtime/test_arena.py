"""Places in an arena, and the work of finding them."""

import itertools
import sys

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.kernels.cuda.order import Access, group_jobs
from minqat.runtime.arena import _Heap


@pytest.mark.parametrize("seed", range(5))
def test_live_places_never_overlap_and_freed_ones_are_used_again(seed):
    rng, heap, live, peak = np.random.default_rng(seed), _Heap(0), [], 0
    for _ in range(500):
        if live and rng.random() < 0.5:
            heap.free(*live.pop(rng.integers(len(live))))
        else:
            start = heap.take(size := int(rng.integers(1, 6)))
            live.append((start, start + size))
        assert all(stop <= start for (_, stop), (start, _) in itertools.pairwise([*sorted(live), (heap.nbytes, 0)]))
        peak = max(peak, sum(stop - start for start, stop in live))
    assert heap.nbytes < 1.5 * peak + 5
    for place in live:
        heap.free(*place)
    assert heap.take(heap.nbytes) == 0


def lines_run(function):
    """A measure of work that, unlike time, is the same on every run."""
    count = itertools.count()

    def trace(*_):
        next(count)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return next(count)


def test_preparing_planning_and_converting_take_work_linear_in_depth():
    def whole_job(depth):
        x = np.ones((4, 2), np.float32)
        model = nn.Sequential(*[nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1), nn.Tanh()) for _ in range(depth)])
        for block in model.to("numpy"):
            block.checkpointed = True
        mq.calibrate(qat := mq.prepare(model, x), [x])
        nn.TrainStep(lambda x: nn.mse_loss(qat(x), x), nn.SGD(qat.parameters()), micro_batch=2)(x)
        mq.convert(qat)(x)

    whole_job(1)
    assert lines_run(lambda: whole_job(100)) < 5.05 * lines_run(lambda: whole_job(20))


@pytest.mark.parametrize("seed", range(5))
def test_grouping_gpu_jobs_keeps_every_pair_that_clashes_in_order(seed):
    rng = np.random.default_rng(seed)
    jobs = [
        [Access(at, at + rng.integers(1, 9), rng.random() < 0.4) for at in rng.integers(0, 99, 2)] for _ in range(80)
    ]
    kinds = rng.integers(0, 3, len(jobs)).tolist()
    groups = group_jobs(kinds, jobs)
    turn = {job: number for number, group in enumerate(groups) for job in group}
    assert sum(map(len, groups)) == len(turn) == len(jobs) > len(groups)
    assert all(len({kinds[job] for job in group}) == 1 for group in groups)
    for first, second in itertools.combinations(range(len(jobs)), 2):
        pairs = itertools.product(jobs[first], jobs[second])
        if any(a.start < b.stop and b.start < a.stop and (a.written or b.written) for a, b in pairs):
            assert turn[first] < turn[second]
