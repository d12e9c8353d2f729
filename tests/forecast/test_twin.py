"""Our engine against PyTorch. Skipped without it."""

import numpy as np
import pytest

import minqat as mq
from tests.support.models import QUANTILES, TFT_INPUTS, quantile_loss, random_batch, small_tft

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("inputs", TFT_INPUTS)
@pytest.mark.parametrize(("device", "dtype", "tolerance"), [("numpy", np.float64, 1e-7), ("cpu", np.float32, 2e-5)])
def test_tft_outputs_and_gradients_match(inputs, device, dtype, tolerance):
    from tests.support.twin import Twin, pinball_loss

    model = small_tft(inputs, dropout=0).to(device, dtype)
    batch = [a.astype(dtype) if a.dtype.kind == "f" else a for a in random_batch(model, 5)]
    twin, theirs = Twin(model), [torch.tensor(array) for array in batch]
    forecast = twin(*theirs[:-1])
    pinball_loss(forecast, theirs[-1], QUANTILES).backward()
    quantile_loss(model)(*batch).backward()

    np.testing.assert_allclose(model(*batch[:-1]).numpy(), forecast.detach(), atol=tolerance)
    for name, parameter in model.named_parameters().items():
        expected = twin.by_name[name].grad.numpy()
        assert np.abs(expected).max() > 0, name
        np.testing.assert_allclose(
            parameter.grad.numpy(), expected, atol=tolerance * np.abs(expected).max() + tolerance / 100, err_msg=name
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.9, "weight_decay": 0.1}), ("Adam", {"betas": (0.8, 0.9)}), ("AdamW", {})],
)
def test_optimizers_and_clipping_match(name, options):
    rng = np.random.default_rng(0)
    ours = [mq.nn.Parameter(rng.standard_normal(shape)) for shape in ((3, 7), (19,))]
    theirs = [torch.tensor(parameter.numpy(), requires_grad=True) for parameter in ours]
    optimizer = getattr(mq.nn, name)(ours, 0.1, clip_norm=5, **options)
    peer = getattr(torch.optim, name)(theirs, 0.1, **options)
    for size in (0.1, 3, 1, 0.2, 9):
        for our, their in zip(ours, theirs):
            gradient = size * rng.standard_normal(our.shape, np.float32)
            our.grad, their.grad = mq.Tensor(gradient), torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(theirs, 5)
        optimizer.step()
        peer.step()
    for our, their in zip(ours, theirs):
        np.testing.assert_allclose(our.numpy(), their.detach(), atol=2e-6)
