"""Random chains of moves and sums, which take the batch and the lazy layouts where no written-out graph does."""

import math

import numpy as np
import pytest

import minqat as mq
from tests.support.foreign import normal, reference, write_onnx

OPS = ["Transpose", "Reshape"] * 3 + [
    "Expand",
    "Gather",
    "Pad",
    "Concat",
    "Add",
    "Mul",
    "ReduceSum",
    "Softmax",
    "MatMul",
]


def factors(size, rng):
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(int(rng.choice([each for each in range(1, size + 1) if size % each == 0])))
        size //= shape[-1]
    return [*shape, size]


def random_node(x, shape, rng):
    """Its text, in which C is its constant; that constant; and the shape of its result."""
    op, axis, sizes = rng.choice(OPS), int(rng.integers(len(shape))), list(shape)
    if op == "Transpose":
        order = rng.permutation(len(shape)).tolist()
        return f"Transpose<perm={order}>({x})", [0], [shape[each] for each in order]
    if op == "Reshape":
        sizes[axis : axis + 2] = factors(math.prod(shape[axis : axis + 2]), rng)
        return f"Reshape({x}, C)", sizes, sizes
    if op == "Expand":
        sizes = [2 if size == 1 and rng.integers(2) else size for size in shape]
        return f"Expand({x}, C)", sizes, sizes
    if op in ("Gather", "Pad", "Concat", "ReduceSum"):
        indices = rng.integers(-shape[axis], shape[axis], rng.integers(1, 4)).tolist()
        text, constant, sizes[axis] = {
            "Gather": (f"Gather<axis={axis}>({x}, C)", indices, len(indices)),
            "Pad": (f"Pad({x}, C)", [int(each == axis) for each in range(2 * len(shape))], shape[axis] + 1),
            "Concat": (f"Concat<axis={axis}>({x}, {x})", [0], 2 * shape[axis]),
            "ReduceSum": (f"ReduceSum({x}, C)", [axis], 1),
        }[op]
        return text, constant, sizes
    if op == "Softmax":
        return f"Softmax<axis={axis}>({x})", [0], sizes
    if op == "MatMul":
        return f"MatMul({x}, C)", (shape[-1], 3), [*shape[:-1], 3]
    return f"{op}({x}, C)", tuple(size if rng.integers(3) == 0 else 1 for size in shape[axis:]), sizes


def random_graph(folder, batch, rng):
    shape, lines, constants = [batch, 4, 1, 6], [], {}
    for at in range(rng.integers(2, 8)):
        text, constants[f"c{at}"], shape = random_node(f"t{at}", shape, rng)
        lines.append(f"t{at + 1} = {text.replace(' C)', f' c{at})')}")
    # As a later output, the result may have its batch anywhere.
    text = f"(float[{batch}, 4, 1, 6] t0) => (first, t{len(lines)}) {{ first = Abs(t0) {' '.join(lines)} }}"
    return write_onnx(folder, text, **constants)


def is_made_of(whole, samples):
    """Whether an array is these samples, interleaved in runs of some length."""
    runs = [run for run in range(1, samples[0].size + 1) if samples[0].size % run == 0]
    interleavings = (samples.reshape(len(samples), -1, run).swapaxes(0, 1).ravel() for run in runs)
    return any(np.allclose(each, whole.ravel(), 1e-4, 1e-5) for each in interleavings)


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_random_graphs_agree(batch, tmp_path):
    kept_apart = 0
    for seed in range(100):
        path, x = random_graph(tmp_path, batch, np.random.default_rng(seed)), normal(batch, 4, 1, 6)
        model, wanted = mq.import_model(path).to("numpy"), reference(path, x, output=1)
        if model.batch_obstacle:
            np.testing.assert_allclose(model(x)[1].numpy(), wanted, 1e-4, 1e-5, strict=True, err_msg=f"seed {seed}")
        else:
            kept_apart += 1
            assert is_made_of(wanted, model(np.concatenate([normal(2, 4, 1, 6, seed=1), x]))[1].numpy()[2:]), seed
    assert kept_apart > 40
