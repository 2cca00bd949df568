"""Datasets of videos and of images, each with its prompt."""

import logging
import os
import random
import unicodedata
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pimm.datasets.builder import DATASETS
from pimm.datasets.compose import Compose
from pimm.datasets.sources.decoding import IMAGE_EXTENSIONS, Limits, decode_image
from pimm.tasks.diffusion.data.clips import read_clip
from pimm.tasks.diffusion.data.encodings import EncodingCache
from pimm.tasks.diffusion.data.items import Item, Kind, LooseFile, find_items
from pimm.utils import fs
from pimm.utils.errors import ConfigError, import_extra

logger = logging.getLogger("pimm")

_VIDEO_SUFFIXES = ".3gp .asf .avi .flv .gif .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .webm .wmv .y4m"
_PIXELS_VERSION = 1  # Part of the key of cached latents. Raise it when the same settings come to give other pixels.


class CaptionedFiles(Dataset[dict[str, Any]]):
    """The base of `VideoFiles` and `ImageFiles`.

    `path` is a folder, a CSV or JSON Lines list, or tar shards. `start_index` and `end_index` slice its files, and
    `caption` serves those that have none. `cache` names what the model's frozen encoders compute once: "text",
    "latents" or both.
    """

    kind: Kind
    #: The attributes that must be set once the model has been asked.
    sizes: Sequence[str] = ("height", "width")
    samples_per_file = 1

    def __init__(
        self,
        path: Any,
        height: int | None = None,
        width: int | None = None,
        start_index: int = 0,
        end_index: int | None = None,
        caption: str | None = None,
        file_key: str | None = None,
        caption_key: str | None = None,
        transform: Any = None,
        cache: Any = (),
    ) -> None:
        _check_counts(height=height, width=width)
        self.height, self.width, self.caption, self.transform = height, width, caption, Compose(transform)
        self.cached_kinds = [cache] if isinstance(cache, str) else cache or []
        if not isinstance(self.cached_kinds, list | tuple) or set(self.cached_kinds) - {"text", "latents"}:
            raise ConfigError(f"cache={cache!r} must be a list of 'text', 'latents' or both.")
        if "latents" in self.cached_kinds and self.transform.transforms:
            raise ConfigError("cache: latents are computed once, which would freeze the transform. Cache only 'text'.")
        self._caches: dict[str, EncodingCache] = {}
        self.items = self._find(path, file_key, caption_key)
        self.numbers = range(len(self.items))[start_index:end_index]
        if not self.numbers:
            raise ConfigError(
                f"start_index={start_index} and end_index={end_index} leave none of the {len(self.items)} "
                f"{self.kind.name}s in {path}."
            )
        self._check_captions()

    def _find(self, path: Any, file_key: str | None, caption_key: str | None) -> Sequence[Item]:
        return find_items(path, self.kind, file_key, caption_key)

    def _check_captions(self) -> None:
        if not isinstance(self.items[0], LooseFile):
            return  # A shard's captions are known only when they are read.
        chosen: list[Any] = [self.items[number] for number in self.numbers]
        lonely = [item.name for item in chosen if item.text is None and item.text_file is None]
        if lonely and self.caption is None:
            others = f" {len(lonely) - 1} more {self.kind.name}s lack theirs." if len(lonely) > 1 else ""
            raise ConfigError(
                f"{lonely[0]} has no prompt: write it in {fs.as_path(lonely[0]).stem}.txt beside it, or in a list's "
                f"caption column. Or set caption='...' for all that have none.{others}"
            )
        if lonely:
            logger.info(f"{len(lonely)} of {len(chosen)} {self.kind.name}s have no caption, and get {self.caption!r}.")

    def bind_run(self, cfg: Any, model: Any) -> None:
        """Take the sizes that were left out from the model, and fill the caches."""
        if self.height is None or self.width is None:
            height, width = _stated(model, "get_video_height_width") or (None, None)
            self.height, self.width = self.height or height, self.width or width
        self._settings()
        for kind in self.cached_kinds if model is not None else ():
            encoders = getattr(model, "encoders", None)
            if kind not in getattr(encoders, "kinds", ()):
                raise ConfigError(f"cache: this {type(model).__name__} has no frozen encoder of {kind}. Remove it.")
            key_of, input_of = (self._prompt, self._prompt) if kind == "text" else (self._latents_key, self._pixels)
            self._caches[kind] = EncodingCache(encoders, kind)
            self._caches[kind].fill(encoders, len(self.numbers) if kind == "text" else len(self), key_of, input_of)

    def __len__(self) -> int:
        return len(self.numbers) * self.samples_per_file

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        if (latents := self._caches.get("latents")) is None:
            sample: dict[str, Any] = {self.kind.name: self._pixels(index)}
        else:
            if not latents.has(key := self._latents_key(index)):
                self._pixels(index)  # A file that could not be encoded says why.
            sample = latents.read(key, self.sample_id(index))
        sample = self.transform(sample | {"prompt": self._prompt(index)})
        if "text" in self._caches:
            sample["text_embeddings"] = self._caches["text"].read(sample["prompt"], self.sample_id(index))
        return sample

    def preview(self, index: int) -> dict[str, Tensor]:
        """The pixels that cached latents stand for."""
        return {self.kind.name: self._pixels(index)}

    def sample_id(self, index: int) -> str:
        """The file, or `<shard>/<key>`."""
        return self._item(index).name

    def remote_spans(self, index: int) -> list[fs.Span]:
        return [] if "latents" in self._caches else self._item(index).remote_spans()

    def _item(self, index: int) -> Item:
        return self.items[self.numbers[index % len(self.numbers)]]

    def _prompt(self, index: int) -> str:
        item = self._item(index)
        prompt = "\n".join(line.strip() for line in (item.caption() or "").splitlines() if line.strip())
        if not prompt and self.caption is None:
            place = getattr(item, "text_file", None) or f"The caption of {item.name}"
            raise ValueError(f"{place} is empty, and must hold the prompt. Or set caption='...' for such files.")
        return unicodedata.normalize("NFC", prompt or self.caption or "")

    def _settings(self) -> dict[str, Any]:
        """All the settings that the pixels depend on."""
        if missing := [name for name in self.sizes if getattr(self, name) is None]:
            raise ConfigError(f"{type(self).__name__} needs {', '.join(missing)}, which no model has stated.")
        return {"height": self.height, "width": self.width}

    def _latents_key(self, index: int) -> Any:
        item, part = self._item(index), (index // len(self.numbers), self.samples_per_file)
        return _PIXELS_VERSION, item.name, item.stamp(), part, self._settings()

    def _pixels(self, index: int) -> Tensor:
        raise NotImplementedError


@DATASETS.register_module()
class ImageFiles(CaptionedFiles):
    """Gives uint8 `image` (3, H, W) and `prompt`. Images are turned upright, scaled to cover the size and cropped."""

    kind = Kind("image", tuple(f".{extension}" for extension in sorted(IMAGE_EXTENSIONS)))

    def _pixels(self, index: int) -> Tensor:
        from PIL import Image, ImageOps

        item, size = self._item(index), self._settings()
        with item.open() as file:
            image = decode_image(file.read(), Limits())
        fitted = ImageOps.fit(image, (size["width"], size["height"]), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.asarray(fitted).transpose(2, 0, 1).copy())


@DATASETS.register_module()
class VideoFiles(CaptionedFiles):
    """Gives uint8 `video` (3, T, H, W) and `prompt`: clips of every `stride`-th frame, or of the frames at `fps`.

    A pass takes `clips_per_video` from each file. Each starts at random or, without `random_start`, they are spread
    evenly from the first frame to the last. Sizes that are left out are taken from the model.
    """

    kind = Kind("video", tuple(_VIDEO_SUFFIXES.split()))
    sizes = ("height", "width", "num_video_frames")

    def __init__(
        self,
        path: Any,
        height: int | None = None,
        width: int | None = None,
        num_video_frames: int | None = None,
        stride: int = 1,
        fps: float | None = None,
        random_start: bool = True,
        clips_per_video: int = 1,
        **options: Any,
    ) -> None:
        import_extra("av", "video")
        _check_counts(num_video_frames=num_video_frames, stride=stride, clips_per_video=clips_per_video)
        if fps is not None and (fps <= 0 or stride > 1):
            raise ConfigError(f"fps={fps} must be above 0, and takes the place of stride={stride}.")
        super().__init__(path, height, width, **options)
        if random_start and "latents" in self.cached_kinds:
            raise ConfigError(
                "cache: latents are computed once, so their clips cannot start at random. Set random_start=False, "
                "with clips_per_video for more than one clip of each file, or cache only 'text'."
            )
        self.num_video_frames, self.stride, self.fps = num_video_frames, stride, fps
        self.random_start, self.samples_per_file = random_start, clips_per_video

    def bind_run(self, cfg: Any, model: Any) -> None:
        self.num_video_frames = self.num_video_frames or _pixel_frames(model)
        super().bind_run(cfg, model)

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"frames": self.num_video_frames, "stride": self.stride, "fps": self.fps}

    def _pixels(self, index: int) -> Tensor:
        item, spread = self._item(index), index // len(self.numbers) / max(self.samples_per_file - 1, 1)
        place = random.random() if self.random_start else spread  # The loader seeds it from the sample's position.
        is_local = isinstance(item, LooseFile) and not fs.is_url(item.name)
        with nullcontext() if is_local else item.open() as file:
            return torch.from_numpy(read_clip(item.name, **self._settings(), place=place, file=file))


