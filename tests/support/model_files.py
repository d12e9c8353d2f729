"""The model files that are kept for good, and ways to alter one with its checksum made right again."""

import json

import numpy as np

from minqat.io.safetensors import checked_bytes, load_tensors
from tests.support.paths import FIXTURES

# Never write these again: they stand for the files that users already have.
FIXTURE = FIXTURES / "format_1"
MODEL, TABLE = FIXTURE / "model.safetensors", FIXTURE / "table.csv"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text("utf-8"))
INPUTS = [np.array(each) for each in EXPECTED["inputs"].values()]
MODEL_2 = FIXTURES / "format_2" / "model.safetensors"
EXPECTED_2 = json.loads(MODEL_2.with_name("expected.json").read_text("utf-8"))
INPUTS_2 = [np.array(each) for each in EXPECTED_2["inputs"].values()]
OP, NAME, READS, GRIDS, ARRAYS, SETTINGS = range(6)  # the fields of a layer


def altered(path, change, source=MODEL):
    """`change(header, tensors)` edits them in place."""
    tensors, header = load_tensors(source)
    change(header, tensors)
    path.write_bytes(checked_bytes(tensors, header))
    return path


def first(header, op):
    return next(layer for layer in header["layers"] if layer[OP] == op)


_EDGES = [
    0,
    1,
    -1,
    2,
    3,
    7,
    31,
    32,
    33,
    62,
    63,
    127,
    -128,
    255,
    2**15 - 1,
    2**15,
    -(2**15),
    2**24,
    2**31 - 1,
    1 - 2**31,
]
_ODDITIES = [
    None,
    True,
    "",
    "0",
    [],
    {},
    [[]],
    0.5,
    1e-45,
    3e38,
    1e999,
    float("nan"),
    2**31,
    2**62 - 1,
    -(2**63),
    10**30,
]


def _places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from _places(child)


def _number(value, rng):
    near = [value + 1, value - 1, -value, value * 2, value * 1000, type(value)(value / 2)]
    return rng.choice(near if rng.random() < 0.6 else _EDGES)


def _mutate_header(header, rng):
    places = [place for place in _places(header) if place[1] != "checksum"]
    parent, key = rng.choice(places)
    value, choice = parent[key], rng.random()
    if type(value) in (int, float) and choice < 0.8:
        parent[key] = _number(value, rng)
    elif isinstance(value, bool) and choice < 0.8:
        parent[key] = not value
    elif choice < 0.6:  # another entry of the same type: an op, a tensor's name, a grid, a layer
        parent[key] = json.loads(json.dumps(rng.choice([p[k] for p, k in places if type(p[k]) is type(value)])))
    elif rng.random() < 0.6:
        parent[key] = json.loads(json.dumps(rng.choice(_ODDITIES)))
    elif isinstance(parent, list) and rng.random() < 0.5:
        parent.insert(key, value)
    else:
        del parent[key]


def _mutate_tensor(tensors, rng):
    name = rng.choice(sorted(tensors))
    array, choice = tensors[name], rng.random()
    if choice < 0.7 and array.size and array.dtype.kind in "iu":
        wide = array.astype(np.int64)
        where = slice(None) if choice < 0.2 else rng.randrange(array.size)
        wide.flat[where] = _number(int(wide.flat[rng.randrange(array.size)]), rng)
        tensors[name] = wide.astype(np.uint8) if array.dtype == np.uint8 else wide
    elif choice < 0.9:
        tensors[name] = rng.choice(
            [array.T, array.ravel(), array[None], array[:-1], array[..., :0], array.repeat(2, -1)]
        )
    else:
        tensors[name] = array.astype(rng.choice(["f4", "?", "u2", "i1"]))


def mutate(header, tensors, rng):
    """One or two changes, most of them small enough to have a chance of being accepted."""
    for _ in range(rng.choice([1, 1, 1, 2])):
        _mutate_header(header, rng) if rng.random() < 0.75 else _mutate_tensor(tensors, rng)
