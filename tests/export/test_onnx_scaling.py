"""With `scaling`, a forecaster's graph takes raw values and gives what `forecast` does."""

import dataclasses
import functools

import numpy as np
import pytest

import minqat as mq
from minqat.integer.encoding import CALENDAR_COUNTS, Encoding, FlatSpread, Variable
from tests.support import layers
from tests.support.exporting import forecaster
from tests.support.model_files import EXPECTED, MODEL
from tests.support.onnx_running import assert_close, exported, in_each_runtime, onnx

BATCH = 8
FORECASTER = functools.cache(forecaster)


def with_encoding(**changes):
    model = FORECASTER()
    encoding = dataclasses.asdict(dataclasses.replace(model.encoding, **changes))
    return mq.IntegerModel(model.network, {"encoding": encoding}, "numpy")


def windows():
    """Among them flat ones, one that varies only by rounding, and categories that training never saw."""
    rng = np.random.default_rng(0)
    sales = rng.normal(0.5, 2, (BATCH, 7))
    sales[:5] = np.array([[0], [5], [-0.1], [1e15], [1e6]]) + sales[:5] * np.array([[0], [0], [0], [1], [0.01]])
    columns = {
        "sales": sales,
        "size": rng.normal(3, 0.7, BATCH),
        "shop": np.array(list("abcdcbab")),
        "region": rng.choice(["north", "south"], BATCH),
        "price": rng.normal(20, 4, (BATCH, 10)),
        "discount": rng.normal(-0.1, 1e-3, (BATCH, 10)),
        "heat": rng.normal(1e9, 3e7, (BATCH, 7)),
        "sky": rng.choice(["1", "2", "true", "hail"], (BATCH, 7)),
    }
    return columns, rng.integers(-(10**9), 4 * 10**9, (BATCH, 10))


def around_the_network(encoding):
    """The scaling alone. It gives the network's inputs, and the forecast from an output that it is handed last."""
    from minqat.export.onnx.builder import Builder, typed
    from minqat.export.onnx.scaling import ML_DOMAIN, ML_OPSET, Scaling

    g = Builder()
    scaling, output = Scaling(g, encoding), g.unique("output")
    results = [*scaling.encode(), scaling.restore(output)]
    constants = g.prune(results)
    graph = g.graph(
        "scaling",
        [*scaling.inputs, typed(output, None, None, None)],
        map(onnx.helper.make_empty_tensor_value_info, results),
    )
    graph.initializer.extend(constants)
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(ML_DOMAIN, ML_OPSET)]
    return onnx.helper.make_model_gen_version(graph, opset_imports=opsets)


def assert_same_bits(run, encoding, columns, times=None):
    inputs, level, spread = encoding.encode(columns, None if times is None else times.astype("datetime64[s]"))
    output = np.random.default_rng(1).standard_normal((len(level), encoding.horizon, 3), np.float32)
    found = run(around_the_network(encoding), [*columns.values(), *([] if times is None else [times]), output])
    for each, expected in zip(found, [*inputs, encoding.restore(output, level, spread)], strict=True):
        np.testing.assert_array_equal(each, expected, strict=True)


def ports(each):
    tensor = each.type.tensor_type
    shape = [size.dim_param or size.dim_value for size in tensor.shape.dim]
    return each.name, onnx.TensorProto.DataType.Name(tensor.elem_type), *shape


@in_each_runtime(quick=True)
@pytest.mark.parametrize("flat", [None, FlatSpread(0.0), FlatSpread(3.0), FlatSpread(3.0, 0.25)])
@pytest.mark.parametrize("non_negative", [False, True])
def test_the_scaling_has_pythons_bits(flat, non_negative, run):
    encoding = dataclasses.replace(FORECASTER().encoding, flat=flat, non_negative=non_negative)
    columns, times = windows()
    columns["price"][0, :2] = 1e300, -1e300
    assert_same_bits(run, encoding, columns, times)


@in_each_runtime(quick=True)
def test_a_long_window_is_added_in_order(run):
    encoding = Encoding((Variable("y", "observed"),), 500, 2, (0.1, 0.5, 0.9))
    assert_same_bits(run, encoding, {"y": np.random.default_rng(0).lognormal(0, 3, (BATCH, 500))})


