"""Opening an observer's file."""

from __future__ import annotations

import numpy as np

from minqat.core.errors import MinqatError
from minqat.io.files import PathLike
from minqat.io.safetensors import load_tensors, require_format
from minqat.quant.observers.clipping import MSE, Entropy, MeanStd, Percentile
from minqat.quant.observers.extremes import MinMax, MovingAverage
from minqat.quant.observers.observer import Observer
from minqat.quant.observers.ranges import Ranges
from minqat.quant.observers.seen import FORMAT, VERSION

_KINDS = {kind.__name__: kind for kind in (MinMax, MovingAverage, Percentile, MeanStd, Entropy, MSE)}


def load(path: PathLike) -> Observer:
    """The observer that `save` wrote. A file with only the four vectors of `Ranges` gives a `MinMax`.

    If those have several entries, they are the channels of axis 0.
    """
    tensors, header = load_tensors(path)
    if header:
        require_format(path, header, FORMAT, VERSION)
        try:
            observer = _KINDS[header["observer"]](**header["settings"])
        except (KeyError, TypeError):
            raise MinqatError(f"{path} holds an observer that this version does not know: {header}.") from None
    else:
        ranges = Ranges.from_tensors(tensors, str(path))
        observer = MinMax(axis=None if len(ranges.min) == 1 else 0)
        tensors = observer.state_dict(len(ranges.min)) | {"batches": np.array(1), "ends": np.array(ranges[:2])}
    try:
        observer.load_state_dict(tensors)
    except MinqatError as error:
        raise MinqatError(f"{path}: {error}") from None
    return observer
