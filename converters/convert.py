"""`convert`: from a source to one beton per split."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastload.converters import messages
from fastload.converters.encode.cutting import cut_files
from fastload.converters.encode.fields import OutgrownError, Schema
from fastload.converters.encode.pictures import library_settings
from fastload.converters.encode.rasters.lossless import UnforeseenImageError
from fastload.converters.encode.rasters.scenes import Scenes
from fastload.converters.encode.rasters.survey import PixelOptions
from fastload.converters.encode.rasters.tiling import MOST_AT_ONCE, Tiler
from fastload.converters.errors import UnreadableError
from fastload.converters.file_types import is_video_name
from fastload.converters.labels.exclusions import LeftOut
from fastload.converters.options import Options, Task
from fastload.converters.samples import Samples
from fastload.converters.scratch import Scratch
from fastload.converters.sources.opening import open_source, open_with_masks
from fastload.converters.sources.python_dataset import open_dataset
from fastload.converters.volumes.finding import on_forgotten_slices, with_volumes
from fastload.converters.volumes.slicing import sliced
from fastload.converters.write import disk_space, saved_options
from fastload.converters.write.appending import AppendedOutput, existing_manifest
from fastload.converters.write.destination import Destination
from fastload.converters.write.masks import FileMasks, with_classes_of_key
from fastload.converters.write.output import Output
from fastload.converters.write.partition_output import PartitionOutput
from fastload.errors import FastloadError, missing_extra
from fastload.files import exclusive_use, make_output_folder
from fastload.storage.urls import Location, location_of
from fastload.terminal import warn
from fastload.wording import option


def convert(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`keywords` are all the arguments of `fastload.convert`."""
    task = Task.of(keywords)
    place = Path("betons", task.name) if keywords["out"] is None else location_of(keywords["out"])
    destination = Destination(place, keywords["cache"], str(task.partition), task.quiet)
    output = _output(task, destination, keywords)
    with ExitStack() as cleanup, _explaining_failures(destination):
        files: dict[str, Location] = {}
        if output.begin():
            output.require_permissions()
            cleanup.enter_context(library_settings())
            files = _until_all_samples_fit(keywords["source"], output, cleanup)
        task.tell(*output.conclude())
    return {split: file if isinstance(file, Path) else str(file) for split, file in files.items()}


def _output(task: Task, destination: Destination, keywords: Mapping[str, Any]) -> Output:
    if task.append and (existing := existing_manifest(destination.place)):
        return AppendedOutput(task, destination, keywords, existing)
    options = Options.of(keywords, task)
    if task.append:
        task.tell(f"{destination.place} holds no data set yet, so this starts one.")
    return (PartitionOutput if task.partition else Output)(task, destination, options)


def _until_all_samples_fit(source: Any, output: Output, cleanup: ExitStack) -> dict[str, Location]:
    """Starts again when a sample does not fit the fields or the pixel format that were chosen from earlier ones.

    Each new attempt stores a field or the pixels in a wider form, or gives up, so there are few.
    """
    schema, pixel_options = Schema(), output.options.pixel_options
    while True:
        try:
            return _write(_read(source, output, schema, cleanup), output, pixel_options)
        except OutgrownError as error:
            output.task.tell(str(error))
            schema = error.schema
        except UnforeseenImageError as error:
            if error.name in pixel_options.unforeseen:  # Appending keeps the data set's format.
                raise FastloadError(f"{error} Convert it to another {option('out')}, or pass {error.fix}.") from None
            output.task.tell(f"{error} Starting again.")
            pixel_options = replace(pixel_options, unforeseen=(*pixel_options.unforeseen, error.name))


def _read(dataset: Any, output: Output, schema: Schema, cleanup: ExitStack) -> Samples:
    task, options, mask_set = output.task, output.options, None
    if output.path:
        with saved_options.explaining_folders(options):
            if options.masks.place:
                samples, mask_set = open_with_masks(output.path, output.reading, options.masks, cleanup)
            else:
                samples = open_source(output.path, output.reading, cleanup)
    else:
        samples = open_dataset(dataset, options.fields, output.reading.layout, schema, task.partition, not task.quiet)
    if options.slices:
        samples = with_volumes(samples, task, must_have_some="slices" not in options.reused)
    elif not (options.band_pattern or options.tiling):
        samples = samples.noting(*on_forgotten_slices(samples))
    samples = output.own_files(samples)
    if options.slices:
        samples, mask_set = sliced(samples, options.slices, Scratch(output.destination.folder, cleanup), task, mask_set)
    if not output.path:
        return with_classes_of_key(samples, options.masks, task, output.mask_format, output.is_appending)
    samples = _with_frames(samples, output, cleanup)
    masks = FileMasks(samples, mask_set, options.masks, task, output.mask_format) if mask_set else None
    scenes = Scenes(samples)
    if options.band_pattern:
        samples = replace(samples, read=scenes.read_joined)
    if not options.tiling:
        return masks.beside_images(samples) if masks else samples
    scratch = Scratch(output.destination.folder, cleanup)
    tiler = Tiler(options.tiling, scenes, scratch)
    samples = cut_files(samples, tiler, min(task.workers, MOST_AT_ONCE), task.skips_unreadable, not task.quiet)
    return masks.beside_tiles(samples, tiler, scratch) if masks else samples


