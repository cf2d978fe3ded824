"""The report is made from stored data, and never from its own page."""

import shutil
from typing import ClassVar

import pytest

import fastload
from fastload.runs import report
from fastload.runs.charts import Chart
from fastload.wording import Caller, called_by, option
from tests.conftest import DATA
from tests.methods.own import Own


def test_state_version_1_gives_its_page(tmp_path):
    shutil.copy(DATA / "stored/report-1.json", tmp_path / "report.json")
    report.write(tmp_path, report.read_state(tmp_path), [{"step": 7, "loss": 1.0}])
    page = (tmp_path / "report.html").read_text()
    assert "<p>Step 7 of 1,200</p><pre>data     betons/&lt;pets&gt;: 24 images\nwork     1,200 steps</pre>" in page
    assert report.total_steps_of(tmp_path) == 1200


def test_a_methods_measures_get_the_charts_that_it_names(tmp_path):
    class Titled(Own):
        measure_charts: ClassVar = {"<b>right</b>": Chart("Right answers", in_percent=True)}

    fastload.train(method=Titled(), stop_after=2, out=tmp_path)
    page = report.page("run", report.read_state(tmp_path), [{"step": 1, "<b>right</b>": 0.25}], {})
    assert "<h2>Right answers</h2>" in page
    assert "&lt;/b&gt; 25%" in page


def test_a_measure_that_only_earlier_releases_logged_is_drawn():
    page = report.page("run", report.ReportState(5, []), [{"step": 1, "loss": 1.0, "share_of_peak": 0.4}], {})
    assert "share_of_peak 0.4" in page


def test_a_newer_state_is_refused(tmp_path):
    (tmp_path / "report.json").write_text('{"version": 2}')
    with pytest.raises(fastload.FastloadError, match="has version 2"):
        report.read_state(tmp_path)


def test_the_length_of_an_earlier_releases_run_comes_from_its_page(tmp_path):
    (tmp_path / "report.html").write_text("<h1>run</h1><p>Step 1,000 of 12,500</p><pre>data</pre>")
    assert report.total_steps_of(tmp_path) == 12_500


@pytest.mark.parametrize(("is_command_line", "shown"), [(True, "Lower --batch-size."), (False, "Lower `batch_size`.")])
def test_a_failure_is_worded_for_the_caller(is_command_line, shown):
    with called_by(Caller(is_command_line)):
        assert shown in report.page("run", report.ReportState(5, []), [], {}, [f"Lower {option('batch_size')}."])


def test_a_failure_is_reported_though_the_page_is_gone(tmp_path):
    class Failing(Own):
        def after_step(self, *arguments):
            if (tmp_path / "report.html").exists():
                (tmp_path / "report.html").unlink()
                raise fastload.FastloadError("The disk is on fire.")

    with pytest.raises(fastload.FastloadError, match="on fire"):
        fastload.train(method=Failing(), out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "The disk is on fire." in page
    assert "Step 0 of 7</p><pre>data" in page
