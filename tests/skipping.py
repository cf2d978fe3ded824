"""CI installs all that the tests need, so there a skip is a failure, unless the machine's hardware is its reason."""

import os

import pytest

OTHER_HARDWARE = "needs other hardware"  # The reason for such a skip starts with this.


def _failed_if_skipped(report):
    if os.environ.get("CI") and report.skipped and OTHER_HARDWARE not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"Nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))
