"""Training and the other commands, on data and mirrors in a bucket."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import closing

import pytest
import torch

import fastload
from fastload import FastloadError, convert
from fastload.loader.io import readahead
from fastload.runs.mirror import Mirror
from fastload.storage.urls import location_of
from tests import buckets, commands
from tests.commands import SMALL, final_state, metric_lines, settings
from tests.pictures import picture

SETTINGS = {"steps": 12, "model.width": 32, "log_every": 1, "checkpoint_every": 2, "data.order": "paged"}


def train(data, out, changes=(), **options):
    values = SETTINGS | dict(changes)
    return fastload.train(data, config="tiny", batch_size=12, set=values, out=out, procs_per_node=1, **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    images = [(picture(seed, 64, 64), seed % 3) for seed in range(200)]
    for number in (1, 2):
        convert(images, out=folder, part=(number, 2), val_fraction=0.1, quiet=True)
    return folder


@pytest.fixture
def url(bucket, data):
    shutil.copytree(data, bucket.folder / "data")
    return f"{bucket.url}/data"


@pytest.fixture(scope="module")
def local_run(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("local"))


def assert_same_weights(run, other):
    torch.testing.assert_close(final_state(run), final_state(other), atol=0, rtol=0)


@pytest.mark.slow
def test_an_outage_saves_the_run_and_it_ends_as_the_local_one(bucket, url, local_run, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTLOAD_NETWORK_TIMEOUT", "0.5")
    run, seldom = tmp_path / "run", {"checkpoint_every": 100}
    bucket.proxy.fault = lambda _: "drop" if len(metric_lines(run)) > 3 else None
    with pytest.raises(FastloadError, match=r"Cannot reach s3://.*the connection fails"):
        train(url, run, seldom, cache_gb=0)
    [saved] = run.glob("checkpoints/*")
    assert 3 <= int(saved.stem[5:]) == metric_lines(run)[-1]["step"] < 12
    bucket.proxy.fault = lambda _: None
    monkeypatch.delenv("FASTLOAD_NETWORK_TIMEOUT")  # On a busy machine, a sound reply can take longer than that.
    assert_same_weights(train(url, run, seldom), local_run)
    assert metric_lines(run)[-1]["knn_top1"] == metric_lines(local_run)[-1]["knn_top1"]


@pytest.mark.slow
def test_a_signal_during_an_outage_saves_without_waiting_for_its_end(bucket, url, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTLOAD_NETWORK_TIMEOUT", "9999")
    monkeypatch.setattr(readahead, "_STOPPING_PATIENCE_S", 0.2)
    run = tmp_path / "run"
    # By then, the steps have used up what was read ahead.
    scheduler = threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGUSR1))
    first_failure = threading.Lock()

    def fail_after_three_steps(_):
        if len(metric_lines(run)) <= 3:
            return None
        if first_failure.acquire(blocking=False):  # The proxy answers in several threads.
            scheduler.start()
        return 503

    bucket.proxy.fault = fail_after_three_steps
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        train(url, run, {"checkpoint_every": 100}, cache_gb=0)
    [saved] = run.glob("checkpoints/*")
    assert 3 <= int(saved.stem[5:]) == metric_lines(run)[-1]["step"] < 12


@pytest.mark.parametrize("words", [["host/a?sig=SECRET"], ["a", "b", "https://me:SECRET@host/a?sig=SECRET"]])
def test_a_mistyped_command_shows_no_signature(words):
    with commands.started([*commands.FASTLOAD, "inspect", *words]) as process:
        [(_, message)] = commands.finished(process, 2)
    assert ("host/a" in message, "SECRET" in message) == (True, False)


@pytest.mark.slow
def test_a_fresh_machine_resumes_from_the_mirror(bucket, data, local_run, tmp_path, capfd):
    mirror = f"{bucket.url}/mirror"
    bucket.proxy.fault = lambda request: 403 if request.command == "DELETE" else None
    train(data, tmp_path / "first", mirror=mirror, stop_after=7)
    warnings = [line for line in capfd.readouterr().err.splitlines() if mirror in line]
    assert warnings == [
        f"Warning: deleting is not allowed in {mirror}, so every checkpoint that is copied there stays."
    ]
    assert max(bucket.folder.glob("mirror/checkpoints/*")).name == "step-00000007.safetensors"
    bucket.proxy.fault, listed = lambda _: None, json.loads((bucket.folder / "mirror/mirror.json").read_text())["steps"]
    for file in bucket.folder.glob("mirror/checkpoints/*"):
        if int(file.stem[5:]) not in listed:
            file.unlink()
    assert_same_weights(train(data, tmp_path / "second", mirror=mirror), local_run)
    assert [line["step"] for line in metric_lines(tmp_path / "second")] == list(range(13))
    older, newest = sorted(bucket.folder.glob("mirror/checkpoints/*"))
    newest.write_bytes(newest.read_bytes()[:-100] + bytes(99) + b"x")
    capfd.readouterr()
    fastload.train(data, out=tmp_path / "third", mirror=mirror, procs_per_node=1)  # The settings come from the mirror.
    assert f"resuming after step {int(older.stem[5:])}\n" in capfd.readouterr().err
    assert_same_weights(tmp_path / "third", local_run)
    with pytest.raises(FastloadError, match="holds another run"):
        train(data, shutil.copytree(local_run, tmp_path / "other"), mirror=mirror)


@pytest.mark.slow
def test_a_failing_mirror_loses_no_step_and_catches_up(bucket, data, local_run, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTLOAD_NETWORK_TIMEOUT", "0.5")
    bucket.proxy.fault = lambda request: 503 if "checkpoints" in request.path else None
    with pytest.raises(FastloadError, match=r"The copy to s3://.* failed"):
        train(data, tmp_path / "run", mirror=bucket.url)
    assert_same_weights(tmp_path / "run", local_run)
    bucket.proxy.fault = lambda _: None
    monkeypatch.delenv("FASTLOAD_NETWORK_TIMEOUT")
    train(data, tmp_path / "run", mirror=bucket.url)
    assert json.loads((bucket.folder / "mirror.json").read_text())["steps"] == [12]


@pytest.mark.slow
def test_closing_a_mirror_aborts_its_upload(bucket, local_run, monkeypatch):
    monkeypatch.setattr("fastload.storage.cloud.uploads.PART_BYTES", 1000)
    is_sending, is_aborted = threading.Event(), threading.Event()

    def hold_the_first_part(request):
        if "uploadId" in request.path:
            (is_aborted if request.command == "DELETE" else is_sending).set()
            is_aborted.wait(60)

    bucket.proxy.fault = hold_the_first_part
    with closing(Mirror(local_run, location_of(bucket.url))) as mirror:
        mirror.update()
        assert is_sending.wait(60)
    assert is_aborted.wait(30)


def computing_s(run):
    """What the quickest step so far took without its waits."""
    steps = [line for line in metric_lines(run) if "images_per_s" in line]
    return min((max(line["rank_compute"]) * line["global_batch"] / line["images_per_s"] for line in steps), default=0)


@pytest.mark.slow
def test_two_nodes_on_a_slow_network_say_so_and_keep_their_secrets(bucket, url, tmp_path):
    convert([(picture(seed), seed % 3) for seed in range(100)], out=tmp_path / "web")
    with buckets.rclone_server("http", tmp_path / "web") as port, buckets.Proxy(port, delay_s=0.25) as proxy:
        signed = f"http://me:pass-77@127.0.0.1:{proxy.port}/train.beton?Signature=sign-88"
        requests, runs = [], [tmp_path / "node0", tmp_path / "node1"]

        def slow_and_flaky(request):
            """A reply takes as long as several steps on any CPU, so that fetching ahead cannot hide it."""
            requests.append(request.path)
            is_refused = len(requests) % 9 == 0
            time.sleep(max(4 * computing_s(runs[0]) - proxy.delay_s, 0))
            return 503 if is_refused else None

        proxy.fault = slow_and_flaky
        arguments = ["train", signed, url, *SMALL, *settings(steps=10, trackers="[tensorboard]"), "--cache-gb", 0]
        outputs = commands.on_nodes([*arguments, "--procs-per-node", 1, "--mirror", f"{bucket.url}/mirror"], runs)
        proxy.fault = lambda _: 403
        outputs.append(commands.fastload("inspect", signed, status=1))
    assert set(requests) >= {"/train.beton?Signature=sign-88"}
    assert any("The network is the bottleneck" in (run / "report.html").read_text() for run in runs)
    files = [file for folder in [*runs, bucket.folder / "mirror"] for file in folder.rglob("*") if file.is_file()]
    written = b"".join([repr(outputs).encode(), *(file.read_bytes() for file in files)])
    assert f"127.0.0.1:{proxy.port}/train.beton".encode() in written
    assert not [secret for secret in ("pass-77", "sign-88", buckets.KEY, buckets.SECRET) if secret.encode() in written]


def test_a_password_in_a_url_opens_a_server_that_asks_for_it(tmp_path):
    convert([(picture(seed), 0) for seed in range(5)], out=tmp_path)
    with buckets.rclone_server("http", tmp_path, "--user", "me", "--pass", "p@ss w") as port:
        assert "5 samples" in commands.fastload("inspect", f"http://me:p%40ss%20w@127.0.0.1:{port}/train.beton")[0]
        assert "password" in commands.fastload("inspect", f"http://me:no@127.0.0.1:{port}/train.beton", status=1)[1]


@pytest.mark.parametrize(
    ("name", "value"),
    [("AWS_ENDPOINT_URL", "127.0.0.1:9"), ("AWS_ENDPOINT_URL", "http://127.0.0.1:9 "), ("AWS_ACCESS_KEY_ID", "key\n")],
)
def test_a_malformed_variable_is_named(bucket, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(FastloadError, match=name):
        convert([(picture(0), 0)], out=bucket.url)


def test_a_mirror_gives_up_a_later_step_only_if_it_is_damaged(local_run, tmp_path):
    def copy_from(run):
        with closing(Mirror(run, tmp_path / "mirror")) as mirror:
            mirror.update()
            return mirror.wait()

    (tmp_path / "mirror/checkpoints").mkdir(parents=True)
    assert copy_from(local_run) is None
    behind, latest = shutil.copytree(local_run, tmp_path / "behind"), "checkpoints/step-00000012.safetensors"
    (behind / latest).unlink()
    assert "It holds step 12, which is ahead of this job" in copy_from(behind)
    assert (tmp_path / "mirror" / latest).read_bytes() == (local_run / latest).read_bytes()
    (tmp_path / "mirror" / latest).write_bytes(b"damaged")
    assert copy_from(behind) is None
    assert max(json.loads((tmp_path / "mirror/mirror.json").read_text())["steps"]) == 10


def test_a_url_with_one_slash_is_no_local_folder(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    convert([(picture(0), 0)], out=bucket.url.replace("//", "/"))
    assert ((bucket.folder / "train.beton").exists(), (tmp_path / "s3:").exists()) == (True, False)


@pytest.mark.slow
def test_inspect_bench_and_eval_agree_with_local_files(bucket, url, data, local_run):
    remote, local = (commands.fastload("inspect", place, "--verify")[0] for place in (url, data))
    assert remote.replace(url, str(data)) == local
    assert json.loads(commands.fastload("bench", url, "--seconds", 0.2, "--json")[0])["images_per_s"] > 0
    remote, local = (fastload.evaluate(local_run, place, linear=True, linear_steps=3) for place in (url, data))
    assert remote | {"data": ""} == local | {"data": ""}


@pytest.mark.slow
def test_doctor_names_a_slow_network(bucket, url):
    """The link brings about 40 images a second, and the step is given as 170. A slow CPU can only lower the first."""
    bucket.proxy.bytes_per_s = 500_000
    doctor = [sys.executable, "-m", "tests.doctor.known_speed", "doctor", url, *SMALL, "--procs-per-node", 1, "--json"]
    with commands.started(doctor) as processes:
        found = json.loads(commands.finished(processes)[0][0])
    assert 0 < found["storage"]["sequential_mb_per_s"] <= 0.5
    assert found["bottleneck"] == "network"
