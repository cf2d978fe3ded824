"""The start-up check of attention, with the CPU's kernel posing as cuDNN's."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fastload.training.checks import attention
from fastload.training.planning import execution
from fastload.training.planning.costs import Costs
from tests.training.learners import ALONE, RANDOM_IMAGES, dinov2, from_set


class FaultyCudnn(TorchFunctionMode):
    """While cuDNN's attention is on, it has a fault for one number of tokens."""

    def __init__(self, tokens, fault):
        super().__init__()
        self._tokens, self._fault = tokens, fault

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_chosen = func is F.scaled_dot_product_attention and torch.backends.cuda.cudnn_sdp_enabled()
        return self._fault(result) if is_chosen and result.shape[-2] == self._tokens else result


def wrong_gradient(result):
    return 1.1 * result - 0.1 * result.detach()


def no_kernel(result):
    raise RuntimeError("No execution plans support the graph.")


@pytest.fixture(autouse=True)
def _restore_the_switches(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 3000)  # The plain attention then takes several pieces.
    with torch.compiler.config.patch(cache_key_tag=""):
        yield
    torch.backends.cuda.enable_cudnn_sdp(True)


# The global crops have 17 tokens, the local ones 5, and the global ones of the run's second half 37.
@pytest.mark.parametrize(
    ("tokens", "fault", "warning"),
    [
        (18, no_kernel, None),
        (17, lambda result: result.roll(1, -2), "(8, 2, 17, 32) differs from plain attention"),
        (5, wrong_gradient, "differs from plain attention by 10%"),
        (37, no_kernel, "No execution plans"),
        (17, lambda result: result * torch.nan, "differs from plain attention"),
    ],
)
def test_a_wrong_kernel_is_switched_off_at_any_shape_of_the_run(tokens, fault, warning):
    settings = from_set("batch_size=4", "compute.precision=bf16", "size_schedule=[[0, 32], [0.5, 48]]")
    costs = Costs(dinov2(settings), RANDOM_IMAGES, ALONE.device)
    how, phases = execution.choose(costs, ALONE, print, None)
    with FaultyCudnn(tokens, fault):
        said = attention.switch_off_wrong_kernels(costs, ALONE, how, phases, ALONE)
    assert [text.startswith("Warning: cuDNN attention") and warning in text for text in said] == [True] * bool(warning)
    assert (torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()) == (not warning, True)


def test_masks_and_options_are_checked_as_the_model_gives_them():
    query, mask = torch.randn(6, 2, 30, 8, requires_grad=True), torch.rand(6, 1, 30, 30) < 0.7
    with attention.NotingCalls(torch.float32) as noting:
        F.scaled_dot_product_attention(query, query, query, mask, 0.5)
        F.scaled_dot_product_attention(query, key=query, value=query, is_causal=True, scale=0.3)
    assert [attention.find_problem(call, ALONE.device) for call in noting.calls.values()] == [None, None]
