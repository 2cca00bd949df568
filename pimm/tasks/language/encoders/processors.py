"""Tokenizers and image processors: Hugging Face's by name, and two small ones that need no download."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pimm.tasks.language.encoders.pretrained import from_pretrained
from pimm.tasks.language.encoders.samples import Image
from pimm.utils.errors import ConfigError
from pimm.utils.images import to_rgb
from pimm.utils.registry import Registry

PROCESSORS = Registry("tokenizers and image processors")


def build_processor(value: object, loader: str) -> Any:
    """From `dict(type=..., ...)`, a registered name, or a hub name or folder for `loader`. Objects pass through."""
    if isinstance(value, str | os.PathLike):
        name = os.fspath(value)
        value = dict(type=name) if name in PROCESSORS else dict(type=loader, name=name)
    if isinstance(value, Mapping):
        return PROCESSORS.build(value)
    return value


@PROCESSORS.register_module("AutoTokenizer")
def load_tokenizer(name: str, **options: Any) -> Any:
    """A Hugging Face tokenizer. `options` go to `from_pretrained`."""
    return from_pretrained("AutoTokenizer", name, options)


@PROCESSORS.register_module("AutoImageProcessor")
def load_image_processor(name: str, **options: Any) -> Any:
    """A Hugging Face image processor. `options` go to `from_pretrained`."""
    return from_pretrained("AutoImageProcessor", name, options)


@PROCESSORS.register_module("AutoProcessor")
def load_processor(name: str, **options: Any) -> Any:
    """An image+text model's processor. `options` go to `from_pretrained`, such as `size` for its images."""
    return from_pretrained("AutoProcessor", name, options)


@PROCESSORS.register_module()
class ByteTokenizer:
    """One token for each byte of UTF-8, and three more: padding, start and stop."""

    vocab_size = 259
    pad_token_id = 256
    bos_token_id = 257
    eos_token_id = 258
    eos_token = "</s>"
    chat_template = None
    is_fast = True

    def __call__(self, text: str, add_special_tokens: bool = True, **options: Any) -> dict[str, list[Any]]:
        """`input_ids`, and the characters that each comes from as `offset_mapping`."""
        ids = []
        offsets = []
        if add_special_tokens:
            ids.append(self.bos_token_id)
            offsets.append((0, 0))
        start = 0
        for piece in text.split(self.eos_token):
            if start:
                ids.append(self.eos_token_id)
                offsets.append((start - len(self.eos_token), start))
            ids += piece.encode()
            offsets += [(at, at + 1) for at, character in enumerate(piece, start) for _ in character.encode()]
            start += len(piece) + len(self.eos_token)
        return {"input_ids": ids, "offset_mapping": offsets}

    def decode(self, ids: Iterable[int], **options: Any) -> str:
        """The text of the byte tokens among `ids`."""
        return bytes(int(token) for token in ids if 0 <= token < 256).decode(errors="replace")


@PROCESSORS.register_module()
class TileImageProcessor:
    """Resizes an image to the grid of at most `max_tiles` squares that is nearest its shape, and cuts them out.

    It uses no more tiles than the image has pixels for. Returns (tiles, 3, tile_size, tile_size), row by row.
    """

    def __init__(
        self,
        tile_size: int = 336,
        max_tiles: int = 1,
        mean: float | Sequence[float] = 0.5,
        std: float | Sequence[float] = 0.5,
    ) -> None:
        if tile_size < 1 or max_tiles < 1:
            raise ConfigError(f"tile_size={tile_size} and max_tiles={max_tiles} must be at least 1.")
        if np.size(mean) not in (1, 3) or np.size(std) not in (1, 3) or np.min(std) <= 0:
            raise ConfigError(f"mean={mean} and std={std} must each be one number or three, and std positive.")
        self.tile_size = tile_size
        self.max_tiles = max_tiles
        self.mean = np.array(mean, dtype=np.float32).reshape(-1, 1, 1)
        self.std = np.array(std, dtype=np.float32).reshape(-1, 1, 1)

    def __call__(self, image: Image) -> torch.Tensor:
        rgb = to_rgb(image)
        size = self.tile_size
        columns, rows = self._grid(*rgb.size)
        pixels = np.asarray(rgb.resize((columns * size, rows * size)), dtype=np.float32)
        tiles = pixels.reshape(rows, size, columns, size, 3).transpose(0, 2, 4, 1, 3).reshape(-1, 3, size, size)
        return torch.from_numpy(np.ascontiguousarray((tiles / 255 - self.mean) / self.std))

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows that stretch the image least, and among those the most."""
        most_columns = min(math.ceil(width / self.tile_size), self.max_tiles)
        most_rows = math.ceil(height / self.tile_size)
        grids = [
            (columns, rows)
            for columns in range(1, most_columns + 1)
            for rows in range(1, min(most_rows, self.max_tiles // columns) + 1)
        ]

        def misfit(grid: tuple[int, int]) -> tuple[float, int]:
            columns, rows = grid
            stretch = columns * height / (rows * width)
            return max(stretch, 1 / stretch), -columns * rows

        return min(grids, key=misfit)


def image_tiles(processor: Any, image: Image) -> torch.Tensor:
    """(tiles, C, H, W) from a Hugging Face image processor, or from any function of an RGB PIL image."""
    if processor is None:
        raise ConfigError("A sample has an image, but image_processor=None. Give the encoder an image processor.")
    if hasattr(processor, "preprocess"):
        output = processor.preprocess(to_rgb(image), return_tensors="pt")
    else:
        output = processor(to_rgb(image))
    values = output["pixel_values"] if isinstance(output, Mapping) else getattr(output, "pixel_values", output)
    if isinstance(values, list):
        values = torch.stack([torch.as_tensor(tiles) for tiles in values])
    pixels = torch.as_tensor(values)
    if pixels.ndim < 3:
        raise ConfigError(
            f"image_processor={type(processor).__name__} returned shape {tuple(pixels.shape)}. "
            "Use one that returns tiles of one size, (tiles, C, H, W)."
        )
    return pixels.reshape(-1, *pixels.shape[-3:])
