"""What the GPU benchmark judges by: its check of the tensor cores, and its stand-in for PyTorch's quantizer."""

import numpy as np
import pytest

from benchmarks.gpu import kernels
from minqat.kernels.cuda.integer import tensor_cores

pytestmark = pytest.mark.slow


def test_it_notices_tensor_cores_that_disagree(gpu, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "REPEATS", 1)
    sample, fragments = kernels.product_sample(np.random.default_rng(0), 32), tensor_cores._fragments
    assert kernels.op_agrees("right", "int_linear", sample, None)
    monkeypatch.setattr(tensor_cores, "_fragments", lambda *arguments: fragments(*arguments)[..., ::-1].copy())
    assert not kernels.op_agrees("wrong", "int_linear", sample, None)
    assert "wrong: FAILED" in capsys.readouterr().out and not gpu.use_tensor_cores


@pytest.mark.filterwarnings("ignore")  # of PyTorch's deprecations
@pytest.mark.parametrize("make", ["default_fused_act_fake_quant", "default_fused_per_channel_wt_fake_quant"])
@pytest.mark.parametrize("observing", [True, False])
def test_the_plain_quantizer_does_the_fused_ones_work(make, observing):
    torch = pytest.importorskip("torch")
    from benchmarks.gpu.peers import PlainFakeQuantize

    values = torch.from_numpy(np.random.default_rng(0).standard_normal((3, 4, 5, 6), np.float32))
    fused = getattr(torch.ao.quantization, make)()
    fused(values[0])
    fused.enable_observer(observing)
    plain = PlainFakeQuantize(fused)
    for x in (2 * values[1:]).unbind():  # so that some are clipped
        x.requires_grad_()
        ours, theirs = plain(x), fused(x)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in (ours, theirs)])
