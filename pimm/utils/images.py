"""Brings any image to upright 8-bit RGB."""

import io
import re
from typing import Any

import numpy as np
import torch

_ORIENTATION = 0x0112
_TURNS = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
)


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
    elif image.mode == "F" and image.getextrema()[1] <= 1:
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
