"""Brings any image to upright 8-bit RGB."""

import io
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_ORIENTATION = 0x0112
_TURNS = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
)


@dataclass(frozen=True)
class ImageSize:
    """Stands for an image where only its upright size matters, as in planning packs."""

    width: int
    height: int


def upright_size(image: Any) -> ImageSize:
    """From the header of a PIL image that is not yet decoded."""
    from PIL import Image

    # A TIFF states its size as turned. The base class's method does not decode a PNG in search of late metadata.
    is_turned = image.format != "TIFF" and Image.Image.getexif(image).get(_ORIENTATION) in (5, 6, 7, 8)
    return ImageSize(*image.size[:: -1 if is_turned else 1])


def is_image(value: Any) -> bool:
    return isinstance(value, ImageSize) or hasattr(value, "getpixel")


def to_rgb(image: Any) -> Any:
    """An RGB PIL image, turned as its EXIF says, with anything transparent over white. The input is not changed.

    Tensors are (C, H, W) and arrays (H, W, C), unless only the other reading fits; both may be (H, W). They hold
    integers within 0 and 255, or floats within 0 and 1.
    """
    from PIL import Image

    if not isinstance(image, Image.Image):
        image = Image.fromarray(_as_bytes(image))
    image.load()  # Which is when a TIFF turns itself.
    # Pillow's `exif_transpose` writes the other tags back, and fails where a camera gave one of them the wrong type.
    if turn := _TURNS.get(image.getexif().get(_ORIENTATION, 1)):
        image = image.transpose(Image.Transpose[turn])
        image.info = {key: value for key, value in image.info.items() if not re.search("exif|xmp", str(key))}
    if image.mode == "RGB" and "transparency" not in image.info:
        return image
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F" and image.getextrema()[1] <= 2:  # From 0 to 1, which filters and resampling overshoot.
        image = image.point(lambda value: value * 255 + 0.5)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _through_profile(image: Any) -> Any:
    """What inks look like depends on the press, which the embedded profile describes."""
    from PIL import ImageCms

    try:
        inks = io.BytesIO(image.info["icc_profile"])
        return ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except ImageCms.PyCMSError:
        return image


def _as_bytes(image: Any) -> np.ndarray:
    is_tensor = isinstance(image, torch.Tensor)
    if is_tensor:
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        raise TypeError(f"An image must be a PIL image, a tensor or an array, not {type(image).__name__}.")
    shape = image.shape
    if image.ndim == 3 and shape[0] <= 4 and (is_tensor or shape[2] > 4):
        image = image.transpose(1, 2, 0)
    if image.ndim not in (2, 3) or (image.ndim == 3 and image.shape[2] > 4) or not image.size:
        raise ValueError(f"An image of shape {shape} is neither (C, H, W), (H, W, C) nor (H, W).")
    if image.dtype != np.uint8:
        top = 1 if image.dtype.kind in "fb" else 255
        if not (image.min() >= 0 and image.max() <= top):
            raise ValueError(
                f"An image of {image.dtype} has values from {image.min()} to {image.max()}, outside 0 to {top}. "
                "Leave normalising to the image processor."
            )
        image = (image * (255 / top)).round().astype(np.uint8)
    return image[:, :, 0] if image.shape[2:] == (1,) else image
