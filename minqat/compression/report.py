"""A model's diagnosis as tables and sentences, for the terminal, and as one HTML page that needs nothing else."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from minqat.compression.scoring import Facts
from minqat.export.c.costs import cost_line
from minqat.io.markup import Html, bar, document, table, tag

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
