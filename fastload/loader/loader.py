"""The public Loader: its arguments and its methods. An EpochRunner does the work."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch

from fastload import interrupts
from fastload.beton.reader import Beton
from fastload.data.data_set import DataSet
from fastload.data.finding import open_data
from fastload.data.mixture import Mixture
from fastload.errors import UsageError, require_choice, require_integer
from fastload.loader.augment.recipes import CenterCrop, MultiCrop, Recipe
from fastload.loader.batch import Batch
from fastload.loader.integrations.dataloader import AsDataLoader, Positions
from fastload.loader.order import epochs
from fastload.loader.order.ranks import Ranks
from fastload.loader.order.shuffle import ORDERS
from fastload.loader.pipeline.epoch_runner import EpochRunner, LoaderOptions
from fastload.storage.cache import Cache

Named = str | os.PathLike[str] | Beton


class Loader(AsDataLoader):
    """Batches of augmented crops from betons. Each loop over it is one epoch; several may run at once.

    At each step the ranks' batches, joined in rank order, are the batch that one rank would get with
    `batch_size × world_size`. Workers, ranks and timing never change a batch. It is a torch DataLoader, so
    Lightning, Fabric and accelerate take it as it is.

    Args:
        path: a beton from `convert` or from FFCV, a folder that `convert` or `select` wrote, a URL of either,
            a list of these, or a `Mixture`.
        recipe: `MultiCrop()` (the default), `Supervised()`, `CenterCrop()` or `Views(...)`.
        batch_size: the samples in one rank's batch.
        seed: it decides the order and the augmentation.
        device: where the batches are made and delivered.
        order: "random", "paged" for data larger than memory (the default with URLs), or "sequential" (the default with
            CenterCrop).
        drop_last: drop the last short global batch; true except with CenterCrop. Otherwise each sample comes exactly
            once, the ranks split the epoch's end evenly, and no batch is empty.
        num_workers: the number of threads. "auto" measures how many are needed.
        decoder: "auto", "cpu", "dali" or "nvimgcodec".
        dtype: floats are normalised; torch.uint8 gives plain pixels of 8-bit RGB.
        rank, world_size: by default from torch.distributed.
        image_field, label_field: the fields to take, in betons that have several of a kind.
        transform: called with each Batch in the consumer's thread; the loop yields what it returns.
        shuffle_window_mb: for the paged order, what all ranks together shuffle at a time. Two windows are in memory,
            or up to three from object storage.
        fields: further fields for `batch.fields`. Pictures and masks follow the image's geometry.
        split: which split of a folder to take: "train" (the default), "val" or "test".
        cache_dir, cache_gb: where fetched data is kept, and at most how much. By default it is in ~/.cache/fastload,
            and takes up to half of the free space.
        dataloader_parts: only for Lightning, which rebuilds a DataLoader by calling its class.
    """

    def __init__(
        self,
        path: Named | Sequence[Named] | Mixture,
        *,
        recipe: Recipe | None = None,
        batch_size: int = 64,
        order: str | None = None,
        seed: int = 0,
        drop_last: bool | None = None,
        num_workers: int | Literal["auto"] = "auto",
        device: str | int | torch.device = "cpu",
        decoder: str = "auto",
        dtype: torch.dtype = torch.float32,
        rank: int | None = None,
        world_size: int | None = None,
        image_field: str | None = None,
        label_field: str | None = None,
        transform: Callable[[Batch], Any] | None = None,
        shuffle_window_mb: float | None = None,
        fields: Sequence[str] = (),
        split: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_gb: float | None = None,
        **dataloader_parts: Any,
    ) -> None:
        interrupts.rescue_from_finalisers()
        if dataloader_parts:  # Lightning's own calls end in `__new__`.
            raise TypeError(f"Loader() got an unexpected keyword argument {next(iter(dataloader_parts))!r}")
        recipe = MultiCrop() if recipe is None else recipe
        if not isinstance(recipe, Recipe):
            raise UsageError(
                f"recipe must be MultiCrop(), Supervised(), CenterCrop() or Views(View(...)), not {recipe!r}."
            )
        evaluating = isinstance(recipe, CenterCrop)
        if order is not None:
            require_choice("order", order, ORDERS)
        batch_size = require_integer("batch_size", batch_size, 1)
        data = open_data(path, Cache(cache_dir, cache_gb, "cache_dir"), split)
        order = order or ("sequential" if evaluating else epochs.default_order(data))
        if shuffle_window_mb is not None and not (order == "paged" and 0 < shuffle_window_mb < float("inf")):
            raise UsageError('shuffle_window_mb must be a positive number, and goes with order="paged".')
        options = LoaderOptions(
            recipe=recipe,
            batch_size=batch_size,
            order=order,
            seed=require_integer("seed", seed, -(2**63), 2**64),
            drop_last=not evaluating if drop_last is None else drop_last,
            window_mb=shuffle_window_mb,
            fields=(image_field, label_field, fields),
            transform=transform,
            pipeline_keywords={"num_workers": num_workers, "device": device, "decoder": decoder, "dtype": dtype},
        )
        super().__init__(EpochRunner(data, options, Ranks(rank, world_size)))
        # Lightning rebuilds only a DataLoader that has its required arguments as attributes.
        self.path, self.recipe = data.path, self._runner.recipe

    @property
    def beton(self) -> Beton | DataSet:
        """The data as single samples.

        It is a Beton, or for several parts or a selection an object with a Beton's public attributes.
        """
        first, *others = self._runner.data.parts
        is_one_beton = not others and self._runner.data.sources[0].base is None
        return first.beton if is_one_beton and first.beton is not None else self._runner.data

    @property
    def classes(self) -> list[str]:
        """The classes' names, by label."""
        return list(self._runner.data.classes)

    @property
    def rank(self) -> int:
        """This process's rank: the one that was given, or else that of torch.distributed."""
        return self._runner.ranks.rank

    @property
    def world_size(self) -> int:
        """The number of ranks that share each global batch."""
        return self._runner.ranks.world_size

    @property  # type: ignore[override]
    def sampler(self) -> Positions:
        """This rank's samples in the next epoch, for trainers that call `loader.sampler.set_epoch`."""
        return vars(self)["sampler"]

    @sampler.setter
    def sampler(self, sampler: Positions) -> None:
        vars(self)["sampler"] = sampler  # Fabric copies a DataLoader's attributes from there.

    def __len__(self) -> int:
        """Steps in a whole epoch; the same on every rank."""
        return len(self._runner.steps_from(0))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._runner.loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """As with pickling, the copy continues from `state_dict()` by itself."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._attach(copy.copy(self._runner))
        return other

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next loop's epoch. A position that was just loaded for this very epoch is kept."""
        self._runner.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Gives the place after the last batch handed out, as a few plain values that are the same on every rank."""
        return self._runner.state_dict()

    def load_state_dict(
        self, state: Mapping[str, Any], *, add_new_data: bool = False, change_data: bool = False
    ) -> None:
        """The next loop continues from `state`. The number of ranks and the batch size may differ.

        If parts have been appended since, the loader goes on without them. With `add_new_data`, it starts the next
        epoch with them instead. With `change_data`, the state may be of other data sets or weights; this loader's then
        start with the next epoch.
        """
        self._runner.load_state_dict(state, add_new_data, change_data)

    def stats(self) -> dict[str, Any]:
        """Gives the seconds spent so far in reading, decoding, rendering and waiting, and what was tuned and why.

        The first three are summed over the workers.

        A mixture also has "passes_per_epoch": how often an epoch goes through each of its sources.
        """
        return self._runner.stats()

    def close(self) -> None:
        """Ends the running loops, if any, and their threads. A later loop starts them again."""
        self._runner.close()
