import pytest
import torch

from fastload.hardware import products
from tests.skipping import OTHER_HARDWARE


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason=f"{OTHER_HARDWARE}: torch has no oneDNN here")
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(301, 192, 577), (17, 130, 33_000), (3, 5, 7)])
def test_onednn_gives_the_plain_products(monkeypatch, rows, inputs, outputs):
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    torch.manual_seed(0)
    x, weight = torch.randn(inputs, rows).T, torch.randn(outputs, inputs)
    bias, grad = torch.randn(outputs), torch.randn(rows, outputs)
    with torch.profiler.profile(acc_events=True) as profiler:
        found = (
            products.linear(x, weight, bias),
            products.input_gradient(grad, weight),
            products.weight_gradient(grad, x),
        )
    x, weight, grad = x.double(), weight.double(), grad.double()
    for ours, exact in zip(found, (x @ weight.T + bias, grad @ weight, grad.T @ x), strict=True):
        assert ours.is_contiguous()
        assert (ours - exact).norm() < 1e-5 * exact.norm()
    assert any("mkldnn" in event.name for event in profiler.events()) == (rows > 3)