@DATASETS.register_module()
class PromptVideoItemDataset(VideoFiles):
    """`VideoFiles` under Cosmos's name and order of arguments. A clip is a file's first frames, unless `random_start`.

    A folder that holds videos itself is read without its subfolders.
    """

    def __init__(
        self,
        path: Any,
        height: int | None = None,
        width: int | None = None,
        num_video_frames: int | None = None,
        start_index: int = 0,
        end_index: int | None = None,
        random_start: bool = False,
        **options: Any,
    ) -> None:
        options |= {"start_index": start_index, "end_index": end_index, "random_start": random_start}
        super().__init__(path, height, width, num_video_frames, **options)

    def _find(self, path: Any, file_key: str | None, caption_key: str | None) -> Sequence[Item]:
        items = super()._find(path, file_key, caption_key)
        if not isinstance(items, list):
            return items
        own = [item for item in items if os.path.dirname(item.name) == fs.absolute(path)]
        if 0 < len(own) < len(items):
            logger.info(
                f"{len(items) - len(own)} videos in the subfolders of {path} are left out. VideoFiles reads all."
            )
        return own or items


def _check_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        if value is not None and value < 1:
            raise ConfigError(f"{name}={value} must be at least 1.")


def _stated(model: Any, method: str) -> Any:
    return getattr(model, method)() if hasattr(model, method) else None


def _pixel_frames(model: Any) -> int | None:
    """From `get_num_video_frames()` or, as NVIDIA Cosmos has it, from the latent frames through the tokenizer."""
    if (frames := _stated(model, "get_num_video_frames")) is not None:
        return frames
    latent, tokenizer = _stated(model, "get_num_video_latent_frames"), getattr(model, "tokenizer", None)
    return latent if latent is None or tokenizer is None else tokenizer.get_pixel_num_frames(latent)
