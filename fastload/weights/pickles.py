"""Taking the tensors out of a file of torch.save that holds other objects too, without running any code.

Nothing that the file names is imported or called. Tensors are built here from their bytes, and every other class or
function is replaced by a stand-in that does nothing. So there is no list of harmless objects to keep.
"""

import io
import pickle
import zipfile
from typing import Any, BinaryIO, Self

import torch
from torch import Tensor

_STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "UntypedStorage": torch.uint8,  # Tensors of newer types lie in these. They are left out, but their bytes count.
}
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C


class _StandIn(dict[Any, Any]):
    """Takes the place of any object. It keeps only items, since the object may be a kind of dict that holds weights."""

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return super().__new__(cls)

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = __setstate__ = __call__ = append = extend = add = _ignore
    __hash__ = object.__hash__  # type: ignore[assignment]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, file_bytes: int) -> None:
        super().__init__(file, encoding="latin1")
        self._room = file_bytes
        self.storages: dict[str, Tensor] = {}  # They are left empty, since their bytes come after the pickle.
        self.skipped: list[str] = []

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda", "torch.storage") and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return self._tensor
        if module == "torch._utils" and name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return self._parameter
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return self._tensor_with_attributes
        if (module, name) != ("collections", "OrderedDict"):
            self.skipped.append(f"{module}.{name}")
        return _StandIn

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "storage" or not isinstance(reference[1], torch.dtype):
            return _StandIn  # The legacy format names the classes of modules in this way too.
        _, dtype, key, _, length, *_ = reference
        if key not in self.storages:
            self._room -= length * dtype.itemsize
            if self._room < 0:
                raise ValueError("it names more values than it holds")
            self.storages[key] = torch.empty(length, dtype=dtype, device="cpu")
        return self.storages[key]

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *_: Any) -> Any:
        return storage.as_strided(shape, strides, offset) if isinstance(storage, Tensor) else _StandIn()

    def _parameter(self, tensor: Any, *_: Any) -> Any:
        return tensor

    def _tensor_with_attributes(self, build: Any, _: Any, arguments: Any, __: Any) -> Any:
        return self._tensor(*arguments) if build == self._tensor else _StandIn()


def load(file: BinaryIO) -> tuple[Any, list[str]]:
    """Returns what the file holds, and the names of the classes and functions that were left out."""
    file_bytes = file.seek(0, io.SEEK_END)
    file.seek(0)
    is_archive = file.read(4) == b"PK\x03\x04"
    file.seek(0)
    return _from_archive(file) if is_archive else _from_legacy_format(file, file_bytes)


def _from_archive(file: BinaryIO) -> tuple[Any, list[str]]:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        folder = names[0].partition("/")[0]
        if f"{folder}/byteorder" in names and archive.read(f"{folder}/byteorder") != b"little":
            raise ValueError("it is from a big-endian machine")
        all_bytes = sum(member.file_size for member in archive.infolist())
        unpickler = _Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl")), all_bytes)
        state = unpickler.load()
        for key, storage in unpickler.storages.items():
            with archive.open(f"{folder}/data/{key}") as member:
                _fill(storage, member)
    return state, unpickler.skipped


def _from_legacy_format(file: BinaryIO, file_bytes: int) -> tuple[Any, list[str]]:
    """Before torch 1.6, a file was five pickles, and then each storage's length and bytes."""
    magic_number, _version, _machine = (_Unpickler(file, 0).load() for _ in range(3))
    if magic_number != _LEGACY_MAGIC_NUMBER:
        raise ValueError("torch.save did not write it")
    unpickler = _Unpickler(file, file_bytes)
    state, keys = unpickler.load(), _Unpickler(file, 0).load()
    if set(keys) != unpickler.storages.keys():
        raise ValueError("it has tensors of a type that fastload does not read")
    for key in keys:
        file.read(8)
        _fill(unpickler.storages[key], file)
    return state, unpickler.skipped


def _fill(storage: Tensor, source: Any) -> None:
    if len(storage) and source.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
        raise ValueError("it is cut short")
