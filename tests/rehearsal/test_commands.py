"""The commands, rehearsed on the stand-in GPU. All that it computes reads back as 0."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from fastload import convert
from fastload.weights.export import export
from tests.commands import (
    FASTLOAD,
    SMALL,
    fastload,
    final_state,
    finished,
    host_commands,
    metric_lines,
    settings,
    started,
)
from tests.inference.classifiers import with_random_head
from tests.methods.test_distill import saved_by_timm
from tests.pictures import picture, write_beton, write_tree
from tests.rasters import scene
from tests.rehearsal.stand_in import environment
from tests.runs.backbones import random_weights

pytestmark = pytest.mark.slow

EAGER = [*SMALL, *settings(steps=4, compute__compile=False, data__decoder="cpu")]


@pytest.mark.parametrize(
    ("machine", "precision", "peak_tflops"),
    [({"name": "NVIDIA H100 80GB HBM3"}, "bf16", 989), ({"gpus": 2, "sm": 75, "name": "Tesla T4"}, "fp16", 2 * 65)],
    ids=["one GPU", "two GPUs"],
)
def test_train_stops_resumes_and_evaluates(labelled, tmp_path, machine, precision, peak_tflops):
    train = ["train", labelled, *EAGER, *settings(compute__micro_batch=4, model__drop_path=0.2), "--out", tmp_path]
    fastload(*train, "--stop-after", 2, env=environment(**machine))
    _, log = fastload(*train, env=environment(**machine))
    assert f"on cuda, {precision}, eager, one CUDA graph" in log
    assert "triton renderer" in log
    assert "resuming after step 2" in log
    last = metric_lines(tmp_path)[-1]
    assert (last["step"], last["world_size"]) == (4, machine.get("gpus", 1))
    assert [line["step"] for line in metric_lines(tmp_path) if "knn_top1" in line] == [0, 4]
    assert last["mfu"] == pytest.approx(last["tflops"] / peak_tflops)
    assert "MFU" in log
    assert "MFU" in (tmp_path / "report.html").read_text()


def test_native_bands_are_rendered_by_triton(tmp_path):
    convert([scene(seed, bands=5) for seed in range(32)], out=tmp_path, quiet=True)
    train = ["train", tmp_path, *EAGER, "--augment", "microscopy", "--out", tmp_path / "run"]
    assert "triton renderer" in fastload(*train, env=environment())[1]


@pytest.mark.timeout(900)
def test_two_hosts_with_unlike_gpus_train_compiled_in_one_precision(hosts, labelled, tmp_path):
    """Seven images a rank make micro-batches of three and four."""
    train = ["train", labelled, *SMALL, "--batch-size", 14, *settings(steps=3, compute__micro_batch=4)]
    commands = host_commands(hosts, [*train, *settings(model__drop_path=0.2)], [tmp_path / "0", tmp_path / "1"])
    with started(commands[0], env=environment(sm=90)) as first, started(commands[1], env=environment(sm=75)) as second:
        for _, log in finished([*first, *second], timeout=800):
            assert "2 nodes × 1 on cuda, fp16, compiled, one CUDA graph" in log, log
            assert "Finished" in log
    assert final_state(tmp_path / "0").keys() == final_state(tmp_path / "1").keys()


def test_bytes_on_the_wire_balance_and_a_live_state_whose_pages_cannot_be_locked(hosts, labelled, tmp_path):
    """The nodes are unequal, so one has a GPU that sends nothing across."""
    train = ["train", labelled, *EAGER, "--wire", "int8", "--balance", "--min-nodes", 1]
    commands = host_commands(hosts, train, [tmp_path] * 2)
    small, large = (environment(gpus=gpus, locks_pages=0) for gpus in (1, 2))
    with started(commands[0], env=small) as first, started(commands[1], env=large) as second:
        for _, log in finished([*first, *second]):
            assert "3 = 2 nodes of 1 + 2 on cuda" in log, log
            assert all(text in log for text in ("one CUDA graph", "int8 between nodes", "by rank", "Finished")), log
            assert log.count("training waits for each copy of the run's state") == 1
            assert "meet again" not in log


@pytest.mark.parametrize("reads", [0, 1])
def test_eval_takes_its_answers_from_the_gpu(labelled, tmp_path, reads):
    """Whether each query was answered rightly is a byte, so all are wrong or all are right. A CPU would give a mix."""
    export(random_weights(), "huggingface", tmp_path)
    evaluate = ["eval", tmp_path, labelled, "--linear-steps", 2, "--json"]
    results = json.loads(fastload(*evaluate, env=environment(gpus=2, reads=reads))[0])
    assert (results["queries"], results["linear"]["steps"]) == (14, 2)
    assert (results["knn_top1"], results["linear_top1"]) == (reads, reads)


def test_using_a_model_on_two_gpus(labelled, tmp_path):
    export(with_random_head(random_weights()), "timm", tmp_path / "m.pth")
    write_tree(tmp_path / "images", [f"{number}.jpg" for number in range(5)])
    shutil.unpack_archive(Path(__file__).parents[1] / "data/stored/segmenter-1.tar.xz", tmp_path / "segmenter")
    write_beton(tmp_path / "val.beton", [picture(0)] * 5, [0, 1, 0, 0, 1], ["cat", "007"])
    script = f"""
