"""`--every`: the frames of videos, through PyAV. Only `options` may be imported without that library."""
