"""A model's diagnosis as tables and sentences, for the terminal, and as one HTML page that needs nothing else."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from minqat.compression.scoring import Facts
from minqat.export.c.costs import cost_line
from minqat.io.markup import Html, bar, card, document, table, tag
from minqat.runtime.memory import spelled

Table: TypeAlias = tuple[list[str], list[list[object]]]
_WORST = 10


def _or_dash(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def score_table(score: Facts) -> Table:
    styles = {"error": ".2%", "worst_column_error": ".2%", "cosine": ".4f", "agreement": ".1%"}
    rows = [[each["name"], *(_or_dash(each[key], style) for key, style in styles.items())] for each in score["outputs"]]
    return ["Output", "Error", "Worst column's", "Cosine", "Same top class"], rows


def score_notes(score: Facts, samples: str) -> list[str]:
    notes = [
        f"On {score['samples']} {samples}. Error is the root mean square, as a share of the float values' deviation."
    ]
    if "accuracy" in score:
        notes.append(f"Accuracy: {score['accuracy']:.1%} in integers, and {score['float_accuracy']:.1%} in float.")
    if "rmse" in score:
        notes.append(f"RMSE on the labels: {score['rmse']:.4g} in integers, and {score['float_rmse']:.4g} in float.")
    return notes


def override_notes(overrides: Facts) -> list[str]:
    by_bits = defaultdict[int, list[str]](list)
    for name, bits in overrides.items():
        for count in set(bits.values()):
            by_bits[count].append(name)
    return [f"These have {count} bits, as overrides: {', '.join(by_bits[count])}." for count in sorted(by_bits)]


def _accuracy(score: Facts) -> tuple[str, float]:
    """The figure that is nearest to an accuracy, and its name."""
    first = score["outputs"][0]
    known = {"Accuracy": score.get("accuracy"), "Same top class": first["agreement"], "1 − error": 1 - first["error"]}
    return next((name, value) for name, value in known.items() if value is not None)


def size_table(sizes: Sequence[Facts]) -> Table:
    def row(each: Facts) -> list[object]:
        figures = f"{_accuracy(each['score'])[1]:.1%}", f"{each['score']['outputs'][0]['error']:.2%}"
        return [each["weights"], f"{each['bytes']:,}", *figures, "yes" * each["chosen"]]

    headers = ["Weights", "Bytes", _accuracy(sizes[0]["score"])[0], "Error", "Chosen"]
    return headers, list(map(row, sorted(sizes, key=lambda each: each["bytes"])))


def _size_plot(sizes: Sequence[Facts], limit: int) -> bytes:
    """An SVG, drawn here so that `compress` needs no plotting library."""
    name, values = _accuracy(sizes[0]["score"])[0], [_accuracy(each["score"])[1] for each in sizes]
    widest, low, high = 1.1 * max(limit, *(each["bytes"] for each in sizes)), min(values) - 0.01, max(values) + 0.01

    def x(nbytes: float) -> str:
        return f"{70 + 550 * nbytes / widest:.1f}"

    def y(value: float) -> str:
        return f"{270 - 240 * (value - low) / (high - low):.1f}"

    marks = [tag("path", d="M70 30V270H620", fill="none", stroke="gray"), tag("text", name, x="4", y="16")]
    marks += [tag("text", f"{each:.1%}", x="64", y=y(each), text_anchor="end") for each in np.linspace(low, high, 5)]
    marks += [
        tag("text", spelled(int(each)), x=x(each), y="290", text_anchor="middle") for each in np.linspace(0, widest, 5)
    ]
    marks += [tag("path", d=f"M{x(limit)} 30V270", stroke="#c62828", stroke_dasharray="4")]
    marks += [tag("text", "The limit", x=x(limit), y="24", text_anchor="middle", fill="#c62828")]
    for each, value in zip(sizes, values):
        place, colour = (x(each["bytes"]), y(value)), "#2a6fdb" if each["chosen"] else "gray"
        marks += [tag("circle", cx=place[0], cy=place[1], r="5", fill=colour)]
        marks += [tag("text", each["weights"], x=place[0], y=place[1], dy="19", text_anchor="middle", fill=colour)]
    style = {"viewBox": "0 0 660 300", "font_family": "sans-serif", "font_size": "12"}
    return tag("svg", *marks, xmlns="http://www.w3.org/2000/svg", **style).encode()


def compression_page(name: str, metrics: Facts) -> str:
    """Of what `compress` found."""
    body = [tag("p", warning, class_="defeat") for warning in metrics["warnings"]]
    if score := metrics["score"]:
        notes = " ".join(score_notes(score, "samples that did not calibrate it"))
        body += [tag("h2", "Against float"), table(*score_table(score)), tag("p", notes)]
    if sizes := metrics["sizes"]:
        plot = card("Each model that was tried, before any fine-tuning", _size_plot(sizes, metrics["max_size"]))
        body += [tag("h2", "Accuracy against size"), plot, table(*size_table(sizes))]
    body += [
        tag("h2", "What it costs"),
        *[tag("p", each) for each in (cost_line(metrics), *override_notes(metrics["overrides"]))],
    ]
    return document(name, *body)


def float_note(facts: Facts) -> str:
    if facts["source"]:
        return f"Float is {facts['source']}."
    return "Float is the same rounded weights with no other rounding. For the weights' error too, give --source."


def site_table(sites: Sequence[Facts]) -> Table:
    has_shares = "share" in sites[0] if sites else False

    def row(site: Facts) -> list[object]:
        figures = [_or_dash(site["snr_db"], ".1f"), f"{site['clipped']:.2%}", site["gap"], f"{site['differing']:.2%}"]
        return [site["name"], site["bits"], *figures, *([f"{site['share']:.1%}"] if has_shares else [])]

    headers = [
        "Rounding site",
        "Bits",
        "SNR, dB",
        "Clipped",
        "Gap, steps",
        "Differing",
        *["Share of error"] * has_shares,
    ]
    return headers, list(map(row, sites))


def site_note(facts: Facts) -> str:
    over = f"{facts['windows']} windows" if "windows" in facts else f"{facts['samples']} samples"
    shares = "" if "windows" in facts else "\nShare of error is what a site's own rounding adds to the outputs' error."
    return (
        f"Over {over}. SNR is against the same weights in float, so it includes earlier layers' errors.\n"
        "Gap is the furthest that the integers are from the simulation on the same input codes, and Differing is how "
        f"often they differ.\nAn LSTM's are over its whole sequence, along which one differing step carries on.{shares}"
    )


def _sections(facts: Facts) -> Iterator[Html]:
    yield from (tag("p", warning, class_="defeat") for warning in facts.get("warnings", ()))
    if facts.get("score"):
        yield from (tag("h2", "Against float"), table(*score_table(facts["score"])))
        yield tag("p", " ".join([*score_notes(facts["score"], "samples"), float_note(facts)]))
    if worst := sorted((site for site in facts.get("sites", ()) if "share" in site), key=lambda site: -site["share"]):
        rows = [[site["name"], site["bits"], f"{site['share']:.1%}", bar(site["share"])] for site in worst[:_WORST]]
        yield from (tag("h2", "Where the error comes from"), table(["Rounding site", "Bits", "Share", ""], rows))
    if "sites" in facts:
        yield from (tag("h2", "Every rounding site"), tag("p", site_note(facts)), table(*site_table(facts["sites"])))
    layers = [
        [each["name"], each["op"], "×".join(map(str, each["shape"])), each["weight_bits"] or "", f"{each['bytes']:,}"]
        for each in facts["layers"]
    ]
    yield tag(
        "details",
        tag("summary", f"{len(layers)} layers"),
        table(["Layer", "Op", "Shape", "Weight bits", "Bytes"], layers),
    )
    yield from (tag("h2", "What it costs"), tag("p", cost_line(facts)))


def page(facts: Facts) -> str:
    return document(Path(facts["file"]).name, *_sections(facts))
