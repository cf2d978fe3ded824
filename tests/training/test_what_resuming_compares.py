"""Whatever a start is given, and differs from the run in its folder, is used or refused."""

import shutil

import pytest
import yaml

import fastload
from fastload import FastloadError
from tests.commands import metric_lines
from tests.methods.own import Own, Points

SHORT = {"batch_size": 12, "model.width": 32, "model.depth": 1, "steps": 4}


def train(photos, out, changes=(), **options):
    return fastload.train(photos, config="tiny", set=SHORT | dict(changes), out=out, **options)


@pytest.mark.slow
def test_other_weights_to_start_from_are_refused_and_moved_ones_are_not(photos, tmp_path):
    first, run = train(photos, tmp_path / "first", stop_after=1), tmp_path / "run"
    train(photos, run, init=first, stop_after=1)
    moved = shutil.copytree(first, tmp_path / "moved")
    train(photos, first, stop_after=2)
    before = (run / "config.yaml").read_text()
    with pytest.raises(FastloadError, match="first, which holds other weights now"):
        train(photos, run, init=first)
    other = first.rename(tmp_path / "other")
    for options in ({"config": "tiny", "set": SHORT}, {}):
        with pytest.raises(FastloadError, match=r"began with init=.*first., and this start has init=.*other"):
            fastload.train(photos, init=other, out=run, **options)
    with pytest.raises(FastloadError, match="this start has no"):
        train(photos, run)
    with pytest.raises(FastloadError, match="began with no `init`, and this start has init="):
        fastload.train(photos, init=moved, out=other)
    assert (run / "config.yaml").read_text() == before

    (run / "config.yaml").write_text(yaml.safe_dump(yaml.safe_load(before) | {"init": str(other)}))
    with pytest.raises(FastloadError, match=r"this start has .*other"):
        fastload.train(photos, out=run)
    train(photos, run, init=moved, stop_after=2)
    shutil.rmtree(moved)
    assert metric_lines(fastload.train(photos, out=run))[-1]["step"] == 4


def with_data(identity=None, changed=None):
    """The sample `changed` differs. Of 200, the samples that are compared are every sixth."""
    data = Points()
    data.x = data.x.repeat(4, 1)
    if changed is not None:
        data.x[changed] += 1
    if identity is not None:
        data.identity = identity
    return type("Own", (Own,), {"dataset": lambda *_: data})()


@pytest.mark.slow
def test_an_own_data_set_gives_its_identity_or_is_told_how_little_was_compared(tmp_path, capfd):
    fastload.train(method=with_data(), stop_after=1, out=tmp_path)
    fastload.train(method=with_data(changed=1), stop_after=2, out=tmp_path)
    assert "only by its length and the tensors of about 32 samples" in capfd.readouterr().err
    with pytest.raises(FastloadError, match="on other data"):
        fastload.train(method=with_data("v1", changed=6), out=tmp_path)
    fastload.train(method=with_data("v1"), stop_after=3, out=tmp_path)
    with pytest.raises(FastloadError, match=r"on other data .* its `identity`"):
        fastload.train(method=with_data("v2", changed=1), out=tmp_path)
    with pytest.raises(FastloadError, match="identity must be a string or bytes"):
        fastload.train(method=with_data(object()), out=tmp_path)
    capfd.readouterr()
    fastload.train(method=with_data(lambda: b"v1", changed=6), out=tmp_path)
    assert "compared" not in capfd.readouterr().err
    assert metric_lines(tmp_path)[-1]["step"] == 7
