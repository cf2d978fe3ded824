"""The trainer's own step against recorded steps of the official DINOv2."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastload.dinov2.masking import Masks
from fastload.dinov2.objective import TERMS, MicroBatch
from fastload.dinov2.schedule import values_at
from fastload.training.learner import Execution, Learner
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology

FOLDER = Path(os.environ.get("FASTLOAD_TRACES", Path(__file__).parent / "data" / "traces"))
TRACES = sorted(path.stem for path in FOLDER.glob("*.safetensors"))
CPU = torch.device("cpu")


def settings_of(trace, **compute):
    def pick(*names):
        return {name: trace[name] for name in names}

    assert trace["adamw_eps"] == 1e-8
    return TrainSettings(
        steps=trace["total_steps"],
        batch_size=trace["batch_size"],
        separate_ibot_head=trace["separate_ibot_head"],
        model=pick("width", "depth", "heads", "patch_size", "registers", "ffn", "mlp_ratio", "drop_path")
        | pick("position_offset", "position_antialias"),
        head={name: trace[f"head_{name}"] for name in ("layers", "hidden", "bottleneck")} | pick("prototypes"),
        crops=pick("global_size", "local_size", "local_crops"),
        loss=pick("centering", "center_momentum", "student_temperature", "dino_weight", "ibot_weight", "koleo_weight"),
        optim=pick("peak_lr", "final_lr", "warmup_steps", "freeze_last_layer_steps", "weight_decay", "layerwise_decay")
        | pick("patch_embed_lr_multiplier", "clip_grad")
        | {"betas": trace["adamw_betas"]},
        teacher={name: trace[f"teacher_{name}"] for name in ("momentum", "temperature", "temperature_warmup_steps")},
        compute=compute,
    )


def assert_close(ours, theirs, prefix):
    expected = {name.removeprefix(prefix): tensor for name, tensor in theirs.items() if name.startswith(prefix)}
    assert ours.keys() == expected.keys()
    for name, tensor in expected.items():
        difference = ours[name].detach() - tensor
        if name.endswith("attn.qkv.bias") and prefix.startswith("final"):
            difference.view(3, -1)[1] = 0  # the keys' true gradient is 0, and Adam makes steps of its noise
        assert difference.norm() <= 1e-4 * tensor.norm(), prefix + name


def replay(name, execution=Execution(), **compute):
    trace, tensors = json.loads((FOLDER / f"{name}.json").read_text()), load_file(FOLDER / f"{name}.safetensors")
    settings = settings_of(trace["settings"], **compute)
    learner = Learner(settings, Topology(CPU), execution)
    learner.initialise(lambda name: tensors[f"initial.{name}"])
    capacity = max(int(tensor.sum()) for name, tensor in tensors.items() if name.endswith(".masks")) + 3
    for step, expected in enumerate(trace["steps"]):
        values = values_at(step, settings.steps, settings.batch_size, settings.optim, settings.teacher)
        for key in ("lr", "last_layer_lr", "weight_decay", "teacher_momentum", "teacher_temperature"):
            assert getattr(values, key) == pytest.approx(expected[key], rel=1e-9)
        crops = (tensors[f"step{step}.{kind}_crops"].float() for kind in ("global", "local"))
        batch = MicroBatch(*crops, Masks.pack(tensors[f"step{step}.masks"], capacity, CPU), 1.0, 0)
        gradient, statistics = learner.accumulate_gradients(iter([batch]), 1, values.teacher_temperature)
        if step == 0:
            assert_close(learner.student.layout.views(gradient), tensors, "step0.grad.")
        measures = dict(zip(learner.measures, learner.update(gradient, statistics, values).tolist(), strict=True))
        assert sum(measures[term] for term in TERMS) == pytest.approx(expected["loss"], rel=1e-4)
        assert {term: measures[term] for term in TERMS} == pytest.approx(expected["terms"], rel=1e-4, abs=1e-6)
        for part, norm in expected["grad_norm_before_clipping"].items():
            assert measures[f"grad_norm_{part}"] == pytest.approx(norm, rel=1e-4)
    assert_close(learner.student.layout.views(learner.student.master), tensors, "final.student.")
    assert_close(learner.teacher.layout.views(learner.teacher.master), tensors, "final.teacher.")


def test_there_are_traces():
    assert TRACES, f"{FOLDER} holds no trace"


@pytest.mark.parametrize("name", TRACES)
def test_step_reproduces_the_trace(name):
    replay(name)


@pytest.mark.parametrize("name", TRACES)
def test_in_small_chunks_with_activation_checkpointing(name, monkeypatch):
    monkeypatch.setattr("fastload.dinov2.losses.chunks", lambda rows, _: [slice(n, n + 7) for n in range(0, rows, 7)])
    replay(name, activation_checkpointing=True)
