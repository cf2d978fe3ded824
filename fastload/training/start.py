"""From a command's arguments to a launched job. Whatever can be refused is refused here, before any rank starts."""

from pathlib import Path
from typing import Any

from fastload.beton.reader import Beton
from fastload.cluster.launcher import Launch
from fastload.errors import UsageError
from fastload.files import make_output_folder
from fastload.loader.image_set import ImageSet
from fastload.loader.selection import require_installed
from fastload.runs import checkpoints, data_files
from fastload.terminal import say
from fastload.training import config_files
from fastload.training.loop import Job, run_rank
from fastload.training.settings import TrainSettings


def train(
    launch: Launch,
    data: Path | None,
    *,
    config: str | None = None,
    changes: dict[str, Any] | None = None,
    out: Path | None = None,
    stop_after: int | None = None,
) -> Path:
    """Returns the run's folder."""
    train_file = data_files.find_train_file(data)
    beton = Beton(train_file)
    out = out or Path("runs", data_files.data_name(train_file))
    if config is None:
        config = str(out / "config.yaml") if checkpoints.saved_steps(out) and (out / "config.yaml").exists() else "tiny"
        say(f"No --config was given, so using {config}.")
    settings = TrainSettings(**config_files.merged(config_files.read_config(config), changes or {}))
    require_installed(settings.data.decoder)
    images = ImageSet(beton, settings.data.image_field, settings.data.label_field)
    if not launch.world_size <= settings.batch_size <= len(images):
        raise UsageError(
            f"The global batch is {settings.batch_size:,}, with {len(images):,} images in {train_file} and "
            f"{launch.world_size} rank(s). Choose a --batch-size between the number of ranks and of images."
        )
    validation = data_files.validation_file(train_file)
    eval_files = (train_file, validation) if validation else None
    make_output_folder(out)
    facts = {
        "data fingerprint": beton.fingerprint,
        "evaluation data": [Beton(file).fingerprint for file in eval_files or ()],
        "--stop-after": stop_after,
        **{key: value for key, value in settings.flat().items() if key != "data.num_workers"},
    }
    launch.run(run_rank, (Job(settings, train_file, eval_files, out, stop_after),), facts, stops_gracefully=True)
    return out
