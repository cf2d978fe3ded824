import pytest

from fastload.hardware import torch_build
from fastload.hardware.gpus import has_kernels_for
from fastload.hardware.torch_build import Build, Gpus, explain

V100, A100, B200 = (7, 0), (8, 0), (10, 0)
DEFAULT = Build("2.13.0", 13, [])


@pytest.mark.parametrize(
    ("gpus", "build", "words"),
    [
        (Gpus([A100], 12), DEFAULT, ["driver 580", "torch==2.13.0+cu126"]),
        (Gpus([V100], 13), DEFAULT._replace(architectures=["sm_75", "sm_80"]), ["sm_70", "torch==2.13.0+cu126"]),
        (Gpus([V100], 12), DEFAULT._replace(version="2.15.0"), ["torch==2.14.1+cu126"]),
        (Gpus([B200], 12), DEFAULT, ["torch==2.11.0+cu128"]),
        (Gpus([A100], 11), DEFAULT, ["Update the driver to 525"]),
        (Gpus([A100], 13), DEFAULT._replace(cuda=0), ["without CUDA", "torch==2.13.0+cu130"]),
        (Gpus([A100], 13), DEFAULT, ["CUDA_VISIBLE_DEVICES"]),
    ],
)
def test_the_cause_and_the_build_that_works_are_named(gpus, build, words):
    assert all(word in explain(gpus, build) for word in words)


def test_a_machine_without_gpus_has_no_problem():
    assert [explain(Gpus([], driver), DEFAULT) for driver in (0, 13)] == [None, None]


def test_nvidia_smi_is_read(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '7.0, 535.183.01'\necho '8.0, 535.183.01'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert torch_build._ask_driver() == Gpus([V100, A100], 12)


def test_binaries_run_within_a_major_version_and_ptx_on_all_later_ones():
    builds = ["sm_75", "sm_80"], ["sm_90", "compute_90"]
    found = [[has_kernels_for(gpu, build) for gpu in (V100, (8, 6), B200)] for build in builds]
    assert found == [[False, True, False], [False, False, True]]
