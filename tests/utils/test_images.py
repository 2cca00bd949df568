import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from pimm.datasets.sources.decoding import Limits, decode_image
from pimm.utils.images import to_rgb
from tests.tasks.language.language import image_bytes, picture


def palette(**info):
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 200, 10, 20])
    return image_bytes(image, **info)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (image_bytes(Image.new("L", (2, 2), 90)), (90, 90, 90)),
        (image_bytes(Image.new("1", (2, 2), 1)), (255, 255, 255)),
        (image_bytes(Image.fromarray(np.full((2, 2), 90 * 257, np.uint16))), (90, 90, 90)),
        (image_bytes(Image.new("F", (2, 2), 0.5), "TIFF"), (128, 128, 128)),
        (palette(), (200, 10, 20)),
        (palette(transparency=1), (255, 255, 255)),
        (image_bytes(Image.new("RGBA", (2, 2), (0, 0, 200, 128))), (127, 127, 227)),
        (image_bytes(Image.new("LA", (2, 2), (0, 0))), (255, 255, 255)),
        (image_bytes(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (image_bytes(Image.new("RGB", (2, 2), (1, 2, 3)), "WEBP", lossless=True), (1, 2, 3)),
    ],
    ids=["grey", "bits", "16 bits", "float", "palette", "clear palette", "alpha", "grey alpha", "cmyk", "webp"],
)
def test_every_mode_comes_out_in_its_colour(data, colour):
    image = decode_image(data, Limits())
    assert image.mode == "RGB" and np.abs(np.array(image, dtype=int) - colour).max() <= 1


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF"])
def test_exif_rotation_is_applied_once(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = picture(0, 16, 8)
    plain = np.array(decode_image(image_bytes(stored, format), Limits()))
    upright = decode_image(image_bytes(stored, format, exif=exif), Limits())
    assert np.array_equal(to_rgb(upright), np.rot90(plain, -1))


def test_every_orientation_is_applied_although_another_tag_has_the_wrong_type():
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112], exif[0x010F] = orientation, "make"
        data = image_bytes(picture(0, 16, 8), "JPEG", exif=exif)
        mistyped = data.replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")  # Text, as the resolution.
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert mistyped != data and np.array_equal(to_rgb(decode_image(mistyped, Limits())), expected)


@pytest.mark.parametrize("options", [{}, dict(progressive=True), dict(subsampling=0, comment="a"), dict(keep_rgb=True)])
def test_plain_jpegs_decode_as_pillow_does_whole_or_damaged(options):
    data = image_bytes(picture(0, 21, 13), "JPEG", **options)
    assert np.array_equal(decode_image(data, Limits()), Image.open(io.BytesIO(data)))
    with pytest.raises(ValueError, match="21 x 13, above limits.max_pixels"):
        decode_image(data, Limits(max_pixels=272))
    for size in range(0, len(data) - 20, 7):
        with pytest.raises((OSError, ValueError)):
            decode_image(data[:size], Limits())


def test_tensors_and_arrays_give_the_same_image():
    pixels = np.array(picture(0, 6, 5))
    chw = torch.from_numpy(pixels).permute(2, 0, 1)
    for image in (pixels, pixels / 255, pixels.astype(int), chw, chw / 255, chw.numpy(), torch.from_numpy(pixels)):
        assert np.array_equal(to_rgb(image), pixels)
    with pytest.raises(TypeError, match="not bytes"):
        to_rgb(b"")
