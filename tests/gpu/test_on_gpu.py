import pytest

from fastload.loader.selection import DECODERS, is_installed
from tests.gpu.checks import CHECKS, RECIPE


@pytest.mark.gpu
@pytest.mark.parametrize("decoder", list(filter(is_installed, DECODERS[1:])))
@pytest.mark.parametrize("check", CHECKS)
def test_on_gpu(photos, check, decoder):
    check(photos, RECIPE, "cuda", decoder)
