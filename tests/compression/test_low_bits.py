"""`compress` below 8 bits: what stays wider, fitting a size, and fine-tuning that resumes."""

import itertools
import re

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.compression import resuming
from minqat.compression.sizing import least_harm
from tests.support.own_models import normal

X = np.cumsum(normal(256, 8), 1)


def deep():
    mq.manual_seed(0)
    sizes = itertools.pairwise((8, 64, 96, 64, 4))
    return nn.Sequential(*[each for pair in sizes for each in (nn.Linear(*pair), nn.ReLU())][:-1])


def saved(result, tmp_path):
    result.model.save(tmp_path / "model")
    return (tmp_path / "model").read_bytes()


def error(score):
    return score["outputs"][0]["error"]


def test_small_ends_and_the_last_activations_keep_8_bits():
    ends = {"0.linear.weight": {"weight_bits": 8}, "6.linear.weight": {"weight_bits": 8}}
    assert mq.compress(deep(), X, "w4a4").metrics["overrides"] == ends | {"5.relu": {"activation_bits": 8}}
    assert not mq.compress(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), X, "w4a8").metrics["overrides"]


def test_a_size_is_met_better_than_by_one_width_and_the_choice_can_be_given_back(tmp_path):
    single = mq.compress(deep(), X, "w3a8").metrics
    limit = mq.compress(deep(), X, "w4a8").metrics["bytes"] - 200
    result = mq.compress(deep(), X, max_size=limit)
    (chosen,) = (each for each in result.metrics["sizes"] if each["chosen"])
    assert single["bytes"] < len(saved(result, tmp_path)) == chosen["bytes"] <= limit
    assert error(result.metrics["score"]) < 0.9 * error(single["score"])
    assert saved(mq.compress(deep(), X, overrides=result.metrics["overrides"]), tmp_path) == saved(result, tmp_path)
    mq.prepare(deep(), X, mq.Recipe(overrides=result.metrics["overrides"]))


def test_a_size_that_cannot_be_met_says_the_smallest_that_can():
    with pytest.raises(mq.MinqatError, match="No model fits in 1,000 bytes") as refusal:
        mq.compress(deep(), X, max_size="1kB")
    smallest = int(re.search(r"smallest has ([\d,]+),", str(refusal.value))[1].replace(",", ""))
    assert mq.compress(deep(), X, max_size=smallest).metrics["bytes"] == smallest
    with pytest.raises(mq.MinqatError, match="No model fits"):
        mq.compress(deep(), X, max_size=smallest - 1)


def test_a_size_keeps_to_the_bits_that_the_user_gave():
    whole = mq.compress(deep(), X).metrics["bytes"]
    assert mq.compress(deep(), X, max_size="1MB").metrics["bytes"] == whole
    model = mq.compress(deep(), X, max_size=whole - 1000, overrides={"2": {"weight_bits": 8}}).model
    largest = [np.abs(each.constants["weight"]).max() for each in model.network.layers if each.op == "linear"]
    assert largest[1] == 127 and largest[2] <= 8


def test_a_size_may_take_8_bits_where_16_were_asked_for_and_leaves_room_to_train():
    at_8 = mq.compress(deep(), X).metrics
    assert error(mq.compress(deep(), X, "w16a8", max_size=at_8["bytes"] + 600).metrics["score"]) < 1.1 * error(
        at_8["score"]
    )
    limit = mq.compress(deep(), X, "w3a8", 1).metrics["bytes"]
    (chosen,) = (each for each in mq.compress(deep(), X, "w3a8", 1, limit).metrics["sizes"] if each["chosen"])
    assert chosen["bytes"] <= limit - 64


def test_only_the_bits_that_hold_are_listed():
    given = {"*": {"weight_bits": 2}}
    assert mq.compress(deep(), X, "w4a8", overrides=given).metrics["overrides"] == given


@pytest.mark.parametrize("seed", range(5))
def test_the_knapsack_is_solved(seed):
    sizes, harms = np.random.default_rng(seed).random((2, 5, 3))
    totals = {
        each: (sizes[range(5), each].sum(), harms[range(5), each].sum())
        for each in itertools.product(range(3), repeat=5)
    }
    best = min((each for each in totals if totals[each][0] <= 2.4), key=lambda each: totals[each][1])
    assert least_harm(sizes, harms, 2.4) == list(best)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": "small"}, "max_size must be an amount"),
        ({"overrides": {"0": 4}}, "gives layers their bits"),
        ({"overrides": {"0": {"weight_bits": 1}}}, "2 to 16 bits"),
        ({"overrides": {"head": {"weight_bits": 4}}}, "matches nothing"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(mq.MinqatError, match=message):
        mq.compress(deep(), X, **options)


def test_fine_tuning_resumes_to_the_same_file(tmp_path, monkeypatch, caplog):
    def run(stop=None, x=X, **options):
        def progress(phase, done, *_):
            seen.append((phase, done))
            if (phase, done) == ("Fine-tuning", stop):
                raise KeyboardInterrupt

        seen.clear()
        return mq.compress(deep(), x, "w2a4", 120, progress=progress, **options)

    seen, checkpoint = [], tmp_path / "state"
    whole = run(checkpoint=tmp_path / "unbroken")
    monkeypatch.setattr(resuming, "SAVE_SECONDS", 0.05)
    for stop in (1, 70):
        with pytest.raises(KeyboardInterrupt):
            run(stop, checkpoint=checkpoint)
    resumed = run(checkpoint=checkpoint)
    assert checkpoint.read_bytes() == (tmp_path / "unbroken").read_bytes()
    assert seen[0] == ("Fine-tuning", 71) and whole.metrics["qat_steps_kept"]
    assert saved(resumed, tmp_path) == saved(whole, tmp_path) and resumed.metrics == whole.metrics
    with pytest.raises(KeyboardInterrupt):
        run(1, X[::-1], checkpoint=checkpoint)
    assert "starts afresh" in caplog.text
