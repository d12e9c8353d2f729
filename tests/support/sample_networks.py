"""An integer op's samples as one model, so that the exports meet the same awkward cases as the kernels."""

import numpy as np

import minqat as mq
from minqat.integer.network import Input, Layer, Network
from tests.support.records import samples

NEW_OPS = "conv", "max_pool", "avg_pool", "gru", "divide", "take", "softmax", "table"
_BATCH = 7  # as large as any sample's


def side_by_side(op, keep=lambda sample: True):
    """A model with an output for each sample, and its inputs. An input cannot have groups, so no such sample is in."""
    cases = [each for each in samples(f"int_{op}") if keep(each) and not _has_groups(each)]
    inputs, arrays, constants, reads = [], [], [], []
    for case in cases:
        reads.append([])
        for codes, grid in zip(case.inputs, case.attrs["grids"]):
            if codes is None:
                reads[-1].append(None)
            elif codes.ndim < case.inputs[0].ndim and op != "gru":  # it has no batch axis
                reads[-1].append(f"constant {len(constants)}")
                constants.append(Layer("constant", reads[-1][-1], (), (grid,), {"codes": codes.astype(np.int64)}))
            else:
                reads[-1].append(f"input {len(inputs)}")
                inputs.append(Input(reads[-1][-1], codes.shape[1:], grid))
                arrays.append(grid.dequantize(codes[np.arange(_BATCH) % len(codes)]))
    numbers = {each.name: number for number, each in enumerate((*inputs, *constants))}
    layers = [
        Layer(
            op,
            f"sample {number}",
            tuple(map(numbers.get, names)),
            (case.attrs["out"],),
            {key: value for key, value in case.attrs.items() if key not in ("grids", "out")},
        )
        for number, (case, names) in enumerate(zip(cases, reads))
    ]
    network = Network(tuple(inputs), (*constants, *layers), tuple(range(len(numbers), len(numbers) + len(layers))))
    network.check()
    return mq.IntegerModel(network, {}, "numpy"), arrays


def _has_groups(sample):
    return any(grid and grid.groups > 1 for grid in sample.attrs["grids"])
