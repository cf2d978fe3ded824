"""Why bf16's first gradients differ from fp32's, and for how long: python -m benchmarks.early_gradients BETON

`small-images` trains in fp32 from a layer scale of 1e-5. At some steps, the same weights and batch also go through
bf16: as it is, without KoLeo, and with the residual stream in fp32. Each figure is a cosine of backbone gradients.
"""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from benchmarks import reporting
from fastload import Beton
from fastload.dinov2.network import Network
from fastload.dinov2.objective import MicroBatch
from fastload.dinov2.schedule import values_at
from fastload.loader.image_set import ImageSet
from fastload.training import config_files
from fastload.training.feed import Feed
from fastload.training.learner import Execution, Learner
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology

ALONE = Topology(torch.device("cpu"))
STEPS = (0, 10, 20, 30, 40, 60, 80, 100, 150, 200, 300)


def _keep_stream_in_fp32(network: Network) -> None:
    def to_bf16(_: object, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return (inputs[0].bfloat16(),)

    blocks, norm = network.backbone.blocks, network.backbone.norm
    blocks[0].register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
    for module in (*(block.norm1 for block in blocks), *(block.norm2 for block in blocks), network.dino_head):
        module.register_forward_pre_hook(to_bf16)
    norm.forward = lambda x: F.layer_norm(x, norm.normalized_shape, norm.weight.float(), norm.bias.float(), norm.eps)


def _gradient(settings: TrainSettings, run: Learner, batch: MicroBatch, precision: str, fp32_stream: bool) -> Tensor:
    learner, state = Learner(settings, ALONE, Execution(precision)), dict(run.whole_state())
    learner.load_state(lambda name, _: state[name])
    if fp32_stream:
        _keep_stream_in_fp32(learner.student.network)
    flat, _ = learner.accumulate_gradients(iter([batch]), 1, settings.teacher.temperature[0])
    parts = learner.student.layout.views(flat)
    return torch.cat([part.flatten() for name, part in parts.items() if name.startswith("backbone.")])


def main(beton: Path) -> None:
    changes = {"model": {"layerscale": 1e-5}, "data": {"order": "random"}}
    settings = TrainSettings(**config_files.merged(config_files.read_config("small-images"), changes))
    without_koleo = settings.model_copy(update={"loss": settings.loss.model_copy(update={"koleo_weight": 0.0})})
    variants = {"bf16": (settings, False), "without KoLeo": (without_koleo, False), "fp32 stream": (settings, True)}
    images, run = ImageSet(Beton(beton)), Learner(settings, ALONE, Execution())
    run.initialise()
    feed = Feed(images, settings, [range(settings.batch_size)], ALONE.device, run.execution, None)
    results: dict[int, Any] = {}
    with closing(feed.micro_batches(range(STEPS[-1] + 1))) as batches:
        for step, batch in enumerate(batches):
            if step in STEPS:
                scales = [p.detach() for name, p in run.student.parameters.items() if name.endswith("gamma")]
                results[step] = {"layer scale": float(torch.cat(scales).abs().mean())}
                for name, (variant, fp32_stream) in variants.items():
                    pair = (
                        _gradient(variant, run, batch, precision, fp32_stream and precision == "bf16")
                        for precision in ("fp32", "bf16")
                    )
                    results[step][name] = float(F.cosine_similarity(*pair, dim=0))
                print(step, results[step], flush=True)
            total = settings.total_steps(len(images))
            run.step(iter([batch]), 1, values_at(step, total, settings.batch_size, settings.optim, settings.teacher))
    reporting.save("early-gradients", results)


if __name__ == "__main__":
    typer.run(main)
