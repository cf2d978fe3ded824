"""Writing safetensors files."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fastload.files import plain_path


def write_safetensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Raises OSError, as other writing does. The library leaves the GIL to other threads meanwhile."""
    path.touch()
    mode = path.stat().st_mode  # The library makes its files private, whatever the umask.
    try:
        with plain_path(path.parent) as folder:
            save_file(dict(tensors), folder / path.name, metadata)
    except SafetensorError as error:
        raise OSError(None, str(error).rpartition("error: ")[2], str(path)) from None
    path.chmod(mode)
