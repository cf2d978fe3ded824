"""Real FFCV, run as `python -m tests.ffcv_scripts FUNCTION ARGUMENTS`: any error would hang it in pytest's process."""

import itertools
import sys

import ffcv
import numpy as np
import torch
import torch.distributed as dist
from ffcv import fields
from ffcv.fields.decoders import CenterCropRGBImageDecoder, IntDecoder
from ffcv.loader import OrderOption

import fastload
from tests.pictures import picture


def _crops_and_labels(path, order, os_cache):
    """FFCV compiles its pipeline anew for each loader, which takes seconds."""
    pipelines = {"image": [CenterCropRGBImageDecoder((48, 48), 1)], "label": [IntDecoder()]}
    loader = ffcv.Loader(path, 5, 1, os_cache, order, seed=0, pipelines=pipelines, drop_last=False)
    batches = [(torch.tensor(images), torch.tensor(labels)[:, 0]) for images, labels in loader]
    return [torch.cat(column) for column in zip(*batches, strict=True)]


def read(out, *paths):
    torch.save([_crops_and_labels(path, OrderOption.RANDOM, True) for path in paths], out)


def read_in_every_way(out, *paths):
    ways = itertools.product(paths, OrderOption, (True, False))
    torch.save([(path, *_crops_and_labels(path, order, os_cache)) for path, order, os_cache in ways], out)


def read_further(out, path):
    results = []
    for order, os_cache in ((OrderOption.SEQUENTIAL, True), (OrderOption.QUASI_RANDOM, False)):
        loader = ffcv.Loader(path, 1, 1, os_cache, order, seed=0)
        results += [dict(zip(loader.field_name_to_f_ix, map(np.array, batch), strict=True)) for batch in loader]
    torch.save(results, out)


def sample(index):
    scalars = index / 4, index % 3, np.full((2, 3), index, np.float32), torch.full((2,), index, dtype=torch.int16)
    return picture(index), *scalars, np.full(index % 4, index, np.uint8), {"n": index}, picture(index, 4, 4)


def write(path):
    kinds = {
        "photo": fields.RGBImageField("proportion", jpeg_quality=95, compress_probability=0.5),
        "weight": fields.FloatField(),
        "category": fields.IntField(),
        "array": fields.NDArrayField(np.dtype("float32"), (2, 3)),
        "tensor": fields.TorchTensorField(torch.int16, (2,)),
        "blob": fields.BytesField(),
        "doc": fields.JSONField(),
        "thumb": fields.RGBImageField("raw"),
    }
    ffcv.DatasetWriter(path, kinds, num_workers=2).from_indexed_dataset([sample(n) for n in range(24)], chunksize=4)


def read_bytes(out, path):
    torch.save(
        [
            [field.copy() if hasattr(field, "copy") else field.clone() for field in batch]
            for batch in ffcv.Loader(path, 1, 1)
        ],
        out,
    )


def _orders_on_a_rank(out, path):
    results = {}
    for order, os_cache, drop_last in (("random", True, False), ("paged", False, True)):
        options = {"order": fastload.ffcv_order(order, seed=3), "pipelines": {"image": None}, "drop_last": drop_last}
        loader = ffcv.Loader(path, 4, 1, os_cache, distributed=True, **options)
        results[order] = [[int(label) for [labels] in loader for label in labels.flatten()] for _ in range(2)]
    torch.save(results, f"{out}{dist.get_rank()}")


def orders(out, path):
    fastload.launch(_orders_on_a_rank, args=(out, path), procs_per_node=2)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
