import gzip
import os
import re
import secrets
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from tests import buckets, fork_server, garbage, web
from tests.hosts import joined_hosts
from tests.pictures import encoded, picture, write_beton
from tests.skipping import OTHER_HARDWARE, pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401 (hooks)

DATA = Path(__file__).parent / "data"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# The tests may themselves run in a scheduler's job, which their commands must neither join nor requeue.
for name in filter(re.compile(r"SLURM_|PET_|SKYPILOT_|SM_|AZUREML_|(\w+_)?(RANK|WORLD_SIZE)$").match, list(os.environ)):
    del os.environ[name]

# Tests run side by side, so the idle threads of one would only spin on the cores of another.
os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
torch.set_num_threads(1)
# Inductor would otherwise build and load a program for each kind of vector that the CPU may have.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
fork_server.fork_ranks()
garbage.take_charge()
signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background inherits it ignored.

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def require(module):
    """An optional package."""
    return pytest.importorskip(module)


def pytest_runtest_setup(item):
    garbage.set_survivors_aside()
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(f"{OTHER_HARDWARE}: a CUDA device")


def pytest_collection_modifyitems(items):
    """The longest come first, so that no worker is left with one when the others have finished."""
    items.sort(key=lambda item: [not item.get_closest_marker(name) for name in ("timeout", "slow")])


@pytest.fixture
def hosts():
    with ExitStack() as cleanup:
        try:
            made = cleanup.enter_context(joined_hosts())
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need root and iproute2: {error}")
        yield made


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """53 images of mixed sizes: every chroma subsampling, grey, progressive and raw."""
    kinds = [
        lambda image: encoded(image, quality=90, subsampling=0),
        lambda image: encoded(image, quality=90, subsampling=1),
        lambda image: encoded(image, quality=90, subsampling=2),
        lambda image: encoded(image, quality=90, progressive=True),
        lambda image: encoded(image.convert("L")),
        lambda image: image,
    ]
    images = [kinds[seed % 6](picture(seed)) for seed in range(53)]
    return write_beton(tmp_path_factory.mktemp("photos") / "train.beton", images, classes=list("abcdefg"))


@pytest.fixture(scope="session")
def ffcv_files(tmp_path_factory):
    """A folder with the three files that FFCV 1.0.2 wrote."""
    folder = tmp_path_factory.mktemp("ffcv")
    for packed in (DATA / "betons").glob("*.gz"):
        (folder / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for Hugging Face, to which both fastload and huggingface_hub turn."""
    with web.hub_in_place(monkeypatch, tmp_path / "huggingface") as server:
        yield server


@pytest.fixture
def s3_server(tmp_path_factory):
    """Each test gets its own, since a server spends time on every folder that it has ever written to."""
    require("obstore")
    if not buckets.rclone():
        pytest.skip("needs rclone, which serves S3")
    with buckets.rclone_server("s3", root := tmp_path_factory.mktemp("buckets"), *buckets.WITHOUT_ETAGS) as port:
        yield root, port


@pytest.fixture
def bucket(s3_server, tmp_path, monkeypatch):
    """An empty bucket at `url`, whose objects are the files in `folder`. All requests pass through `proxy`."""
    root, port = s3_server
    (folder := root / f"b{secrets.token_hex(4)}").mkdir()
    with buckets.Proxy(port) as proxy:
        for name, value in (buckets.environment(proxy.port) | {"XDG_CACHE_HOME": str(tmp_path / "caches")}).items():
            monkeypatch.setenv(name, value)
        yield SimpleNamespace(url=f"s3://{folder.name}", folder=folder, proxy=proxy)
