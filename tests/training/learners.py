"""DINOv2's training step and batches, without a run around them."""

from types import SimpleNamespace

import torch

from fastload.beton.pixels import RGB
from fastload.data.finding import open_data
from fastload.loader.augment.resolving import resolve_recipe
from fastload.methods.dinov2.method import Dinov2
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.storage.cache import Cache
from fastload.training.advanced_method import RunContext, bind
from fastload.training.config import config_files
from fastload.training.config.settings import Execution
from fastload.training.data.betons import BetonData, random_images
from fastload.training.data.micro_batches import MicroBatch
from fastload.training.method import MicroStep
from fastload.training.parallel.topology import Topology
from fastload.training.train_step import TrainStep

CPU = torch.device("cpu")
ALONE = Topology(CPU)
EAGER = Execution()


def from_set(*assignments, preset="tiny"):
    changes = config_files.parse_assignments(assignments)
    return Dinov2Settings(**config_files.merged(config_files.read_config(preset), changes))


def dinov2(settings, total_steps=10):
    return bind(Dinov2(), RunContext(settings, total_steps))


def started_learner(settings, execution=EAGER, total_steps=10):
    train_step = TrainStep(dinov2(settings, total_steps), ALONE, execution)
    train_step.initialise()
    return train_step


def random_batch(train_step, slots, step=0):
    method, micro_step = train_step.method, MicroStep(step, slots, len(slots), 1.0)
    images = random_images(method.recipe(), len(slots), method.device, method.execution.dtype)
    return MicroBatch(method.prepare(images, micro_step), micro_step)


def beton_data(path, settings):
    return BetonData(open_data(path, Cache())).with_settings(settings)


# It stands in for training data where only example batches are drawn.
RANDOM_IMAGES = SimpleNamespace(example_batch=lambda recipe, *rest: random_images(resolve_recipe(recipe, RGB), *rest))
