"""HTML pages that are one file each, with no script and no outside resource."""

import base64
import io
from html import escape

from PIL import Image

from fastload.terminal import printable

_STYLE = """
body{font:15px/1.45 system-ui,sans-serif;max-width:1280px;margin:24px auto;padding:0 16px;color:#212529;background:#fff}
p{overflow-wrap:anywhere}
h1{font-size:22px;margin-bottom:0;overflow-wrap:anywhere}h2{font-size:15px;margin:20px 0 4px}img{max-width:100%}
"""


def as_text(name: object) -> str:
    """A user's name for something, made safe for an element or an attribute."""
    return escape(printable(name))


def as_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88, subsampling=0)
    return buffer.getvalue()


def data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def figure(jpeg: bytes, name: str, caption: str) -> str:
    """The name shows when one points at the picture."""
    image = f'<img src="{data_url(jpeg)}" alt="{as_text(name)}" title="{as_text(name)}">'
    return f"<figure>{image}<figcaption>{as_text(caption)}</figcaption></figure>"


def page(title: str, style: str, body: str, refreshes: bool = False) -> str:
    refresh = '<meta http-equiv="refresh" content="60">' if refreshes else ""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'{refresh}<link rel="icon" href="data:,"><title>{as_text(title)}</title><style>{_STYLE}{style}</style>'
        f"<h1>{as_text(title)}</h1>{body}</html>"
    )
