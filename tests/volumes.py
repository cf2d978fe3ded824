"""One made-up anatomy, saved as scanners and tools save it. Its array is (z, y, x) in DICOM's space."""

import gzip

import numpy as np

from tests.rasters import dicom


def anatomy(shape=(6, 8, 10), seed=0):
    return np.random.default_rng(seed).integers(0, 3000, shape).astype(np.int16)


def stored_as(values, order=(0, 1, 2), flips=(), spacing=(1, 1, 1), rotation=None):
    """Gives the array with other axes, the step along each of those, and its first voxel's position."""
    steps, origin = np.diag(spacing)[:, ::-1].astype(float), np.array([-5.0, 7.0, 30.0])
    steps = steps if rotation is None else steps @ rotation.T
    for axis in flips:
        origin = origin + steps[axis] * (values.shape[axis] - 1)
        values, steps[axis] = np.flip(values, axis), -steps[axis]
    return values.transpose(order), steps[list(order)], origin


def nifti(values, steps, origin, version=1, packed=True, byte_order="<", **fields):
    import nibabel

    affine = np.eye(4)
    affine[:3] = np.column_stack([*steps, origin]) * [[-1], [-1], [1]]
    kind = nibabel.Nifti1Header if version == 1 else nibabel.Nifti2Header
    header = kind(endianness=byte_order)
    header.set_data_dtype(values.dtype)
    header.set_data_shape(values.shape)
    header.set_sform(affine, 1)
    header.set_qform(affine, 1)
    for name, value in {"vox_offset": kind.single_vox_offset, **fields}.items():
        header[name] = value
    content = header.binaryblock + bytes(4) + values.astype(header.get_data_dtype()).tobytes("F")
    return gzip.compress(content, 1, mtime=0) if packed else content


def _decimals(numbers):
    return [f"{number:.6f}" for number in numbers]


def _plane(steps):
    spacing = np.linalg.norm(steps, axis=1)
    return {
        "ImageOrientationPatient": _decimals([*steps[2] / spacing[2], *steps[1] / spacing[1]]),
        "PixelSpacing": _decimals(spacing[1:]),
    }


def _common(attributes):
    usual = {"SOPClassUID": "1.2.840.10008.5.1.4.1.1.2", "Modality": "CT", "SeriesInstanceUID": "1.2.3"}
    return usual | {"PatientID": "ID-4711", "PatientName": "Roe^Jane", "StudyInstanceUID": "1.2"} | attributes


def series(values, steps, origin, prefix="IM", each=lambda index: {}, **attributes):
    """The files by their names, which like their InstanceNumbers say nothing of the order."""
    numbers = np.random.default_rng(1).permutation(len(values))
    return {
        f"{prefix}{number}": dicom(
            np.ascontiguousarray(values[index]),
            **_common(attributes),
            **_plane(steps),
            **each(index),
            InstanceNumber=int(number),
            ImagePositionPatient=_decimals(origin + index * steps[0]),
        )
        for index, number in enumerate(numbers)
    }


def _group(**sequences):
    import pydicom

    group = pydicom.Dataset()
    for name, attributes in sequences.items():
        inner = pydicom.Dataset()
        inner.update(attributes)
        setattr(group, name, [inner])
    return group


def enhanced(times, steps, origin, slope=lambda index: 1, **attributes):
    """One file of (time, slice, row, column), whose frames are shuffled."""
    places = np.random.default_rng(2).permutation(list(np.ndindex(times.shape[:2]))).tolist()
    orientation, spacing = (dict([pair]) for pair in _plane(steps).items())
    per_frame = [
        _group(
            PlanePositionSequence={"ImagePositionPatient": _decimals(origin + index * steps[0])},
            FrameContentSequence={"TemporalPositionIndex": time + 1},
            PixelValueTransformationSequence={"RescaleSlope": slope(index), "RescaleIntercept": 0},
        )
        for time, index in places
    ]
    return dicom(
        np.stack([times[time, index] for time, index in places]),
        **_common({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.2.1"} | attributes),
        SharedFunctionalGroupsSequence=[_group(PlaneOrientationSequence=orientation, PixelMeasuresSequence=spacing)],
        PerFrameFunctionalGroupsSequence=per_frame,
    )


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
