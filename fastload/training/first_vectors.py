"""The backbone's vectors that a method needs before its first step: a sample to calibrate on, or all of them."""

import torch
import torch.distributed as dist
from torch import Tensor

from fastload.evaluation.features import Chosen, raw_vectors, tuned_for_inference
from fastload.evaluation.splitting import thinned
from fastload.training.compilation import regions
from fastload.training.data.labelled import LabelledData
from fastload.training.data.training_data import TrainingData
from fastload.training.data.vectors import VectorData
from fastload.training.monitoring.watching import Stopped, watching
from fastload.training.train_step import TrainStep

_ROWS_IN_A_MESSAGE = 1 << 16


def compute(train_step: TrainStep, data: TrainingData, first_step: int, decoder: str) -> bool:
    """False if a request to stop cut it short. All ranks must call this."""
    method = train_step.method
    calibrates = first_step == 0 and method.calibration_images > 0
    if not (isinstance(data, LabelledData) and (calibrates or isinstance(data, VectorData))):
        return True
    chosen = Chosen(data.images, data.labelled)
    try:
        if isinstance(data, VectorData):
            vectors = data.vectors = _on_every_rank(train_step, chosen, decoder)
        else:
            vectors = _on_every_rank(train_step, thinned(chosen, method.calibration_images), decoder)
    except Stopped:
        return False
    if calibrates:
        method.calibrate(vectors[:: max(len(vectors) // method.calibration_images, 1)])
    return True


def _on_every_rank(train_step: TrainStep, chosen: Chosen, decoder: str) -> Tensor:
    """Each rank computes a part, and gets all of them in its host's memory."""
    assert train_step.backbone is not None
    topology, view = train_step.topology, train_step.method.evaluation_view()
    backbone = tuned_for_inference(train_step.backbone.whole_copy())
    with regions.without_compiling(train_step.execution), watching(topology, "preparing") as watch:
        own = raw_vectors([backbone], chosen, view, decoder, watch)
    if topology.world_size == 1:
        return own.cpu()
    everyones = torch.empty(len(chosen.indices), own.shape[1], dtype=own.dtype)
    for rank, part in enumerate(everyones.split(topology.gather(len(own)))):
        for start in range(0, len(part), _ROWS_IN_A_MESSAGE):
            rows = slice(start, start + _ROWS_IN_A_MESSAGE)
            message = own[rows] if rank == topology.rank else own.new_empty(part[rows].shape)
            dist.broadcast(message, rank)
            part[rows] = message
    return everyones
