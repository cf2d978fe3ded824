import pytest

from tests.pictures import encoded, picture, write_beton
from tests.rehearsal import stand_in


@pytest.fixture(autouse=True)
def _needs_the_stand_in():
    if not stand_in.can_be_built():
        pytest.skip("the stand-in GPU needs g++ and torch's CUDA 13 wheels")


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """A converted folder with a training and a validation split."""
    folder = tmp_path_factory.mktemp("labelled")
    for split, seeds in (("train", range(40)), ("val", range(40, 54))):
        images = [encoded(picture(seed, 64, 48)) for seed in seeds]
        write_beton(folder / f"{split}.beton", images, classes=list("abcdefg"))
    return folder
