"""Add the op softsign, x / (1 + |x|), from its record to C and ONNX. See docs/adding-an-op.md.

    python examples/new_op.py [FOLDER]

Only `mq` and `nn` are public here. The other imports may change in any release.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

import minqat as mq
from minqat import nn
from minqat.core.op import define
from minqat.core.rules import Role
from minqat.core.tensor import call
from minqat.integer.ops.elementwise import table_constants
from minqat.integer.rules import rule
from minqat.kernels.cpu.lanes import Floats, load, store
from minqat.kernels.cpu.program import Kernel, launches
from minqat.kernels.primitives import LANES, absolute
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import like_first
from minqat.ops.elementwise import FUNCTIONS


def softsign(x):
    return x / (1 + np.abs(x))


def slope(x):
    return 1 / (1 + np.abs(x)) ** 2


define(
    "softsign",
    softsign,
    infer=like_first,
    gradient=lambda node, g: [call("softsign_backward", g, node[0])],
    batch_axis=by_sample(0),
    role=Role("rounds"),
)
define(
    "softsign_backward",
    lambda g, x: g * slope(x),
    infer=like_first,
)


class Softsign(nn.Module):
    def forward(self, x):
        return call("softsign", x)


ONE = np.float32(1)  # a Python number would make the arithmetic float64


@Kernel
def forward_kernel(x: Floats, y: Floats, size: int) -> None:
    for i in range(0, size, LANES):
        values = load(x, i, size - i)
        store(y, i, values / (ONE + absolute(values)), size - i)


@Kernel
def backward_kernel(g: Floats, x: Floats, d_x: Floats, size: int) -> None:
    for i in range(0, size, LANES):
        divisor = ONE + absolute(load(x, i, size - i))
        store(d_x, i, load(g, i, size - i) / (divisor * divisor), size - i)


launches("softsign")(lambda program, x, y: program.add(forward_kernel, x, y, x.size))
launches("softsign_backward")(lambda program, g, x, d_x: program.add(backward_kernel, g, x, d_x, x.size))

FUNCTIONS["softsign"] = softsign, slope  # the functions that a table may hold


@rule("softsign")
def lower_softsign(net, node):
    source, out = net.value(node[0]), net.target(node)
    return net.add("table", node.name, [source], out, **table_constants("softsign", net.grid(source), out))


# The gradient and the kernels, against the reference.
values = 3 * np.random.default_rng(0).standard_normal((64, 4))
measured = (softsign(values + 1e-7) - softsign(values - 1e-7)) / 2e-7
for device in ("numpy", "cpu"):
    x = mq.Tensor(values, requires_grad=True, device=device)
    y = call("softsign", x)
    y.backward(np.ones(y.shape))
    np.testing.assert_allclose(y.numpy(), softsign(values), atol=1e-6)
    np.testing.assert_allclose(x.grad.numpy(), measured, atol=1e-6)

# A model that holds the op, from float to files.
model = nn.Sequential(nn.Linear(4, 8), Softsign(), nn.Linear(8, 1)).to("numpy")
inputs = values.astype(np.float32)
prepared = mq.prepare(model.eval(), inputs)
mq.calibrate(prepared, inputs)
deployed = mq.convert(prepared)
np.testing.assert_allclose(deployed(inputs), model(inputs).numpy(), atol=0.02)

folder = Path(sys.argv[1] if sys.argv[1:] else "softsign")
mq.export.to_c(deployed, folder)
mq.export.to_onnx(deployed, folder / "model.onnx")
print("Quantizers:", *prepared.quantizers)
print("Integer values:", *deployed.trace(inputs))
