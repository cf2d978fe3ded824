import pytest

from fastload import wording


@pytest.fixture(autouse=True)
def naming_flags(monkeypatch):
    """These tests call Python for its speed, and check the advice as the command line words it."""
    monkeypatch.setattr(wording, "as_keywords", wording.as_flags)
