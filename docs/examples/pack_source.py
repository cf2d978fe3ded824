"""A source that `fastload convert` recognises: .pack files, which hold labelled images with their splits.

Each image in a pack is one line of JSON, and then the bytes of its file:
{"name": "17.jpg", "label": "owl", "split": "val", "photographer": "ann", "bytes": 5120}

python pack_source.py convert PACKS --out betons/photos
"""

import json
from collections.abc import Iterator

from fastload import FastloadError, cli
from fastload.converters.errors import BadImageError
from fastload.converters.source import Item
from fastload.converters.sources import registry
from fastload.converters.sources.file_source import FileSource


class PackSource(FileSource):
    name = "packs"
    suffixes = (".pack",)

    def samples(self) -> Iterator[Item]:
        for path in self.paths:
            with (self.root / path).open("rb") as file:
                while line := file.readline():
                    try:
                        head = json.loads(line)
                    except ValueError:
                        raise FastloadError(f"{self.root / path} is damaged. Download it again.") from None
                    yield Item(
                        name=f"{path}/{head['name']}",
                        label=head.get("label"),
                        size=head["bytes"],
                        key=(path, file.tell()),
                        group=head.get("photographer"),  # --val-fraction keeps one photographer's images together.
                        split=head.get("split"),
                    )
                    file.seek(file.tell() + head["bytes"])

    def read(self, item: Item) -> bytes:
        path, offset = item.key
        with (self.root / path).open("rb") as file:  # Several threads read at once, so each opens the file itself.
            file.seek(offset)
            content = file.read(item.size)
        if len(content) < item.size:
            raise BadImageError("its pack ends early")
        return content


if __name__ == "__main__":
    registry.SOURCES.insert(0, PackSource)  # A source that is built in is listed in registry.py instead.
    cli.main()
