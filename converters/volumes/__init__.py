"""`--slices`: DICOM series, NIfTI files and microscope stacks as 2-D samples."""
