"""Reads an image file, as a viewer would show it, at a given size."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps

from pimm.datasets.sources.decoding import Limits, decode_image, image_sizes_only
from pimm.tasks.diffusion.data.items import Item
from pimm.utils.errors import BadFileError, raise_storage_error
from pimm.utils.images import ImageSize, to_srgb

_HEADER_BYTES = 2**17


def read_picture(item: Item, height: int, width: int) -> np.ndarray:
    """The image as uint8 sRGB (3, H, W): upright, scaled to cover the size, and cropped in the centre."""
    with _blaming(item), item.open() as file:
        image = decode_image(file.read(), Limits())
    fitted = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.asarray(to_srgb(fitted)).transpose(2, 0, 1).copy()


def read_picture_size(item: Item) -> ImageSize:
    """The upright size. Most formats state it in their first bytes."""
    with _blaming(item), item.open() as file, image_sizes_only():
        head = file.read(_HEADER_BYTES)
        with suppress(OSError, ValueError, SyntaxError):
            return decode_image(head, Limits())
        return decode_image(head + file.read(), Limits())


@contextmanager
def _blaming(item: Item) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise BadFileError(f"{item.name} does not exist.", item.name) from error
    except (OSError, ValueError, SyntaxError) as error:  # Pillow raises the last for a broken PNG file.
        raise_storage_error(error)
        raise BadFileError(f"{item.name} is damaged or is not an image: {error}.", item.name) from error
