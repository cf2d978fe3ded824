import pytest
import torch

from fastload.hardware import products
from tests.skipping import OTHER_HARDWARE

pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason=f"{OTHER_HARDWARE}: torch has no oneDNN here"
)


@pytest.mark.parametrize(
    ("shape", "has_avx512", "is_enabled", "mkl_products"),
    [
        ((301, 192, 577), True, True, 0),
        ((161, 130, 1200), True, True, 0),  # These weights are taken in tiles, and the last is short.
        ((140, 130, 1200), True, True, 3),  # torch would give so small an image to its slow kernel.
        ((333, 192, 577), False, True, 1),
        ((301, 192, 577), False, True, 3),
        ((333, 192, 577), True, False, 3),
        ((3, 5, 7), True, True, 3),
    ],
)
def test_a_linear_layer_gives_the_plain_products(monkeypatch, shape, has_avx512, is_enabled, mkl_products):
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(products, "_has_avx512", lambda: has_avx512)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", is_enabled)
    monkeypatch.setattr(products, "_MOST_CONVOLUTION_WEIGHTS", 150_000)
    monkeypatch.setattr(products, "_TILE_WEIGHTS", 65_000)
    torch.manual_seed(0)
    rows, inputs, outputs = shape
    layer, grad = products.Linear(inputs, outputs), torch.randn(rows, outputs)
    x = torch.randn(inputs, rows).T.requires_grad_()
    with torch.profiler.profile(acc_events=True) as profiler:
        y = layer(x)
        found = y, *torch.autograd.grad(y, [x, layer.weight, layer.bias], grad)
    x, weight, grad = x.double(), layer.weight.double(), grad.double()
    for ours, exact in zip(found, (x @ weight.T + layer.bias, grad @ weight, grad.T @ x, grad.sum(0)), strict=True):
        assert ours.is_contiguous() or mkl_products == 3
        assert (ours - exact).norm() < 1e-5 * exact.norm()
    names = [event.name for event in profiler.events()]
    assert names.count("aten::mm") + names.count("aten::addmm") == mkl_products
    assert not [name for name in names if "slow_conv" in name]