@in_each_runtime(quick=True)
def test_the_calendar_of_every_month_in_800_years(run):
    parts = [Variable(name, "known", tuple(map(str, range(count)))[::-1]) for name, count in CALENDAR_COUNTS.items()]
    encoding = Encoding((Variable("y", "observed"), *parts), 1, 3, (0.1, 0.5, 0.9))
    starts = np.arange("1600-01", "2401-01", dtype="datetime64[M]").astype("datetime64[s]").astype(np.int64)
    times = starts[:, None] + np.array([-1, 0, 3599, 13 * 3600 + 14 * 86400])
    assert_same_bits(run, encoding, {"y": np.ones((len(times), 1))}, times)


@in_each_runtime(quick=True)
@pytest.mark.parametrize(
    ("categories", "values", "kind"),
    [
        (("7", "-3", "0", "9007199254740993"), [0, -3, 7, 8, 2**53 + 1, 2**53], "INT64"),
        (("true", "false"), [False, True], "BOOL"),
        (("true",), [False, True], "BOOL"),
        (("7", "007"), ["007", "7", "07"], "STRING"),
        (("none", "½ price", ""), ["½ price", "", "none", "None"], "STRING"),
    ],
)
def test_categories_come_as_what_they_are(categories, values, kind, run):
    encoding = Encoding((Variable("y", "observed"), Variable("c", "static", categories)), 1, 1, (0.1, 0.5, 0.9))
    assert ports(around_the_network(encoding).graph.input[1]) == ("c", kind, "batch")
    assert_same_bits(run, encoding, {"y": np.ones((len(values), 1)), "c": np.array(values)})


@in_each_runtime(quick=True)
def test_the_whole_graph_forecasts(run, tmp_path):
    model, (columns, times) = with_encoding(flat=FlatSpread(3.0, 0.25), non_negative=True), windows()
    (found,) = run(exported(model, tmp_path, scaling=True), [*columns.values(), times])
    inputs, level, spread = model.encoding.encode(columns, times.astype("datetime64[s]"))
    (bare,) = run(exported(model, tmp_path), inputs)
    np.testing.assert_array_equal(found, model.encoding.restore(bare, level, spread), strict=True)
    expected = model.forecast(columns, times.astype("datetime64[s]"))
    assert_close(*[(each - level[..., None]) / spread[..., None] for each in (found, expected)])


@in_each_runtime(quick=True)
def test_the_model_of_version_1_gives_its_recorded_forecast(run, tmp_path):
    graph = exported(mq.load(MODEL, "numpy"), tmp_path, scaling=True)
    assert list(map(ports, (*graph.graph.input, *graph.graph.output))) == [
        ("sales", "DOUBLE", "batch", 4),
        ("offer", "STRING", "batch", 6),
        ("heat", "DOUBLE", "batch", 4),
        ("times", "INT64", "batch", 6),
        ("forecast", "DOUBLE", "batch", 2, 3),
    ]
    values = EXPECTED["columns"] | {"times": np.array(EXPECTED["times"], "datetime64[s]")}
    (found,) = run(graph, [np.array(values[each.name])[None] for each in graph.graph.input])
    assert_close(found[0], np.array(EXPECTED["forecast"]))


@in_each_runtime(quick=True)
def test_a_window_that_forecast_refuses_gives_nan_and_spares_the_others(run, tmp_path):
    graph, (columns, times) = exported(with_encoding(non_negative=True), tmp_path, scaling=True), windows()
    (before,) = run(graph, [*columns.values(), times])
    columns["sales"][0, 2], columns["sales"][1, 0], columns["size"][2] = np.nan, 1e200, np.nan
    columns["price"][3, 9], columns["heat"][4, 0] = np.inf, -np.inf
    (after,) = run(graph, [*columns.values(), times])
    assert np.isnan(after[:5]).all() and np.array_equal(after[5:], before[5:])


@in_each_runtime(quick=True)
def test_columns_keep_their_names_whatever_they_are(run, tmp_path):
    names = ("forecast", "times", "c1", "größe / m²", "scaling/Sub", "known_real", "a b", "output")
    graph, (columns, times) = exported(forecaster(names), tmp_path, scaling=True), windows()
    assert [each.name for each in graph.graph.input[:-1]] == list(names)
    assert graph.graph.input[-1].name.startswith("times_") and graph.graph.output[0].name.startswith("forecast_")
    plain = exported(FORECASTER(), tmp_path, scaling=True)
    assert np.array_equal(*[run(each, [*columns.values(), times]) for each in (graph, plain)])


def test_only_a_forecaster_has_scaling(tmp_path):
    with pytest.raises(mq.MinqatError, match="not trained on a table"):
        mq.export.to_onnx(layers.converted("masks")[0], tmp_path / "model.onnx", scaling=True)
    assert not list(tmp_path.iterdir())
