"""`minqat compress`: an ONNX or TFLite model to an integer one."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from minqat.cli.console import JsonOption, progress_display, show, show_json, show_table
from minqat.compression.model import compress as compress_model
from minqat.compression.report import score_notes, score_table
from minqat.compression.scoring import Facts
from minqat.core.errors import MinqatError
from minqat.export.c.costs import cost_line
from minqat.io.files import refuse_to_replace, require_writable


def compress(
    model: Annotated[Path, typer.Argument(help="A .onnx or .tflite file.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="Where to save the integer model.")],
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="SAMPLES",
            help="A .npz or .safetensors file with an array for each input by name, and perhaps labels, or a .npy. "
            "A model that is already quantized needs none.",
        ),
    ] = None,
    bits: Annotated[str, typer.Option(help="Of the weights and of the activations.")] = "w8a8",
    qat_steps: Annotated[int, typer.Option(help="Fine-tune for so many steps against the float model.")] = 0,
    wide: Annotated[
        list[str] | None,
        typer.Option(metavar="LAYER", help="Keep these layers at 16 bits. It may hold *, and be repeated."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Turn your own model into a small integer one, and score that against the original."""
    refuse_to_replace(out, "the model", model)
    refuse_to_replace(out, "the samples", *filter(None, [data]))
    require_writable(out)
    if out.suffix.lower() in (".onnx", ".tflite", ".data", ".onnx_data", ".npz", ".npy"):
        raise MinqatError(
            f"The result is a minqat model, so name it like model.safetensors, not {out.name}. See minqat export."
        )
    with progress_display() as progress:
        result = compress_model(model, data, bits, qat_steps, wide=wide or (), progress=progress)
    result.model.save(out)
    if as_json:
        show_json(result.metrics)
    else:
        _show(result.metrics, out)


def _show(metrics: Facts, out: Path) -> None:
    if metrics["overrides"]:
        show(f"These have 16 bits, as overrides: {', '.join(metrics['overrides'])}.\n")
    if metrics["score"]:
        show_table(*score_table(metrics["score"]))
        show("\n".join(["", *score_notes(metrics["score"], "samples that did not calibrate it")]))
    else:
        show("It keeps the file's codes and scales. Give --data to score it.")
    show(f"Wrote {out}. {cost_line(metrics)}")
