"""The model of the reference task, and random batches of its shapes. Speed does not depend on the values."""

import functools
import itertools

import minqat as mq
from minqat.forecast.settings import Settings
from minqat.forecast.training.lessons import PASSES
from tests.support.models import QUANTILES, calibrated, quantile_loss, random_batch

BATCH, DROPOUT = 64, 0.1


def reference_model(hidden=32, lookback=168):
    mq.manual_seed(0)
    return mq.forecast.TFT(
        lookback, 24, known_categories=(24, 7, 2, 2), observed_reals=5, hidden=hidden, dropout=DROPOUT
    )


def reference_batch(model, batch=BATCH):
    return random_batch(model, batch, horizon=24)


def prepared(model):
    return calibrated(model, Settings().recipe())


def our_step(model, batch, threads, teacher=None):
    """With a teacher, it is asked at one step in every PASSES, as in `minqat train`."""

    def distilling(*tensors):
        forecast = model(*tensors[:-2])
        return mq.nn.pinball_loss(forecast, tensors[-2], QUANTILES) + abs(forecast - tensors[-1]).mean() / 2

    optimizer = mq.nn.Adam(model.parameters(), 1e-3, clip_norm=1.0)
    step = mq.nn.TrainStep(distilling if teacher else quantile_loss(model), optimizer, threads=threads)
    if not teacher:
        return lambda: step(*batch)
    plan, steps = mq.Plan(teacher, threads=threads), itertools.count()
    taught = functools.lru_cache(1)(lambda _: plan(*batch[:-1]))
    return lambda: step(*batch, taught(next(steps) // PASSES))