import fastload
from fastload.inference import job, neighbours, similar
similar._CANDIDATE_MARGIN = 2  # Every cosine reads as 0 here, and some pixels are to be compared.
job.batch_size_for, neighbours._QUERY_ROWS["cuda"] = lambda *_: 2, 4
for number, data in enumerate([{str(labelled)!r}, "images"]):
    print(fastload.embed("m.pth", data, patches=True, precision="bf16")["patches"].shape[1:])
    fastload.show("m.pth", data, out=f"{{number}}.html", count=3)
assert len(fastload.predict("m.pth", "images", precision="bf16")) == 5
assert len(fastload.predict("segmenter/run", "images", precision="bf16")) == 5
assert fastload.evaluate("m.pth", "val.beton")["per_class"] == {{"cat": 1, "007": 0}}
print(fastload.similar("m.pth", "images"))
from fastload.selection import duplicates
duplicates._MOST_AT_ONCE = 16
neighbours.MOST_EXACT_COMPARISONS["cuda"] = neighbours._FEWEST_COMPARISONS_BY_CELLS["cuda"] = 0
fastload.select({str(labelled)!r}, out="selected", model="m.pth", dedupe=0.9, not_like="images", balance=3)
"""
    with started([sys.executable, "-c", script], cwd=tmp_path, env=environment(gpus=2)) as processes:
        assert finished(processes)[0][0].split("\n") == ["(4, 4, 48)", "(4, 4, 48)", "[]", ""]


def test_doctor_on_two_gpus(labelled):
    with started([*FASTLOAD, "doctor", labelled, *EAGER, "--json"], env=environment(gpus=2)) as processes:
        report = json.loads(finished(processes)[0][0])
    assert (report["device"], report["ranks_per_node"], report["loader"]["renderer"]) == ("cuda", 2, "triton")
    assert report["links"]["inside"]["gbit_per_s"] > 0


@pytest.mark.timeout(900)
def test_convolutional_students_and_teachers_are_compiled_and_captured(labelled, tmp_path):
    saved_by_timm("test_convnext", tmp_path / "teacher")
    models = ["--teacher", tmp_path / "teacher", "--student", "test_resnet", "--sharding", "hybrid", "--batch-size", 8]
    train = [
        "train",
        labelled,
        *models,
        *settings(steps=4, crops__size=32, data__decoder="cpu"),
        "--out",
        tmp_path / "run",
    ]
    with started([*FASTLOAD, *train], env=environment(gpus=2)) as processes:
        [(_, log)] = finished(processes, timeout=800)
    assert "bf16, compiled, one CUDA graph, hybrid sharding" in log, log


def test_the_other_methods(labelled, tmp_path):
    command = [sys.executable, "-m", "tests.rehearsal.other_methods", labelled, tmp_path]
    with started(command, env=environment(gpus=2)) as processes:
        [(_, log)] = finished(processes)
    steps = ["eager, one CUDA graph"] * 4 + ["eager", "eager, one CUDA graph", "compiled", "eager"]
    assert re.findall(r"on cuda, bf16, (.*), \w+ sharding", log) == steps
    assert log.count("Finished") == len(steps)
    [warning] = re.findall("Warning: the step runs.*", log)
    assert "without a CUDA graph" in warning and re.search(r"in other_methods.py:\d+, the step waits", warning)
    assert {"knn_top1", "knn_top1_teacher"} <= metric_lines(tmp_path / "distilled")[-1].keys()
    assert "top1" in metric_lines(tmp_path / "classifier")[-1] and "miou" in metric_lines(tmp_path / "segmenter")[-1]
