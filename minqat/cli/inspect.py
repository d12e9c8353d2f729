"""`minqat inspect`: what a file holds and, for a model, how each of its rounding sites does on a table."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from minqat.cli.console import JsonOption, results, say, show, show_json, show_table
from minqat.cli.forecast import DateFormat, Decimal, Missing, Separator, TextEncoding, given
from minqat.core.errors import MinqatError
from minqat.export.gguf import open_gguf
from minqat.forecast.audit import audit_on_table
from minqat.forecast.deployed import model_path
from minqat.forecast.saved import MAX_HEADER_BYTES
from minqat.formats.file import open_checkpoint
from minqat.integer import file as model_file
from minqat.integer.contents import contents
from minqat.integer.model import load
from minqat.io.safetensors import load_header

Facts = dict[str, Any]
_OTHER_FILES = {  # that minqat writes, by suffix
    ".onnx": "an ONNX graph. Inspect the model that it was exported from",
    ".c": "C source. Inspect the model that it was exported from",
    ".h": "C source. Inspect the model that it was exported from",
    ".json": "JSON, which any text editor shows",
    ".html": "a page for a browser",
    ".csv": "a table. To measure a model on it: minqat inspect MODEL --data TABLE",
}


def inspect(
    file: Annotated[Path, typer.Argument(help="A model, the folder of a run, or any safetensors or GGUF file.")],
    data: Annotated[
        Path | None, typer.Option(help="Measure each rounding site on this table. It needs the run's training file.")
    ] = None,
    missing: Missing = None,
    date_format: DateFormat = None,
    decimal: Decimal = None,
    separator: Separator = None,
    encoding: TextEncoding = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's layers, grids and bytes, or the tensors of any other file."""
    spelling, path = given(locals(), "file", "data", "as_json"), model_path(file)
    if path.is_file() and (other := _OTHER_FILES.get(path.suffix.lower())):
        raise MinqatError(f"{path} is {other}.")
    is_gguf = path.suffix.lower() == ".gguf"
    header = {} if is_gguf else load_header(path, MAX_HEADER_BYTES)
    facts: Facts = {"file": str(path)}
    if is_model := header.get("format") == model_file.FORMAT or (data is not None and not is_gguf):
        model = load(path, "numpy")
        facts |= {"format": header["format"], "version": header["version"]} | contents(model, path.stat().st_size)
        facts |= {} if data is None else audit_on_table(model, path.parent, data, **spelling)
    elif data is not None:
        raise MinqatError(f"--data is for a model that minqat train wrote, and {path} is a GGUF checkpoint.")
    else:
        facts |= _tensors(path, is_gguf, header)
    (show_json if as_json else _show_model if is_model else _show_tensors)(facts)


def _tensors(path: Path, is_gguf: bool, header: Mapping[str, Any]) -> Facts:
    """No tensor is read, so a checkpoint of any size is listed at once."""
    with open_gguf(path, say) if is_gguf else open_checkpoint(path) as (entries, _):
        kind = "minqat quantized checkpoint" if any(each.description for each in entries.values()) else "safetensors"
        tensors = [
            {"name": name, "shape": each.shape, "format": each.format, "bytes": each.nbytes}
            for name, each in sorted(entries.items())
        ]
        # A file with our header holds training state or statistics, and not only weights.
        float_bytes = None if header else 4 * sum(math.prod(each.shape) for each in entries.values())
    size, version = path.stat().st_size, header.get("version")
    return {
        "format": "GGUF" if is_gguf else str(header.get("format", kind)),
        "version": version if isinstance(version, int) else None,
        "bytes": size,
        "float_bytes": float_bytes,
        "compression_ratio": float_bytes and float_bytes / size,
        "tensors": tensors,
    }


def _shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def _span(values: Sequence[float], style: str) -> str:
    return " to ".join(dict.fromkeys(format(value, style) for value in (min(values), max(values))))


def _grid_cells(grid: Facts | None) -> list[object]:
    if grid is None:
        return ["index", "", ""]
    return [grid["bits"], _span(grid["scale"], ".3g"), _span(grid["zero_point"], "d")]


def _show_title(facts: Facts) -> None:
    version = "" if facts["version"] is None else f", format version {facts['version']}"
    show(f"{facts['file']}: {facts['format']}{version}\n")


def _show_tensors(facts: Facts) -> None:
    _show_title(facts)
    rows = [[each["name"], _shape(each["shape"]), each["format"], f"{each['bytes']:,}"] for each in facts["tensors"]]
    show_table(["Tensor", "Shape", "Format", "Bytes"], rows, text_columns=3)
    show(f"\n{len(rows)} tensors in {facts['bytes']:,} bytes.")
    _show_ratio(facts)


def _show_ratio(facts: Facts) -> None:
    if before := facts["float_bytes"]:
        show(f"As float32 the weights take {before:,}: a compression ratio of {facts['compression_ratio']:.2f}.")


def _show_layers(facts: Facts) -> None:
    """One table or, on a terminal that is too narrow for it, one of sizes and one of grids."""
    rows: list[list[object]] = [["Layer", "Op", "Shape", "Weight bits", "Bytes", "Bits", "Scale", "Zero point"]]
    for each in (*facts["inputs"], *facts["layers"]):
        sizes = each.get("weight_bits") or "", f"{each['bytes']:,}" if each.get("bytes") else ""
        rows.append([each["name"], each.get("op", "input"), _shape(each["shape"]), *sizes, *_grid_cells(each["grid"])])
    width = sum(max(len(str(cell)) for cell in column) + 3 for column in zip(*rows))
    is_narrow = results.is_terminal and results.width < width
    for columns, text_columns in [((0, 1, 2, 3, 4), 3), ((0, 5, 6, 7), 1)] if is_narrow else [(range(8), 3)]:
        headers, *cells = ([str(row[column]) for column in columns] for row in rows)
        show_table(headers, cells, text_columns)
        show("")


def _show_model(facts: Facts) -> None:
    _show_title(facts)
    _show_layers(facts)
    if encoding := facts["encoding"]:
        target, *others = encoding["variables"]
        show(
            f"It forecasts {encoding['horizon']} steps of {target['name']!r} from {encoding['lookback']}, at the "
            f"quantiles {', '.join(map(str, encoding['quantiles']))}."
        )
        for kind in dict.fromkeys(each["kind"] for each in others):
            show(f"{kind.capitalize()} inputs: {', '.join(repr(x['name']) for x in others if x['kind'] == kind)}.")
    show(f"{len(facts['layers'])} layers in {facts['bytes']:,} bytes, {facts['header_bytes']:,} of them the header.")
    _show_ratio(facts)
    if "sites" in facts:
        _show_sites(facts["sites"], facts["windows"])


def _show_sites(sites: Sequence[Facts], windows: int) -> None:
    def row(site: Facts) -> list[object]:
        snr = "-" if site["snr_db"] is None else f"{site['snr_db']:.1f}"
        return [site["name"], site["bits"], snr, f"{site['clipped']:.2%}", site["gap"], f"{site['differing']:.2%}"]

    show("")
    show_table(["Rounding site", "Bits", "SNR, dB", "Clipped", "Gap, steps", "Differing"], map(row, sites))
    show(
        f"\nOver {windows} windows. SNR is against the same weights in float, so it includes earlier layers' errors.\n"
        "Gap is the furthest that the integers are from the simulation on the same input codes, and Differing is how "
        "often they differ.\nAn LSTM's are over its whole sequence, along which one differing step carries on."
    )
