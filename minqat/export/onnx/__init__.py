"""An integer model as a standard QuantizeLinear/DequantizeLinear graph: close to its bits, and not exact."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from minqat.core.errors import MinqatError
from minqat.integer.model import IntegerModel, require_integer_model
from minqat.io.files import PathLike, make_folder, write_bytes

OPSET = 21  # the first with 16-bit and 4-bit codes


def to_onnx(model: IntegerModel, path: PathLike, *, scaling: bool = False) -> None:
    """Write a graph with the model's inputs and outputs, a free batch axis, and `model.about` as metadata.

    With `scaling`, a forecaster's graph takes raw values by column name, and gives what `model.forecast` does.
    """
    require_integer_model(model)
    if scaling and model.encoding is None:
        raise MinqatError("This model was not trained on a table, so it has no input scaling to put in the graph.")
    if importlib.util.find_spec("onnx") is None:
        raise MinqatError("Exporting to ONNX needs the onnx package: pip install 'minqat[onnx]'")
    from minqat.export.onnx.graph import build

    make_folder(Path(path).parent)
    write_bytes(path, build(model, OPSET, scaling).SerializeToString())
