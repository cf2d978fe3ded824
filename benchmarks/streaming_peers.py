"""fastload, LitData and Mosaic Streaming on a bucket: writing each one's format, and opening a loader on it.

The peers store the same JPEG bytes, decode them with simplejpeg and augment with Albumentations, which is the fastest
pipeline in Python that benchmarks/loaders.py has found. Each imports its library only when called.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import peers

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # Otherwise LitData asks the package index for news.
BATCH = 50
_SHARD_BYTES = 64 << 20  # This is the size that both peers advise.

# It takes a URL, the cache's folder and the cache's limit in bytes. It gives a loader of (crops, labels).
Open = Callable[[str, Path, int], Any]


def write_litdata(paths: list[Path], folder: Path) -> None:
    from litdata.streaming import Cache

    folder.mkdir()
    writer = Cache(str(folder), chunk_bytes=_SHARD_BYTES)
    for number, path in enumerate(paths):
        writer[number] = {"image": path.read_bytes(), "label": 0}
    writer.done()
    writer.merge()


def write_mosaic(paths: list[Path], folder: Path) -> None:
    from streaming import MDSWriter

    with MDSWriter(out=str(folder), columns={"image": "bytes", "label": "int"}, size_limit=_SHARD_BYTES) as writer:
        for path in paths:
            writer.write({"image": path.read_bytes(), "label": 0})


def fastload(is_multicrop: bool, warm_up: Path, nodes: int = 1) -> Open:
    """A loop over the small file `warm_up` loads the kernels, as importing does for the peers."""
    from fastload import Loader, MultiCrop, Supervised
    from fastload.loader.native import loading
    from fastload.loader.native.jpeg import decoding

    loading.load([decoding.decode])  # Otherwise a helper process might compile it during the epoch.
    recipe = MultiCrop() if is_multicrop else Supervised()
    options = {"recipe": recipe, "batch_size": BATCH, "num_workers": 1, "rank": 0, "world_size": nodes}
    next(iter(Loader(warm_up, **options)))
    return lambda url, cache, limit: Loader(url, cache_dir=cache, cache_gb=limit / 1e9, **options)


def litdata(is_multicrop: bool) -> Open:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # LitData has no option for a server without TLS.
    crop = _cropping(is_multicrop)

    def open_loader(url: str, cache: Path, limit: int) -> Any:
        samples = StreamingDataset(url, cache_dir=str(cache), max_cache_size=limit, shuffle=True, transform=crop)
        return StreamingDataLoader(samples, batch_size=BATCH, num_workers=0)

    return open_loader


def mosaic(is_multicrop: bool) -> Open:
    """Its default shuffle needs the whole of so small a data set in the cache, so it shuffles within shards."""
    from streaming import StreamingDataset
    from torch.utils.data import DataLoader

    os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]
    crop = _cropping(is_multicrop)

    class Crops(StreamingDataset):
        def __getitem__(self, index: Any) -> Any:
            return crop(super().__getitem__(index))

    def open_loader(url: str, cache: Path, limit: int) -> Any:
        order = {"shuffle": True, "shuffle_algo": "py1s", "num_canonical_nodes": 1}
        return DataLoader(Crops(remote=url, local=str(cache), cache_limit=limit, batch_size=BATCH, **order), BATCH)

    return open_loader


def _cropping(is_multicrop: bool) -> Callable[..., Any]:
    import simplejpeg

    chains = peers.albumentations_chains((224, 96) if is_multicrop else None)

    def crop(sample: dict[str, Any], *_: object) -> Any:
        pixels = simplejpeg.decode_jpeg(sample["image"], strict=False)
        return [chain(image=pixels)["image"] for chain in chains], sample["label"]

    return crop
