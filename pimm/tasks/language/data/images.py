"""Loads the images that records name or hold."""

import base64
import os
import unicodedata

from pimm.datasets.sources.decoding import Limits, decode_image
from pimm.tasks.language.encoders.samples import Image
from pimm.utils import fs


class ImageFolder:
    """The folder, on disk or in a bucket, that the names of images start from."""

    def __init__(self, folder: str, limits: Limits) -> None:
        self.folder = folder
        self.limits = limits

    def load(self, image: object) -> Image:
        """From a name, a `data:` URL, or a table's cell."""
        source = path_or_bytes(image)
        if isinstance(source, str) and is_file_name(source):
            return self._load_file(self.find(source))
        if isinstance(source, str) and not source.startswith("data:"):
            raise ValueError(f"the image {source} is not local to image_folder. Put it there, and give its name")
        try:
            data = source if isinstance(source, bytes) else base64.b64decode(source.partition(",")[2])
            return decode_image(data, self.limits)
        except Exception as error:
            raise ValueError(f"image given inline: {error}") from error

    def _load_file(self, path: str) -> Image:
        try:
            if not _is_file(path):
                raise ValueError("there is no such file. Check image_folder")
            self.limits.check_size(fs.file_size(path), "it")
            with fs.open_file(path) as file:
                return decode_image(file.read(), self.limits)
        except Exception as error:
            raise ValueError(f"image {path}: {error}") from error

    def find(self, name: str) -> str:
        """The first spelling of the image's path that exists, or else the plain one."""
        paths = self.spellings(name)
        return next(filter(_is_file, paths), paths[0])

    def spellings(self, name: str) -> list[str]:
        """The image's path, also as Windows and macOS would spell it."""
        name = name.removeprefix("file://")
        others = [unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD")]
        names = dict.fromkeys([name, *(other for other in others if not fs.is_url(other))])
        join = fs.join if fs.is_url(self.folder) else os.path.join
        return [str(join(self.folder, spelling)) for spelling in names]


def is_file_name(image: str) -> bool:
    """A record does not get to choose a host for pimm to contact."""
    return not image.startswith("data:") and "://" not in image.removeprefix("file://")


def path_or_bytes(image: object) -> str | bytes:
    """A table holds an image as dict(bytes=..., path=...), with either."""
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path")
    if not isinstance(image, str | bytes):
        raise ValueError("each image must be given by its path")
    return image


def _is_file(path: str) -> bool:
    return fs.known_file(path) is not None or fs.as_path(path).is_file()
