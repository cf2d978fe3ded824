"""Images that are files of their own: a folder of them, or just one."""

from fastload.converters.file_types import is_image_name, is_nifti_name, is_video_name
from fastload.converters.source import Details, Item
from fastload.converters.sources.archive_reader import is_archive_name
from fastload.converters.sources.file_source import Files, FileSource


class FolderSource(FileSource):
    name, is_tree = "a folder", True

    @classmethod
    def find(cls, files: Files) -> list[str]:
        return ["."] if files.folder else []

    def samples(self) -> list[Item]:
        assert self.files.folder
        self._folder = self.files.folder
        self.details = Details(folder=self.root, overlooked=self._folder.overlooked)
        return self.files.images

    def read(self, item: Item) -> bytes:
        return self._folder.read(item)

    def other_files(self) -> list[Item]:
        """The labels of ImageNet's validation images lie inside its devkit."""
        others, members = self.files.others, self.files.archives.members
        devkits = [self.root / item.name for item in others if "devkit" in item.name and is_archive_name(item.name)]
        return others + [item for devkit in devkits for item, _ in members(devkit)]

    def stamp(self) -> str:
        return self._folder.stamp


class SingleImageSource(FileSource):
    name, is_tree = "one image", True

    @classmethod
    def find(cls, files: Files) -> list[str]:
        name = files.path.name
        return [name] if files.reading.takes_any_file or is_image_name(name) or is_nifti_name(name) else []

    def samples(self) -> list[Item]:
        self.name = "one video" if is_video_name(self.files.path.name) else self.name
        self.details = Details(folder=self.root)
        return self.files.others

    def read(self, item: Item) -> bytes:
        return self.files.path.read_bytes()
