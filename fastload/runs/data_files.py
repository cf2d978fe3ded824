"""Finding the betons that a command means."""

from pathlib import Path

from fastload.errors import FastloadError, UsageError


def converted_sets() -> list[Path]:
    return sorted([*(path.parent for path in Path().glob("betons/*/train.beton")), *Path().glob("betons/*.beton")])


def find_train_file(data: Path | None) -> Path:
    """`data` is a converted folder or a beton; None means the only data set under betons/."""
    if data is None:
        found = converted_sets()
        if not found:
            raise UsageError(
                "There is no data set under betons/. Run `fastload convert FOLDER` first, or name a beton."
            )
        if len(found) > 1:
            raise UsageError(f"There are several data sets. Name one of: {', '.join(map(str, found))}.")
        [data] = found
    if not data.is_dir():
        return data
    if (data / "train.beton").exists():
        return data / "train.beton"
    if others := sorted(data.glob("*.beton")) or sorted(data.glob("*/train.beton")):
        raise FastloadError(f"{data} has no train.beton. Name the file to use, such as {others[0]}.")
    raise FastloadError(f"{data} holds no beton file. Convert it first: fastload convert {data}")


def validation_file(train_file: Path) -> Path | None:
    """The validation split beside it, or failing that the test split."""
    beside = (train_file.with_name(f"{split}.beton") for split in ("val", "test") if train_file.stem == "train")
    return next((path for path in beside if path.exists()), None)


def evaluation_files(data: Path) -> tuple[Path, Path]:
    """The k-NN's bank and its queries."""
    train_file = find_train_file(data.parent if data.name in ("val.beton", "test.beton") else data)
    queries = data if data.name in ("val.beton", "test.beton") else validation_file(train_file)
    if queries is None and train_file.exists():
        raise FastloadError(
            f"{data} has no val.beton or test.beton. Convert it with a val/ folder, or with --val-fraction 0.1."
        )
    return train_file, queries or train_file


def data_name(train_file: Path) -> str:
    return train_file.absolute().parent.name if train_file.stem == "train" else train_file.stem
