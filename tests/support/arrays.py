"""Hypothesis strategies for arrays and grids, and the recorded vectors."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from safetensors.numpy import load_file

from minqat.formats.codes import Codes
from tests.support.paths import RECORDINGS

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
all_codes = st.builds(Codes, st.integers(2, 16), st.booleans(), st.booleans())
finite = st.floats(width=32, allow_nan=False, allow_infinity=False)


def recorded(name):
    return load_file(RECORDINGS / f"{name}.safetensors")


def options(codes):
    return {"bits": codes.bits, "signed": codes.signed, "symmetric": codes.symmetric}


@st.composite
def arrays(draw, shapes=hnp.array_shapes(max_dims=3, max_side=5), exponents=(-30, 30)):  # noqa: B008
    """Finite float32 of any magnitude: two-sided, one-sided, far from zero, with ties and with repeats."""
    shape, rng = draw(shapes), np.random.default_rng(draw(st.integers(0, 2**16)))
    values = draw(
        st.sampled_from([rng.standard_normal(shape), rng.standard_t(1.5, shape), rng.integers(-8, 9, shape) / 2])
    )
    values = np.clip(values, -100, 100) + draw(st.sampled_from([0, 0, 5, -5]))
    return np.asarray(values * 10.0 ** draw(st.integers(*exponents)), np.float32)


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()
