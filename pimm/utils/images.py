"""Brings any image to upright 8-bit RGB, and that to sRGB."""

import io
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageCms import ImageCmsTransform

_ORIENTATION = 0x0112
#: What turns a picture upright, by its EXIF orientation.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SIDEWAYS = (5, 6, 7, 8)
_PROFILE = "icc_profile"
#: Pillow's mode for each colour space of ICC.
_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


@dataclass(frozen=True)
class ImageSize:
    """Stands for an image where only its upright size matters, as in planning packs."""

    width: int
    height: int


def upright_size(image: "Image") -> ImageSize:
    """From the header of a PIL image that is not yet decoded."""
    from PIL.Image import Image

    # A TIFF states its size as turned. The base class's method does not decode a PNG in search of late metadata.
    if image.format != "TIFF" and Image.getexif(image).get(_ORIENTATION) in _SIDEWAYS:
        return ImageSize(image.height, image.width)
    return ImageSize(image.width, image.height)


def is_image(value: object) -> bool:
    return isinstance(value, ImageSize) or hasattr(value, "getpixel")


def to_rgb(image: "Image | torch.Tensor | np.ndarray") -> "Image":
    """An RGB PIL image, turned as its EXIF says, with anything transparent over white. The input is not changed.

    Tensors are (C, H, W) and arrays (H, W, C), unless only the other reading fits; both may be (H, W). They hold
    integers within 0 and 255, or floats within 0 and 1.
    """
    from PIL import Image

    if not isinstance(image, Image.Image):
        image = Image.fromarray(_as_bytes(image))
    image = _upright(image)
    if image.mode == "RGB" and "transparency" not in image.info:
        return image
    profile = image.info.get(_PROFILE)
    if image.mode == "CMYK":  # What inks look like depends on the press, which the profile describes.
        return to_srgb(image).convert("RGB")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F" and np.asarray(image).max() <= 2:  # From 0 to 1, which filters and resampling overshoot.
        image = image.point(lambda value: value * 255 + 0.5)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if profile:
        image.info[_PROFILE] = profile
    return image


def to_srgb(image: "Image") -> "Image":
    """The colours that a viewer shows for an RGB or CMYK image with an ICC profile. Any other is returned as it is."""
    profile = image.info.get(_PROFILE)
    transform = _transform_to_srgb(profile, image.mode == "CMYK") if isinstance(profile, bytes) else None
    return image if transform is None else transform.apply(image.convert(transform.input_mode))


@lru_cache(maxsize=16)
def _transform_to_srgb(profile: bytes, is_cmyk: bool) -> "ImageCmsTransform | None":
    """None for sRGB itself, and for a profile that is damaged or not the image's kind, which viewers ignore too."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _PROFILE_MODES.get(source.profile.xcolor_space)
        if mode is None or (mode == "CMYK") != is_cmyk or "sRGB" in (source.profile.profile_description or ""):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None


def _upright(image: "Image") -> "Image":
    """Pillow's `exif_transpose` writes the other tags back, and fails where a camera gave one the wrong type."""
    from PIL.Image import Transpose

    image.load()  # Which is when a TIFF turns itself.
    turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    if turn is None:
        return image
    turned = image.transpose(Transpose[turn])
    turned.info = {key: value for key, value in turned.info.items() if not re.search("exif|xmp", str(key))}
    return turned


def _as_bytes(image: torch.Tensor | np.ndarray) -> np.ndarray:
    """uint8 (H, W, C), or (H, W) for grey."""
    is_tensor = isinstance(image, torch.Tensor)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        raise TypeError(f"An image must be a PIL image, a tensor or an array, not {type(image).__name__}.")
    shape = image.shape
    if image.ndim == 3 and shape[0] <= 4 and (is_tensor or shape[2] > 4):
        image = image.transpose(1, 2, 0)
    if image.ndim not in (2, 3) or (image.ndim == 3 and image.shape[2] > 4) or not image.size:
        raise ValueError(f"An image of shape {shape} is neither (C, H, W), (H, W, C) nor (H, W).")
    if image.dtype != np.uint8:
        image = _scaled_to_bytes(image)
    return image[:, :, 0] if image.shape[2:] == (1,) else image


def _scaled_to_bytes(image: np.ndarray) -> np.ndarray:
    top = 1 if image.dtype.kind in "fb" else 255
    if not (image.min() >= 0 and image.max() <= top):
        raise ValueError(
            f"An image of {image.dtype} has values from {image.min()} to {image.max()}, outside 0 to {top}. "
            "Leave normalising to the image processor."
        )
    return (image * (255 / top)).round().astype(np.uint8)
