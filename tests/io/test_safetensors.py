"""The one reader and the two writers agree with each other, and with the library."""

import io

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from minqat import MinqatError
from minqat.io import safetensors

TENSORS = {"scalar": np.array(1.5), "columns": np.arange(6, dtype=np.int16).reshape(2, 3).T, "none": np.zeros((0, 2))}
METADATA = {letter: f"é{letter}" for letter in "zebra"}


def streamed(tensors, metadata):
    scratch, file = io.BytesIO(), io.BytesIO()
    safetensors.write(file, {name: safetensors.append(scratch, array) for name, array in tensors.items()}, metadata)
    return file.getvalue()


@pytest.mark.parametrize("write", [safetensors.to_bytes, streamed])
def test_what_is_written_is_read(write, tmp_path):
    (path := tmp_path / "file").write_bytes(write(TENSORS, METADATA))
    arrays, metadata = safetensors.load_arrays(path)
    assert list(metadata.items()) == list(METADATA.items())
    for found in (arrays, load_file(path)):
        assert found.keys() == TENSORS.keys()
        for name, array in TENSORS.items():
            np.testing.assert_array_equal(found[name], array, strict=True)


def test_types_that_numpy_lacks_are_read(tmp_path):
    (path := tmp_path / "file").write_bytes(streamed({"x": np.array([1.5, -3], ml_dtypes.bfloat16)}, {}))
    assert safetensors.load_tensors(path)[0]["x"].astype(float).tolist() == [1.5, -3]


def test_a_checked_file_is_refused_whichever_byte_is_changed(tmp_path):
    content, path = safetensors.checked_bytes(TENSORS, {"format": "test", "version": 1}), tmp_path / "file"
    path.write_bytes(content)
    assert safetensors.load_checked(path, "test", 1, 1000)[0].keys() == TENSORS.keys()
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(MinqatError):
            safetensors.load_checked(path, "test", 1, 1000)
