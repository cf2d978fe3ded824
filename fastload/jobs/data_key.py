"""The key by which the nodes of a job know each other if there is no FASTLOAD_SECRET."""

import copy
import hashlib
import zlib

import numpy as np
from torch import Tensor

from fastload.data.data_set import DataSet
from fastload.data.possession import private_digest
from fastload.loader.batch import map_tensors
from fastload.loader.pipeline.requests import Request
from fastload.training.data.indexed import FINGERPRINTED_SAMPLES, IndexedData
from fastload.training.data.samples import Data

_VALUES_OF_A_TENSOR = 4096
_FEWEST_BYTES = 256  # Samples that compress to less, such as bare indices or labels, could be guessed.


def data_key(data: Data) -> bytes | None:
    """It is equal only for equal data, and cannot be derived from anything that is shown or saved.

    It is None for a method's own data set whose samples are not fit for that.
    """
    private = private_digest(data) if isinstance(data, DataSet) else _digest_of_own(data)
    return private and private + data.fingerprint.encode()


def _digest_of_own(data: IndexedData) -> bytes | None:
    """Samples that differ from one reading to the next would differ between the nodes too."""
    values = _some_values(data)
    # One pass of zlib leaves a long run of equal values at a thousandth of its length.
    if len(zlib.compress(zlib.compress(values))) < _FEWEST_BYTES or values != _some_values(data):
        return None
    # Without the prefix, this could be the very hash that serves as the fingerprint.
    return hashlib.sha256(b"key of a job" + values).digest()


def _some_values(data: IndexedData) -> bytes:
    """Real numbers count in 16 bits, since CPUs may round them differently."""
    unseeded, values = copy.copy(data), bytearray()
    unseeded.seed = 0  # Nodes that differ only in a setting are to be told which.

    def add(tensor: Tensor) -> Tensor:
        some = tensor.detach().flatten()[:: tensor.numel() // _VALUES_OF_A_TENSOR + 1]
        values.extend((some.bfloat16().float() if some.is_floating_point() else some).numpy().tobytes())
        return tensor

    for index in range(0, len(data), max(len(data) // FINGERPRINTED_SAMPLES, 1)):
        map_tensors(add, unseeded[Request(0, np.array([index]))])
    return bytes(values)
