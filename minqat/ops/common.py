"""What op records share: checks on shapes and dtypes."""

from typing import Any

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Shape, Spec


def require(condition: object, message: str) -> None:
    if not condition:
        raise MinqatError(message)


def real(*specs: Spec | None) -> np.dtype[Any]:
    """The dtype of a result computed from these, which must all hold real values."""
    dtypes = [spec.dtype for spec in specs if spec is not None]
    require(
        all(dtype.kind == "f" for dtype in dtypes),
        "It needs real values but got whole numbers. Convert them with .astype('float32').",
    )
    return max(dtypes)  # the widest


def require_shape(what: str, spec: Spec | None, shape: Shape) -> None:
    if spec is not None:
        require(spec.shape == shape, f"The {what} must have shape {shape}, not {spec.shape}.")


def like_first(first: Spec, *others: Spec | None, **attrs: Any) -> Spec:
    return Spec(first.shape, real(first))
