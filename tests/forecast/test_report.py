"""The HTML report."""

import base64
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import minqat as mq
from minqat.forecast.saved import TrainingState
from minqat.forecast.summary import run_table
from tests.support.tables import run_command, shops

HOSTILE = ["<script>alert(1)</script>", '"><img src=x onerror=alert(1)>', r"$\frac{$ 温度 &amp;"]
TINY = {"lookback": 6, "hidden": 4, "heads": 2, "batch": 4, "steps": 4, "device": "numpy"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("run"), np.random.default_rng(0)
    table = {HOSTILE[0]: rng.random(200), "s": np.repeat([HOSTILE[1], "b"], 100), HOSTILE[2]: rng.random(200)}
    options = {"series": "s", "static": "s", "known": [HOSTILE[2]], "horizon": 2, "qat_steps": 3, **TINY}
    return folder, mq.forecast.train(table, HOSTILE[0], out=folder, bits="w8a8,w2a4", float_control=True, **options)


def test_the_report_is_whole_and_names_stay_text(run, capsys):
    folder, result = run
    assert run_command(capsys, "report", folder).out.strip() == str(folder / "report.html")
    page = Page(folder / "report.html")
    assert not page.tags & {"script", "link", "iframe"}
    assert all(any(name in text for text in page.texts) for name in HOSTILE)
    assert {cell for row in run_table(result.metrics)[1] for cell in row if cell} <= set(page.texts)
    assert "Mean q-risk on validation, against size" in page.texts
    assert (
        len(page.sources) == 6 + 3 + 2 + 3 + 2 + 6 + 1
    )  # forecasts, steps, worst, training, layers, histograms, attention
    for source in page.sources:
        kind, _, content = source.partition(",")
        assert kind == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(base64.b64decode(content)).tag.endswith("svg")


@pytest.mark.slow
def test_train_writes_a_report_on_the_smallest_model(tmp_path, capsys):
    (data := tmp_path / "flat.csv").write_text("y\n" + "7\n" * 80)
    flags = [f"--{name}={value}" for name, value in TINY.items()]
    arguments = "train", data, "--target=y", "--horizon=1", "--quantiles=0.5", "--qat-steps=0", *flags, "-o", tmp_path
    assert str(tmp_path / "report.html") in run_command(capsys, *arguments).err
    assert "Forecasts of y" in Page(tmp_path / "report.html").texts
    assert run_command(capsys, *arguments, "--force", "--no-report").status == 0
    assert not (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_plots_have_dates_and_the_naive_line_and_the_worst_series_comes_first(tmp_path):
    table = shops(names=("a", "b", "c"))
    table["sales"][-3:] += 500  # the last window of the last shop
    mq.forecast.train(table, "sales", time="day", series="shop", out=tmp_path, horizon=3, qat_steps=0, **TINY)
    page = Page(mq.forecast.write_report(tmp_path))
    plot = base64.b64decode(page.sources[0].partition(",")[2]).decode()  # matplotlib keeps each text as a comment
    assert re.findall(r"<!-- (2024.*?) -->", plot) == ["2024-02-12", "2024-02-15", "2024-02-18"]
    assert "<!-- naive -->" in plot
    texts = [text for text in page.texts[page.texts.index("The worst series") :] if text.strip()]
    assert texts[texts.index("worst series") + 7] == "c"
    assert next(text for text in texts if ", from " in text) == "c, from 2024-02-27"


def test_the_json_has_the_importances_that_the_model_computes(run):
    folder, result = run
    importance, state = result.metrics["importance"], TrainingState.load(folder)
    (season,), target = result.metrics["seasons"], HOSTILE[0]
    assert importance["static"] == {"s": 1}
    lags = (f"{target}: {name}" for name in ("smoothed", f"lag {season}", "mean season"))
    assert set(importance["future"]) == {HOSTILE[2], *lags}
    inputs = [state.states["sample"][name] for name in state.encoding.inputs]
    codes = next(each for name, each in result.model.trace(*inputs).items() if name.startswith("past.softmax"))
    grid = next(each for name, each in result.model.network.values() if name.startswith("past.softmax"))
    weights = grid.dequantize(codes).mean((0, 1))
    names = target, HOSTILE[2], f"{target}: change over {season}"
    assert importance["past"] == pytest.approx(dict(zip(names, weights, strict=True)), abs=0.01)


def test_refusals(run, tmp_path, monkeypatch):
    with pytest.raises(mq.MinqatError, match="not the folder of a finished run"):
        mq.forecast.write_report(tmp_path)
    with pytest.raises(mq.MinqatError, match=r"must end in \.html"):
        mq.forecast.write_report(run[0], run[0] / "model.safetensors")
    damaged = shutil.copytree(run[0], tmp_path / "damaged")
    for text in ("{", "{}", "[]", '{"parameters": "x"}'):
        (damaged / "metrics.json").write_text(text)
        with pytest.raises(mq.MinqatError, match="not as training wrote it"):
            mq.forecast.write_report(damaged)
    monkeypatch.setattr("minqat.forecast.report.can_plot", lambda: False)
    with pytest.raises(mq.MinqatError, match=r"minqat\[plot\]"):
        mq.forecast.write_report(run[0])
