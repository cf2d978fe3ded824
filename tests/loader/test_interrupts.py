"""Ctrl-C and other exceptions, at every point of a loop. A trace function sends them, so no test depends on timing."""

import os
import signal
import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager

import pytest

from fastload import CenterCrop, Loader, interrupts
from tests.conftest import require
from tests.pictures import encoded, picture, write_beton

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
EPOCH = [[0, 1], [2, 3], [4, 5]]


@pytest.fixture(autouse=True)
def usual_handlers(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores the signal.
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    return write_beton(tmp_path_factory.mktemp("six") / "a.beton", [encoded(picture(n, 16, 16)) for n in range(6)])


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raise_interrupt():
    raise KeyboardInterrupt


@contextmanager
def tracing(on_point):
    """Calls `on_point` before each line of the loader, of threads and of finalisers, and in all other functions."""
    traced = ("fastload/", "threading.py", "weakref", "concurrent/futures", "contextlib.py")

    def trace(frame, event, _):
        if not any(name in frame.f_code.co_filename for name in traced):
            return None if frame.f_code.co_filename == __file__ else on_point(frame)
        if event == "line":
            on_point(frame)
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


def run(loader, taken, on_point, seen):
    def traced_loop():
        for batch in loader:
            seen.append(batch.indices.tolist())
            if len(seen) == taken:
                break

    loader.set_epoch(0)
    with tracing(on_point):
        traced_loop()
        len(seen)  # Python looks for signals after a call.


def point_of(frame):
    return frame.f_code.co_filename, frame.f_lineno


@pytest.mark.slow
@pytest.mark.parametrize(
    ("interrupt", "options", "taken", "files"),
    [
        (press_ctrl_c, {"order": "paged"}, 2, ""),
        (press_ctrl_c, {"decoder": "nvimgcodec"}, 2, ("gpu_engine.py", "concurrent/futures")),
        (raise_interrupt, {"order": "paged"}, None, ("loader/", "fastload/interrupts.py")),
    ],
    ids=["signal and break", "signal in the GPU's engine", "exception"],
)
def test_an_interrupt_at_any_line_is_raised_and_spoils_nothing(six, interrupt, options, taken, files):
    if "decoder" in options:
        require("nvidia.nvimgcodec")
    loader = Loader(six, recipe=CenterCrop(size=4), batch_size=2, num_workers=2, **options)
    expected = [batch.indices.tolist() for batch in loader]
    threads, traces = set(threading.enumerate()), ([], [], [])
    for trace in traces:
        run(loader, taken, lambda frame, trace=trace: trace.append(point_of(frame)), [])
    # A loop that happens to wait, or to collect garbage, makes visits that other loops do not. Those are left out.
    points = Counter(traces[0]) & Counter(traces[1]) & Counter(traces[2])
    # Signals are sent on a line's last visit, which is often in the clean-up, and exceptions on its first.
    targets = points.items() if interrupt is press_ctrl_c else {(point, 1) for point in points}
    targets = sorted(target for target in targets if not files or any(name in target[0][0] for name in files))
    landed = 0
    for point, visit in targets:
        visits, seen, raised = [], [], False

        def on_point(frame, point=point, visit=visit, visits=visits):
            if point_of(frame) == point:
                visits.append(point)
                if len(visits) == visit:
                    interrupt()

        try:
            run(loader, taken, on_point, seen)
        except KeyboardInterrupt:
            raised = True
        landed += raised
        assert raised == (len(visits) >= visit), point
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, point
        assert set(threading.enumerate()) <= threads, point
        state = loader.state_dict()
        assert 6 * state["epoch"] + state["position"] == 2 * len(seen), point
        loader.set_epoch(0)
        assert [batch.indices.tolist() for batch in loader] == expected, point
    assert landed > 0.8 * len(targets) > 50


@pytest.mark.parametrize("has_started", [False, True])
def test_an_interrupt_as_a_worker_starts_hangs_no_later_epoch(six, monkeypatch, has_started):
    loader, start = Loader(six, recipe=CenterCrop(size=4), batch_size=2, num_workers=3), threading.Thread.start

    def interrupted_start(thread):
        monkeypatch.setattr(threading.Thread, "start", start)
        if has_started:
            start(thread)
        raise KeyboardInterrupt

    files = len(os.listdir("/dev/fd"))  # noqa: PTH208
    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    assert [batch.indices.tolist() for batch in loader] == EPOCH
    assert len(os.listdir("/dev/fd")) <= files  # noqa: PTH208


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_the_state_keeps_a_batch_whose_transform_failed(six, failing):
    def transform(batch):
        if batch.indices.tolist() == EPOCH[failing]:
            raise MemoryError

    broken, resumed = (Loader(six, recipe=CenterCrop(size=4), batch_size=2, transform=t) for t in (transform, None))
    with pytest.raises(MemoryError):
        list(broken)
    resumed.load_state_dict(broken.state_dict())
    assert [batch.indices.tolist() for batch in resumed] == EPOCH[failing:]


def test_a_second_ctrl_c_is_not_held_back():
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        for press in ("first", "second"):
            press_ctrl_c()
            reached.append(press)
    assert reached == ["first"]


def test_other_errors_in_finalisers_reach_the_earlier_hook():
    heard = []
    sys.unraisablehook = lambda unraisable: heard.append(unraisable.exc_type)
    interrupts.rescue_from_finalisers()
    weakref.finalize(set(), lambda: 1 / 0)
    assert heard == [ZeroDivisionError]
