"""Why bf16's first gradients differ from fp32's, and for how long: python -m benchmarks.early_gradients BETON

`small-vit` trains in fp32 from a layer scale of 1e-5. At some steps, the same weights and batch also go through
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
from fastload.data.finding import open_data
from fastload.methods.dinov2.method import Dinov2
from fastload.methods.dinov2.network import Network
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.storage.cache import Cache
from fastload.training.advanced_method import RunContext, bind, rebind
from fastload.training.config import config_files
from fastload.training.config.settings import Execution
from fastload.training.data.betons import BetonData
from fastload.training.data.feed import Feed, Phase
from fastload.training.data.micro_batches import MicroBatch
from fastload.training.method import Cost
from fastload.training.parallel.topology import Topology
from fastload.training.train_step import TrainStep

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


def _gradient(settings: Dinov2Settings, run: TrainStep, batch: MicroBatch, precision: str, fp32_stream: bool) -> Tensor:
    train_step = TrainStep(rebind(run.method, settings), ALONE, Execution(precision))
    train_step.trained.moving.master.copy_(run.trained.moving.master)
    train_step.averaged.moving.master.copy_(run.averaged.moving.master)  # Sinkhorn-Knopp has no other state.
    train_step.use_new_weights()
    if fp32_stream:
        _keep_stream_in_fp32(train_step.trained.module)
    flat = train_step.accumulate_gradients(iter([batch]), 1).gradient
    parts = train_step.trained.moving.layout.views(flat)
    return torch.cat([part.flatten() for name, part in parts.items() if name.startswith("backbone.")])


def main(beton: Path) -> None:
    changes = {"model": {"layerscale": 1e-5}, "data": {"order": "random"}}
    settings = Dinov2Settings(**config_files.merged(config_files.read_config("small-vit"), changes))
    without_koleo = settings.model_copy(update={"loss": settings.loss.model_copy(update={"koleo_weight": 0.0})})
    variants = {"bf16": (settings, False), "without KoLeo": (without_koleo, False), "fp32 stream": (settings, True)}
    images = BetonData(open_data(beton, Cache())).with_settings(settings)
    run = TrainStep(bind(Dinov2(), RunContext(settings, settings.total_steps(len(images)))), ALONE, Execution())
    run.initialise()
    feed = Feed(
        images, run.method, [Phase(range(STEPS[-1] + 1), settings.crops, [range(settings.batch_size)], Cost(0, 0))]
    )
    results: dict[int, Any] = {}
    with closing(feed.micro_batches(range(STEPS[-1] + 1))) as batches:
        for step, batch in enumerate(batches):
            if step in STEPS:
                scales = [p.detach() for name, p in run.trained.moving.parameters.items() if name.endswith("gamma")]
                results[step] = {"layer scale": float(torch.cat(scales).abs().mean())}
                for name, (variant, fp32_stream) in variants.items():
                    pair = (
                        _gradient(variant, run, batch, precision, fp32_stream and precision == "bf16")
                        for precision in ("fp32", "bf16")
                    )
                    results[step][name] = float(F.cosine_similarity(*pair, dim=0))
                print(step, results[step], flush=True)
            run.step(iter([batch]), 1, step)
    reporting.save("early-gradients", results)


if __name__ == "__main__":
    typer.run(main)
