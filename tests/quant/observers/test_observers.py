"""Properties that every observer has, then what each one does in particular."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import minqat as mq
from minqat.quant.observers import MSE, Entropy, MeanStd, MinMax, MovingAverage, Percentile
from tests.support.observing import HEAVY_TAILED, KINDS, assert_same_state, squared_error

every_kind = pytest.mark.parametrize("kind", KINDS)
quickly = settings(max_examples=20, derandomize=True, database=None, deadline=None)
reals = st.floats(-(2.0**100), 2.0**100, width=32) | st.floats(-8, 8, width=32)
vectors = hnp.arrays(np.float32, st.integers(1, 40), elements=reals)
matrices = hnp.arrays(np.float32, st.tuples(st.integers(1, 12), st.just(3)), elements=reals)
grids = st.fixed_dictionaries({"bits": st.integers(2, 16), "signed": st.booleans(), "symmetric": st.booleans()})


def observed(observer, *batches):
    for batch in batches:
        observer.observe(batch)
    return observer


@every_kind
@quickly
@given(values=vectors, grid=grids)
def test_a_grid_holds_zero_exactly_and_its_range_to_half_a_step(kind, values, grid):
    seen = kind().calibrate(values)
    quantizer = mq.FakeQuantize.from_observer(seen, **grid).eval().to("numpy")
    low, high = seen.range_for(quantizer.codes)
    assert values.min() <= low <= high <= values.max()
    assert 0 < quantizer.scale < np.inf
    assert quantizer.codes.qmin <= quantizer.zero_point <= quantizer.codes.qmax
    probes = np.array([0, low, (low + high) / 2, high], np.float32)
    rounded = quantizer(probes).numpy()
    assert rounded[0] == 0
    assert np.abs(rounded - probes.astype(np.float64)).max() <= quantizer.scale * 0.51


@every_kind
@quickly
@given(batches=st.lists(vectors, min_size=2, max_size=4))
def test_one_batch_or_many_or_a_merge_give_the_same_statistics(kind, batches):
    values = np.concatenate(batches).astype(np.float64)
    whole, streamed = observed(kind(), values), observed(kind(), *batches)
    merged = observed(kind(), batches[-1])
    merged.merge(observed(kind(), *batches[:-1]))
    merged.merge(kind())
    noise, percents = 1e-9 * np.abs(values).max(), [0, 10, 50, 99, 100]
    for seen in (streamed, merged):
        statistics = seen.statistics
        assert (statistics.count, statistics.min, statistics.max) == (values.size, values.min(), values.max())
        np.testing.assert_allclose([statistics.mean, statistics.std], [values.mean(), values.std()], 0, noise)
        np.testing.assert_array_equal(statistics.percentile(percents), whole.statistics.percentile(percents))
        if kind is not MovingAverage:
            np.testing.assert_allclose(seen.range(), whole.range(), 0, noise if kind is MeanStd else 0)


@every_kind
@settings(quickly, max_examples=8)
@given(values=matrices)
def test_each_channel_is_observed_as_if_alone(kind, values):
    alone = np.array([kind().calibrate(column).range() for column in values.T]).T
    for seen in (kind(axis=-1).calibrate(values), kind(axis=1).calibrate(values.T[None])):
        np.testing.assert_allclose(seen.range(), alone, 0, 1e-9 * np.abs(values).max())
        assert seen.statistics.mean.shape == (3,) and seen.statistics.percentile([1, 2]).shape == (2, 3)


@every_kind
@quickly
@given(values=vectors, poison=st.sampled_from([np.nan, np.inf, -np.inf, 1e300]), at=st.integers(0, 40))
def test_a_refused_batch_names_the_tensor_and_changes_nothing(kind, values, poison, at):
    seen = kind(name="Layer 3's output").calibrate(values)
    before, bad = seen.state_dict(), np.insert(values.astype(np.float64), at % len(values), poison)
    cause = "NaN" if np.isnan(poison) else "infinity" if np.isinf(poison) else "beyond float32"
    for refused in (lambda: seen.observe(bad), lambda: seen.calibrate([values, bad])):
        with pytest.raises(mq.MinqatError, match=f"Layer 3's output .*{cause}"):
            refused()
        assert_same_state(seen.state_dict(), before)


@quickly
@given(values=vectors, percent=st.floats(0, 100))
def test_a_percentile_lies_between_its_two_ranks_to_within_a_bucket(values, percent):
    found, tiny = MinMax().calibrate(values).statistics.percentile(percent), np.finfo(np.float32).tiny
    below, above = (np.percentile(values, percent, method=method) for method in ("lower", "higher"))
    assert below - abs(below) / 128 - tiny <= found <= above + abs(above) / 128 + tiny


@every_kind
@pytest.mark.parametrize("constant", [0.0, -0.0, 2.5, -1e-3])
def test_a_constant_comes_back_as_it_is(kind, constant):
    values = np.full(5, constant, np.float32)
    seen = kind().calibrate(values)
    assert seen.range() == (values[0], values[0])
    np.testing.assert_allclose(mq.FakeQuantize.from_observer(seen).to("numpy")(values).numpy(), values, 1e-6)


@every_kind
def test_any_layout_or_real_dtype_gives_the_same_range_and_is_left_alone(kind):
    values = np.random.default_rng(0).integers(-99, 99, (6, 8)).astype(np.float32)
    frozen = np.repeat(values, 2, 1)[:, ::2]
    frozen.flags.writeable = False
    forms = [frozen, np.asfortranarray(values), mq.Tensor(values), [values.tolist()]]
    for form in (*forms, *(values.astype(dtype) for dtype in ("float16", "float64", "int64", ">f4"))):
        np.testing.assert_array_equal(kind(axis=0).calibrate(form).range(), kind(axis=0).calibrate(values).range())
    np.testing.assert_array_equal(frozen, values)


@every_kind
def test_reset_and_calibrate_forget_the_past(kind):
    seen = kind().calibrate([np.array([-50.0, 50.0])])
    assert seen.calibrate([1.0, 2.0, 4.0]).range() == kind().calibrate(np.array([1.0, 2.0, 4.0])).range()
    seen.reset()
    assert not seen.is_calibrated
    for ask in (seen.range, seen.ranges, lambda: seen.statistics, lambda: mq.FakeQuantize.from_observer(seen)):
        with pytest.raises(mq.MinqatError, match="not calibrated"):
            ask()


@every_kind
def test_bad_input_is_named(kind):
    three = kind(axis=1).calibrate(np.ones((2, 3)))
    for message, mistake in (
        ("empty", lambda: kind().observe(np.zeros((0, 3)))),
        ("no batches", lambda: kind().calibrate([])),
        ("no axis 2", lambda: kind(axis=2).observe(np.ones((2, 3)))),
        ("real numbers", lambda: kind().observe(np.array([1j]))),
        ("real numbers", lambda: kind().observe(["a"])),
        ("had 3 channels, but now has 4", lambda: three.observe(np.ones((2, 4)))),
        ("Cannot merge", lambda: three.merge(kind())),
        ("Cannot merge", lambda: kind().merge(MSE() if kind is MinMax else MinMax())),
        ("0 to 100", lambda: three.statistics.percentile(101)),
    ):
        with pytest.raises(mq.MinqatError, match=message):
            mistake()


@pytest.mark.parametrize(
    ("kind", "setting"), [(MovingAverage, 1.5), (Percentile, 0.999), (MeanStd, 0), (MeanStd, np.nan), (MSE, 17)]
)
def test_a_setting_out_of_range_is_refused(kind, setting):
    with pytest.raises(mq.MinqatError, match=f"not {setting}"):
        kind(setting)


def test_the_moving_average_starts_from_the_mean_of_its_calibration():
    seen = MovingAverage(0.75).calibrate([np.array([0.0, high]) for high in (1, 2, 6)])
    assert seen.range() == (0, 3)
    assert observed(seen, [-4, 7]).range() == (-1, 4)


def test_merged_moving_averages_count_every_batch_once():
    seen = MovingAverage().calibrate([np.array([0.0, 10])])
    seen.merge(MovingAverage().calibrate([np.array([-4.0, high]) for high in (1, 2, 3)]))
    assert seen.range() == (-3, 4)


def test_a_second_batch_updates_the_histogram_and_the_deviation():
    uniform = np.linspace(0, 1, 10_001)
    assert observed(Percentile(), uniform, uniform).statistics.percentile(50) == pytest.approx(0.5, rel=1e-3)
    both = np.concatenate([uniform, uniform + 100])
    np.testing.assert_allclose(
        observed(MeanStd(0.5), uniform, uniform + 100).range(), both.mean() + np.array([-0.5, 0.5]) * both.std()
    )


@pytest.mark.parametrize("shape", [(1, 300, 1000), (1000, 300, 1), (3, 2, 100_000), (1, 2, 300_000)])
def test_a_tensor_too_large_to_take_at_once_loses_nothing(shape):
    values = np.random.default_rng(0).lognormal(np.arange(shape[1])[:, None] % 7, 1, shape).astype(np.float32)
    seen = MinMax(axis=1).calibrate(values).statistics
    np.testing.assert_allclose(seen.std, values.std((0, 2), np.float64))
    np.testing.assert_allclose(seen.percentile([0, 30, 100]), np.percentile(values, [0, 30, 100], (0, 2)), 1 / 128)


def test_one_outlier_does_not_swallow_the_percentile():
    values = np.append(np.random.default_rng(0).random(20_000), 1e4)
    np.testing.assert_allclose(Percentile(99.9).calibrate(values).range(), np.percentile(values, [0.1, 99.9]), 0.01)


@every_kind
def test_memory_grows_with_neither_the_range_nor_the_stream(kind):
    seen, values = kind(), np.linspace(0, 1, 50_000, dtype=np.float32)
    tracemalloc.start()
    try:
        observed(seen, values * 1e-6, values * 1e6)
        size = sum(array.nbytes for array in seen.state_dict().values())
        for _ in range(20):
            seen.observe(values * 1e6)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4e6 and sum(array.nbytes for array in seen.state_dict().values()) == size


@pytest.mark.parametrize("name", HEAVY_TAILED)
def test_percentiles_of_heavy_tails_are_within_one_percent_however_they_are_split(name):
    rng = np.random.default_rng(0)
    values, percents = HEAVY_TAILED[name](rng, 600_000).astype(np.float32), [0, 0.01, 0.1, 1, 25, 50, 75, 99.99, 100]
    for batches in (values, np.split(np.sort(values), 12), np.split(values, np.sort(rng.choice(len(values), 30)))):
        found = Percentile().calibrate(batches).statistics.percentile(percents)
        np.testing.assert_allclose(found, np.percentile(values, percents), 0.01)


@pytest.mark.parametrize("name", HEAVY_TAILED)
@pytest.mark.parametrize(("bits", "symmetric"), [(2, True), (4, False), (8, False)])
def test_mse_is_as_good_as_a_search_on_the_values_themselves(name, bits, symmetric):
    values = HEAVY_TAILED[name](np.random.default_rng(1), 4000).astype(np.float32)
    shares = np.geomspace(1, 0.02, 24)
    candidates = [(values.min() * below, values.max() * above) for below in shares for above in shares]
    least = min(squared_error(values, ends, bits, symmetric) for ends in candidates)
    assert squared_error(values, MSE(bits, symmetric).calibrate(values).range(), bits, symmetric) <= least * 1.02


def test_entropy_is_a_search_and_not_a_fixed_percentile():
    rng = np.random.default_rng(0)
    uniform, tailed = rng.random(100_000), rng.exponential(size=100_000)
    with_outliers = np.append(uniform, [40, 50])

    def kept(values, bits):
        return np.mean(values <= Entropy(bits).calibrate(values).range()[1])

    assert kept(uniform, 8) > 0.98
    assert 0.9 < kept(tailed, 3) < kept(tailed, 5) < kept(tailed, 8)
    assert 0.9 < Entropy(4).calibrate(with_outliers).range()[1] < 3


def test_entropy_minimises_the_divergence_of_a_plain_histogram():
    """TensorRT's procedure, on equal bins, written out. Our range must be near the floor of its valley."""
    values = np.random.default_rng(0).exponential(size=400_000)
    counts, edges = np.histogram(values, 512, (0, values.max()))

    def divergence(high, levels=16):
        kept = int(np.clip(np.searchsorted(edges, high), levels, 512))
        p, code = counts[:kept].astype(float), np.arange(kept) * levels // kept
        q = (np.bincount(code, p) / np.maximum(np.bincount(code, p > 0), 1))[code]
        p[-1] += counts[kept:].sum()
        p, q = p[p > 0] / p.sum(), np.maximum(q[p > 0], 1e-9) / p.sum()
        return p @ np.log(p / q)

    least = min(map(divergence, edges))
    assert divergence(Entropy(4).calibrate(values).range()[1]) < 1.25 * least < divergence(values.max()) / 1.5


@pytest.mark.slow
@pytest.mark.parametrize("name", HEAVY_TAILED)
@pytest.mark.parametrize("bits", [4, 8])
def test_mse_has_no_more_error_than_pytorchs_histogram_observer(name, bits):
    torch = pytest.importorskip("torch")
    values = HEAVY_TAILED[name](np.random.default_rng(0), 200_000).astype(np.float32)
    peer = torch.ao.quantization.HistogramObserver(quant_min=0, quant_max=2**bits - 1)
    peer.dst_nbins = 2**bits  # its search would otherwise assume 8 bits
    for batch in np.split(values, 10):
        peer(torch.from_numpy(batch))
    scale, zero_point = (each.item() for each in peer.calculate_qparams())
    theirs = np.square(mq.fake_quantize(values, scale, zero_point, 0, 2**bits - 1) - values, dtype=float).mean()
    assert squared_error(values, MSE(bits).calibrate(np.split(values, 10)).range(), bits) <= theirs
