"""What Weights & Biases records, read back from its own offline files."""

import json
from contextlib import ExitStack

from fastload.runs.trackers import open_trackers
from tests.conftest import require


def records_in(path):
    """The file is a LevelDB log. One this short has a header of 7 bytes, and then whole records with such a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at = path.read_bytes(), 7
    assert len(content) < 32768
    while at < len(content):
        length = int.from_bytes(content[at + 4 : at + 6], "little")
        yield Record.FromString(content[at + 7 : at + 7 + length])
        at += 7 + length


def test_steps_that_are_taken_again_are_recorded_again(tmp_path, monkeypatch):
    """One session stands for both starts, since only the service remembers a run's last step."""
    require("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logged = [(1, 0.9), (2, 0.8), (3, 0.7), (2, 0.6), (3, 0.5)]
    with ExitStack() as cleanup:
        log = open_trackers(["wandb"], tmp_path, 0, {"run": "abc", "settings": {}}, cleanup)
        for step, loss in logged:
            log({"step": step, "loss": loss})
    [file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(records_in(file))
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [(row["step"], row["loss"]) for row in rows] == logged
    assert ("*", "step") in [(record.metric.glob_name, record.metric.step_metric) for record in records]
