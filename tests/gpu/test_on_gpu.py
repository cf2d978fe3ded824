import pytest

from fastload.loader.pipeline.engine_choice import DECODERS, is_installed
from tests.gpu.checks import CHECKS, RECIPE, parity_of_native_bands


@pytest.mark.gpu
@pytest.mark.parametrize("decoder", list(filter(is_installed, DECODERS[1:])))
@pytest.mark.parametrize("check", CHECKS)
def test_on_gpu(photos, check, decoder):
    check(photos, RECIPE, "cuda", decoder)


@pytest.mark.gpu
def test_native_bands_on_gpu(tmp_path):
    parity_of_native_bands(tmp_path, "cuda", 224)