def _with_frames(samples: Samples, output: Output, cleanup: ExitStack) -> Samples:
    task, options = output.task, output.options
    if options.sampling is None:
        return samples
    if not any(is_video_name(item.name) for item in samples.items()):
        if not (task.partition or "every" in options.reused):
            warn(f"{option('every')} was not used, since the source has no video that is a file of its own.")
        return samples
    try:
        from fastload.converters.encode.videos.cutter import VideoCutter
    except ImportError:
        raise missing_extra("Reading videos", "video") from None
    scratch, is_lossless = Scratch(output.destination.folder, cleanup), options.pixel_options.pixels == "native"
    cutter = VideoCutter(samples, options.sampling, options.encoding, is_lossless, scratch, task.workers)
    return cut_files(samples, cutter, task.workers, task.skips_unreadable, not task.quiet)


def _write(samples: Samples, output: Output, pixel_options: PixelOptions) -> dict[str, Location]:
    task, folder, left_out = output.task, output.destination.folder, LeftOut()
    if exclusion := output.options.exclusion:
        samples, left_out = exclusion.apply(samples, output.path, task.name)
    encoding = output.encoding_for(samples, pixel_options)
    samples = output.own_samples(samples, left_out, encoding)
    plan = messages.describe(samples, task.path or "the source", output.options.keeps_labels, output.is_only_some)
    samples = output.divided(samples)
    writers = output.writers(samples, encoding)
    task.tell(*plan, *samples.notes, *messages.describe_pixels(encoding.pixels, pixel_options.range))
    for warning in messages.forgotten_options(samples, encoding.pixels):
        warn(warning)
    make_output_folder(folder)
    with exclusive_use(folder, "conversion", output.lock_name):
        output.check_place()
        if writers:
            disk_space.check_space(folder, writers, task.workers, task.tell)
        for writer in writers:
            writer.write(task.workers, not task.quiet)
        sizes = [writer.partial_path.stat().st_size for writer in writers]
        try:
            files = output.publish(writers, encoding.pixels)
        except FastloadError as error:
            if output.destination.is_remote and writers and all(writer.partial_path.exists() for writer in writers):
                raise type(error)(*error.lines, _on_what_is_kept(samples, output)) from None
            raise
    listing = output.destination.place / output.skipped_name
    for writer, size in zip(writers, sizes, strict=True):
        task.tell(
            messages.describe_file(writer, files.get(writer.split), size, listing), *messages.describe_masks(writer)
        )
    for warning in messages.final_warnings(samples, writers):
        warn(f"{warning}.")
    return files


def _on_what_is_kept(samples: Samples, output: Output) -> str:
    kept = f"The converted files are kept in {output.destination.folder}"
    if samples.source.stamp() == samples.stamp and not samples.fields:
        return f"{kept}, and the same command uploads them."
    by_hand = " To save that, upload each *.beton.partial there with another tool, without its last extension."
    return f"{kept}. Nothing shows that the source is unchanged, so the same call converts it again." + (
        "" if output.is_only_some else by_hand
    )


@contextmanager
def _explaining_failures(destination: Destination) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        raise FastloadError(
            f"Cannot read {error.filename}: {error.strerror}. Once it can be read, the same command resumes. To go on "
            f"without what cannot be read, pass {option('on_error', 'skip-unreadable')}."
        ) from None
    except OSError as error:
        fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that"
        raise FastloadError(
            f"{error.filename or destination.folder}: {error.strerror}. {fix}; the same command resumes."
        ) from None
    except FastloadError as error:
        if destination.is_remote and str(destination.folder) in str(error):  # The local folder is then the cache's.
            named, meant = f"with {option('out')}", f"with {option('cache')}"
            raise type(error)(*(line.replace(named, meant) for line in error.lines)) from None
        raise
