"""Telling a whole JPEG from one with a part missing. Decoders fill in what is missing, and at most warn."""

import re

import simplejpeg

from fastload.converters.errors import BadImageError

_END = b"\xff\xd9"
_LOST_DATA = re.compile("premature end|bad Huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
# Some cameras leave a few stray bytes after the picture. Many mean that the decoder lost its way and ended early.
_MOST_STRAY_BYTES = 128
_ZEROS_KEPT = 2  # The picture's own data may end in zeros.


def whole(content: bytes) -> bytes:
    """The JPEG, with its end marker if only that was missing. Raises BadImageError if part of the picture is."""
    if (warning := first_warning(content)) is None:
        return content
    body = content.removesuffix(_END)
    end = min(len(body.rstrip(b"\0")) + _ZEROS_KEPT, len(body))
    # An unfinished download ends in zeros, which decode as picture. Without them, the decoder reports missing data.
    if end < len(body) or _END not in content[-_ZEROS_KEPT - len(_END) :]:
        mended = body[:end] + _END
        if (warning := first_warning(mended)) is None:
            return mended
        if not _means_damage(warning):  # A harmless warning hides any later one, so Pillow must find the end itself.
            return content if content.endswith(_END) else body[:end]
    if _means_damage(warning):
        raise BadImageError(f"the JPEG is truncated, or part of it is blank or damaged ({warning})")
    return content


def first_warning(content: bytes) -> str | None:
    """Every coefficient is parsed, which is all that can fail. Only the cheapest picture is made of them."""
    try:
        has_four_bands = simplejpeg.decode_jpeg_header(content)[2] in ("CMYK", "YCCK")
        simplejpeg.decode_jpeg(content, "CMYK" if has_four_bands else "GRAY", min_height=1, min_width=1)
    except (ValueError, KeyError) as error:
        if "Insufficient memory" in str(error):
            raise MemoryError from None
        return str(error)
    return None


def _means_damage(warning: str) -> bool:
    stray = _LEFT_OVER.search(warning)
    return bool(_LOST_DATA.search(warning) or (stray and int(stray[1]) > _MOST_STRAY_BYTES))
