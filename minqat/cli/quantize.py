"""`minqat quantize`: any safetensors checkpoint into any of the formats."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import track

from minqat.cli.console import JsonOption, notes, say, show, show_json, show_table
from minqat.compression.checkpoint import Conversion, Outcome, is_named
from minqat.core.errors import MinqatError, require_positive, suggest
from minqat.export import gguf
from minqat.formats.file import open_checkpoint, write_checkpoint
from minqat.formats.names import FORMAT_NAMES, find_format
from minqat.integer import file as model_file
from minqat.io.files import refuse_to_replace, replacing
from minqat.io.safetensors import load_header


def quantize(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A safetensors or GGUF checkpoint. It is only read.")],
    format: Annotated[str, typer.Option("--format", "-f", help=f"Any of {FORMAT_NAMES}. f32 restores.")],
    output: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="safetensors, or GGUF if it ends in .gguf.")
    ],
    group_size: Annotated[
        int | None, typer.Option(help="For integers and float8: a scale for each this many values of a row.")
    ] = None,
    per_tensor: Annotated[
        bool, typer.Option("--per-tensor", help="For integers and float8: one scale a tensor, not one a channel.")
    ] = False,
    keep: Annotated[
        list[str] | None, typer.Option(help="Leave the tensors that match this name or pattern. May be repeated.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Quantize a checkpoint tensor by tensor, and report each one's size and error."""
    conversion = Conversion(find_format(format), group_size, per_tensor, keep or ())
    _require_sense(conversion, source, output)
    outcomes = _convert(conversion, source, output)
    if json:
        summary: dict[str, Any] = {"source": str(source), "output": str(output), "format": conversion.codec.name}
        summary |= {"source_bytes": source.stat().st_size, "bytes": output.stat().st_size}
        summary["compression_ratio"] = summary["source_bytes"] / summary["bytes"]
        show_json(summary | {"tensors": [dataclasses.asdict(outcome) for outcome in outcomes]})
    else:
        _show(outcomes, conversion.codec.name, source, output)


def _is_gguf(path: Path) -> bool:
    return path.name.lower().endswith(".gguf")


def _holds_an_integer_model(path: Path) -> bool:
    try:
        return load_header(path, model_file.MAX_HEADER_BYTES).get("format") == model_file.FORMAT
    except MinqatError:
        return False  # reading it as a checkpoint says what is wrong


def _require_sense(conversion: Conversion, source: Path, output: Path) -> None:
    """All that can be refused before any work is done."""
    require_positive(**{"--group-size": conversion.group_size})
    if conversion.per_tensor and conversion.group_size is not None:
        raise MinqatError("Give --per-tensor or --group-size, not both.")
    if (conversion.per_tensor or conversion.group_size) and not conversion.codec.has_scales:
        raise MinqatError(f"--per-tensor and --group-size are for integers and float8, not {conversion.codec.name}.")
    try:
        if output.is_dir():
            raise MinqatError(f"{output} is a folder. Name the file to write.")
    except OSError as error:
        raise MinqatError(f"Cannot reach {error.filename}: {error.strerror}.") from None
    refuse_to_replace(output, "the input file", source)
    if not _is_gguf(source) and _holds_an_integer_model(source):
        raise MinqatError(f"{source} is an integer model already. For other bits: minqat train --from RUN --bits w4a8")
    if _is_gguf(output):
        gguf.require_writable(conversion.codec.name)


def _convert(conversion: Conversion, source: Path, output: Path) -> list[Outcome]:
    # Both kinds of file begin with every tensor's size, which is known only once each has been tried. So new bytes
    # wait in a scratch file: beside the output, because the system's temporary folder may be memory.
    with (
        gguf.open_gguf(source, say) if _is_gguf(source) else open_checkpoint(source) as (entries, metadata),
        replacing(output) as file,
        tempfile.TemporaryFile(dir=output.parent) as scratch,
    ):
        if not entries:
            raise MinqatError(f"{source} holds no tensors.")
        for pattern in conversion.keep:
            if not any(is_named(name, pattern) for name in entries):
                raise MinqatError(f"--keep {pattern!r} matches no tensor. {suggest(pattern, entries)}")
        outcomes = []
        for name in track(list(entries), "Quantizing", console=notes, transient=True, disable=not notes.is_terminal):
            entries[name], outcome = conversion(name, entries[name], scratch)
            if _is_gguf(output) and (wider := gguf.stored_format(name, entries[name])) != outcome.format:
                left = f"{outcome.left} GGUF has no {outcome.format}, so its values are {wider}."
                outcome = dataclasses.replace(
                    outcome, format=wider, bytes=gguf.stored_bytes(name, entries[name]), left=left
                )
            outcomes.append(outcome)
        if _is_gguf(output):
            gguf.write_gguf(file, entries, metadata, say)
        else:
            write_checkpoint(file, entries, metadata)
    return outcomes


def _show(outcomes: list[Outcome], format: str, source: Path, output: Path) -> None:
    def label(each: Outcome) -> list[str]:
        return [each.name, "×".join(map(str, each.shape)) or "scalar"]

    converted, left = [each for each in outcomes if not each.left], [each for each in outcomes if each.left]
    if left:
        rows = [[*label(each), each.format, each.left, f"{each.bytes:,}"] for each in left]
        show_table(["Left", "Shape", "Type", "Why", "Bytes"], rows, text_columns=4)
        show("")
    if converted:
        show_table(
            ["Converted", "Shape", "From", "Bytes before", "Bytes after", "RMSE", "Max error", "Relative"],
            [
                [
                    *label(each),
                    each.source_format,
                    f"{each.source_bytes:,}",
                    f"{each.bytes:,}",
                    f"{each.rmse:.3g}",
                    f"{each.max_error:.3g}",
                    f"{each.relative_error:.2%}",
                ]
                for each in converted
            ],
            text_columns=3,
        )
        show("")
    before, after = source.stat().st_size, output.stat().st_size
    change = f"{before / after:.2f}× smaller" if after <= before else f"{after / before:.2f}× larger"
    show(f"Wrote {output}: {len(converted)} of {len(outcomes)} tensors converted to {format}, and {len(left)} left.")
    show(f"{before:,} bytes became {after:,}, {change}.")
