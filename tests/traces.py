"""Replaying recorded steps of the official DINOv2 through the trainer's own step.

It needs no pytest, so that benchmarks/gpu_check.py can use it. As a program, it checks a trace on any layout:
python -m tests.traces NAME [--precision bf16] [--compiled] [--captured] [--procs-per-node 2]
"""

import json
import os
from contextlib import closing
from pathlib import Path

import torch
import typer
from safetensors.torch import load_file

import fastload
from fastload.cluster.supervision.hangs import HangWatch
from fastload.methods.dinov2.masking import Masks
from fastload.methods.dinov2.method import Dinov2
from fastload.methods.dinov2.objective import TERMS, Crops
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.training.advanced_method import RunContext, bind
from fastload.training.config.settings import Execution
from fastload.training.data.micro_batches import MicroBatch
from fastload.training.method import MicroStep
from fastload.training.parallel.topology import Topology
from fastload.training.train_step import TrainStep

FOLDER = Path(os.environ.get("FASTLOAD_TRACES", Path(__file__).parent / "data" / "traces"))
TRACES = sorted(path.stem for path in FOLDER.glob("*.safetensors"))
# The largest relative errors allowed: of any step's loss or term, of any step's gradient norms, of any tensor's first
# gradient, and of any tensor's final weights. docs/benchmarks.md states them.
TOLERANCES = {
    "fp32": {"losses": 1e-4, "norms": 1e-4, "gradients": 1e-4, "weights": 1e-4},
    "bf16": {"losses": 0.1, "norms": 0.15, "gradients": 0.1, "weights": 0.02},
    "fp16": {"losses": 0.01, "norms": 0.03, "gradients": 0.02, "weights": 0.002},
}


def settings_of(trace, **compute):
    def pick(*names):
        return {name: trace[name] for name in names}

    assert trace["adamw_eps"] == 1e-8
    return Dinov2Settings(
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
        compute={"wire": "fp32"} | compute,
    )


def tensor_errors(train_step, flat, recorded, prefix):
    expected = {name.removeprefix(prefix): tensor for name, tensor in recorded.items() if name.startswith(prefix)}
    shards = train_step.trained.moving.layout.views(flat)
    assert shards.keys() == expected.keys()
    for name, tensor in expected.items():
        difference = train_step.trained.moving.whole(name, shards[name]).cpu() - tensor
        if name.endswith("attn.qkv.bias") and prefix.startswith("final"):
            difference.view(3, -1)[1] = 0  # the keys' true gradient is 0, and Adam makes steps of its noise
        yield float(difference.norm() / tensor.norm().clamp(min=1e-30))


def replay(name, topology, execution, **compute):
    """The largest error of each kind, after requiring it to be within its tolerance.

    Every rank takes the whole recorded batch, since KoLeo would change if it were split. Copies change no mean.
    """
    trace, tensors = json.loads((FOLDER / f"{name}.json").read_text()), load_file(FOLDER / f"{name}.safetensors")
    settings, device = settings_of(trace["settings"], **compute), topology.device
    train_step = TrainStep(bind(Dinov2(), RunContext(settings, settings.steps)), topology, execution)
    train_step.initialise(lambda name: tensors[f"initial.{name}"])
    train_step.optimizer.loss_scale.clamp_(max=256)  # the first scale of fp16 overflows, and the trace skips no step
    capacity = max(int(tensor.sum()) for name, tensor in tensors.items() if name.endswith(".masks")) + 3
    size = settings.batch_size
    errors = {kind: [] for kind in TOLERANCES["fp32"]}
    for step, expected in enumerate(trace["steps"]):
        values = train_step.method.schedule(step)
        values["teacher_momentum"] = values["momentum"]
        for key in ("lr", "last_layer_lr", "weight_decay", "teacher_momentum", "teacher_temperature"):
            assert abs(values[key] - expected[key]) <= 1e-9 * expected[key], key
        crops = (tensors[f"step{step}.{kind}_crops"].to(device, execution.dtype) for kind in ("global", "local"))
        masks = Masks.pack(tensors[f"step{step}.masks"], capacity, device)
        temperature = torch.full((), values["teacher_temperature"], device=device)
        batch = MicroBatch(
            Crops(*crops, masks, temperature), MicroStep(step, range(size), size, 1 / topology.world_size)
        )
        # The schedules move at every step, and nothing may be compiled again for that.
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            sums = train_step.accumulate_gradients(iter([batch]), 1)
            if step == 0:
                unscaled = sums.gradient / train_step.optimizer.loss_scale
                errors["gradients"] += tensor_errors(train_step, unscaled, tensors, "step0.grad.")
            measures = dict(zip(train_step.measure_names, train_step.update(*sums, step).tolist(), strict=True))
        measures["loss"] = sum(measures[term] for term in TERMS)
        for term, value in (expected["terms"] | {"loss": expected["loss"]}).items():
            errors["losses"].append(abs(measures[term] - value) / max(abs(value), 0.01))
        for part, norm in expected["grad_norm_before_clipping"].items():
            errors["norms"].append(abs(measures[f"grad_norm_{part}"] - norm) / norm)
    train_step.release_graph()
    for role, side in (("student", train_step.trained), ("teacher", train_step.averaged)):
        errors["weights"] += tensor_errors(train_step, side.moving.master, tensors, f"final.{role}.")
    largest = {kind: float(torch.tensor(found).max()) for kind, found in errors.items()}  # torch's max keeps a NaN
    assert all(largest[kind] <= limit for kind, limit in TOLERANCES[execution.precision].items()), largest
    return largest


def replay_as_rank(name, execution, layout):
    with closing(HangWatch()) as watch:
        topology = Topology.join(layout, watch)
        largest = replay(name, topology, execution)
    if topology.leads_node:
        print(json.dumps(largest))


def main(
    name: str,
    precision: str = "fp32",
    compiled: bool = False,
    captured: bool = False,
    layout: str = "hybrid",
    procs_per_node: int = 1,
    nodes: int = 1,
    addr: str | None = None,
):
    arguments = name, Execution(precision, compiled, captured=captured), layout
    fastload.launch(replay_as_rank, args=arguments, nodes=nodes, addr=addr, procs_per_node=procs_per_node)


if __name__ == "__main__":
    typer.run(main)
