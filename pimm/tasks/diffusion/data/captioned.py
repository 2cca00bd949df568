"""The base of the datasets of videos and of images, each with its prompt."""

import logging
import random
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from pimm.config import Config
from pimm.tasks.diffusion.data.buckets import ClipShape, check_buckets
from pimm.tasks.diffusion.data.clips import read_clip
from pimm.tasks.diffusion.data.encodings import EncodingCache
from pimm.tasks.diffusion.data.finding import FileFinder
from pimm.tasks.diffusion.data.items import Item, Kind, LooseFile, ShardMembers
from pimm.tasks.diffusion.data.pictures import read_picture
from pimm.tasks.diffusion.data.plan import ClipSettings, FilePlan
from pimm.tasks.diffusion.data.splits import numbers_in_split
from pimm.tasks.diffusion.data.transforms import picture_transforms
from pimm.tasks.diffusion.models.encoders import FrozenEncoders
from pimm.tasks.diffusion.models.protocol import CLIP_RECORD, ClipRules, clip_rules_of
from pimm.utils import fs
from pimm.utils.errors import BadFileError, ConfigError, raise_storage_error, some
from pimm.utils.records import remember

logger = logging.getLogger("pimm")

_PIXELS_VERSION = 2  # Part of the key of cached latents. Raise it when the same settings come to give other pixels.


class CaptionedFiles(Dataset[dict[str, Any]]):
    """The base of `VideoFiles` and `ImageFiles`, whose docstrings have the arguments."""

    kind: Kind
    num_video_frames: int | None = 1
    stride = 1
    fps: float | None = None
    random_start = False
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
        transform: Sequence[Any] | None = None,
        cache: Sequence[str] | str | None = (),
        buckets: bool | Sequence[Sequence[int]] = False,
        split: str | None = None,
        holdout: float = 0.1,
    ) -> None:
        check_counts(height=height, width=width)
        check_buckets(buckets, most_numbers=2 if self.kind.name == "image" else 3)
        self.height = height
        self.width = width
        self.caption = caption
        self.buckets = buckets
        self.split = split
        self.transform = picture_transforms(transform)
        self.cached_kinds = _cached_kinds(cache)
        if "latents" in self.cached_kinds and self.transform.transforms:
            raise ConfigError("cache: latents are computed once, which would freeze the transform. Cache only 'text'.")
        self.rules = ClipRules()
        self._caches: dict[str, EncodingCache] = {}
        self.items = self._find(FileFinder(self.kind, file_key, caption_key, allows_no_captions=caption != ""), path)
        in_split = numbers_in_split(self.items, _root_of(path), split, holdout)
        if not in_split:
            raise ConfigError(f"{path} has no {self.kind.name}s for split={split!r}, with holdout={holdout}.")
        #: The places in `items` of this dataset's files.
        self.numbers = in_split[start_index:end_index]
        if not self.numbers:
            raise ConfigError(
                f"start_index={start_index} and end_index={end_index} leave none of the {len(in_split)} "
                f"{self.kind.name}s in {path}."
            )
        self._check_captions()

    def _find(self, finder: FileFinder, path: Any) -> Sequence[Item]:
        return finder.find(path)

    def _check_captions(self) -> None:
        if isinstance(self.items, ShardMembers):
            return  # A shard's captions are known only when they are read.
        files = self._files()
        lonely = [item.name for item in files if item.text_file is None]
        if lonely and self.caption is None:
            others = f" {len(lonely) - 1} more {self.kind.name}s lack theirs." if len(lonely) > 1 else ""
            raise ConfigError(
                f"{lonely[0]} has no prompt: write it in {fs.as_path(lonely[0]).stem}.txt beside it, or in a list's "
                f"caption column. Or set caption='...' for all that have none.{others}"
            )
        if lonely:
            count = f"{len(lonely)} of {len(files)} {self.kind.name}s"
            logger.info(f"{count} have no caption, and get {self.caption!r}: {some(lonely)}.")

    # Before training.

    def bind_run(self, cfg: Config | None, model: nn.Module | None) -> None:
        """Take the sizes that were left out from the model, check the files' headers, and fill the caches."""
        self._take_sizes(model)
        self.rules = clip_rules_of(model)
        vars(self).pop("plan", None)
        for shape in self._settings().shapes_to_check():
            if problem := self.rules.problem_with(*shape):
                raise ConfigError(f"the model {problem}")
        remember(CLIP_RECORD, lambda: {**self.full_shape._asdict(), "fps": self.fps, "buckets": self.buckets})
        self._check_files(allowed=cfg.data.get("max_bad_samples", 0) if cfg else 0)
        encoders = getattr(model, "encoders", None)
        if isinstance(encoders, FrozenEncoders) and (self.plan.headers or self.cached_kinds):
            self._report_cut_captions(encoders)
        if model is not None:
            self._fill_caches(model, encoders)

    def _take_sizes(self, model: object) -> None:
        if self.height is None or self.width is None:
            height, width = stated(model, "get_video_height_width") or (None, None)
            self.height = self.height or height
            self.width = self.width or width

    def _settings(self) -> ClipSettings:
        """A list of buckets stands in for the sizes that are not set."""
        sizes = {"num_video_frames": self.num_video_frames, "height": self.height, "width": self.width}
        if isinstance(self.buckets, list | tuple):
            *frames, sizes["height"], sizes["width"] = self.buckets[0]
            if all(len(shape) == 3 for shape in self.buckets):
                sizes["num_video_frames"] = frames[0]
        if missing := [name for name in ("height", "width", "num_video_frames") if sizes[name] is None]:
            raise ConfigError(f"{type(self).__name__} needs {', '.join(missing)}, which no model has stated.")
        full = ClipShape(*(size or 1 for size in sizes.values()))
        return ClipSettings(full, self.stride, self.fps, self.buckets)

    @property
    def full_shape(self) -> ClipShape:
        """The shape that the config asks for. With buckets, a file's may differ."""
        return self._settings().full

    @cached_property
    def plan(self) -> FilePlan:
        """Remote files and shards are read ahead of training only if buckets need their sizes."""
        is_local = not isinstance(self.items, ShardMembers) and not fs.is_url(self.items[0].name)
        files = self._files() if self.buckets or is_local else []
        return FilePlan(files, self.kind, self._settings(), self.rules)

    def _check_files(self, allowed: int) -> None:
        problems = self.plan.problems
        if len(problems) > allowed:
            raise ConfigError(
                f"{len(problems)} of {len(self.numbers)} files cannot be used. Mend or remove them, or set "
                f"data.max_bad_samples={len(problems)} to go on without them.\n" + "\n".join([*problems.values()][:20])
            )
        if problems and self.split == "val":
            logger.warning(f"{len(problems)} held-out files are left out. {some(list(problems.values()))}")
            self.numbers = [number for place, number in enumerate(self.numbers) if place not in problems]
            del self.plan
        if not self.numbers:
            raise ConfigError("none of the held-out files can be used. Mend or remove them.")
        for note in self.plan.cut_off_notes:
            logger.warning(note)
        if self.buckets:
            counts = Counter(shape for place, shape in enumerate(self.plan.shapes) if place not in self.plan.problems)
            listed = ", ".join(f"{shape}: {count}" for shape, count in counts.most_common())
            logger.info(f"Files in each bucket{f' of {self.split}' if self.split else ''}: {listed}")

    def _report_cut_captions(self, encoders: FrozenEncoders) -> None:
        if encoders.max_tokens is None:
            return
        names = []
        for index in range(len(self.numbers)):
            with suppress(BadFileError):
                if encoders.is_cut(prompt := self._prompt(index)):
                    encoders.cut_captions.add(prompt)
                    names.append(self.sample_id(index))
        if names:
            logger.warning(
                f"{len(names)} of {len(self.numbers)} captions are longer than the {encoders.max_tokens} tokens that "
                f"the text encoder reads, and lose their ends: those of {some(names, 10)}."
            )

    def _fill_caches(self, model: nn.Module, encoders: Any) -> None:
        available = encoders.kinds if isinstance(encoders, FrozenEncoders) else []
        kinds = self.cached_kinds
        if kinds == ["auto"]:
            kinds = ["text"] if "text" in available else []
        for kind in kinds:
            if kind not in available:
                raise ConfigError(f"cache: this {type(model).__name__} has no frozen encoder of {kind}. Remove it.")
            cache = self._caches[kind] = EncodingCache(encoders, kind)
            if kind == "text":
                cache.fill(encoders, len(self.numbers), self._prompt, self._prompt)
            else:
                cache.fill(encoders, len(self), self._latents_key, self._pixels)

    # The dataset's protocol.

    def __len__(self) -> int:
        return len(self.numbers) * self.samples_per_file

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        sample = self._cached_latents(index) if "latents" in self._caches else self.preview(index)
        sample = self.transform(sample | {"prompt": self._prompt(index)})
        if "text" in self._caches:
            sample["text_embeddings"] = self._caches["text"].read(sample["prompt"], self.sample_id(index))
        return sample

    def preview(self, index: int) -> dict[str, Any]:
        """The pixels, also where cached latents stand for them."""
        return {self.kind.name: self._pixels(index)}

    def sample_id(self, index: int) -> str:
        """The file, or `<shard>/<key>`."""
        return self._item(index).name

    def sample_shapes(self) -> list[ClipShape] | None:
        return self.plan.shapes * self.samples_per_file if self.buckets else None

    def source_files(self) -> list[str]:
        if isinstance(self.items, ShardMembers):
            return [str(shard.path) for shard in self.items.shards]
        files = (item for item in self._files() if isinstance(item, LooseFile))
        return list(dict.fromkeys(name for item in files for name in item.source_files()))

    def remote_spans(self, index: int) -> list[fs.Span]:
        return [] if "latents" in self._caches else self._item(index).remote_spans()

    # One sample.

    def _files(self) -> list[Item]:
        return [self.items[number] for number in self.numbers]

    def _item(self, index: int) -> Item:
        return self.items[self.numbers[index % len(self.numbers)]]

    def _prompt(self, index: int) -> str:
        item = self._item(index)
        try:
            lines = (item.caption() or "").splitlines()
        except (OSError, ValueError) as error:
            raise_storage_error(error)
            raise BadFileError(f"The caption of {item.name} cannot be read: {error}", item.name) from error
        prompt = "\n".join(line.strip() for line in lines if line.strip())
        if not prompt and self.caption is None:
            source = f"The caption of {item.name}" + (f" in {item.text_file}" if item.text_file else "")
            raise BadFileError(f"{source} is empty. Write it, or set caption='...' for such files.", item.name)
        return unicodedata.normalize("NFC", prompt or self.caption or "")

    def _spread(self, index: int) -> float:
        """Where a clip that does not start at random lies in its file, from 0 to 1."""
        if self.kind.is_still(self.sample_id(index)):
            return 0.0
        return index // len(self.numbers) / max(self.samples_per_file - 1, 1)

    def _pixels(self, index: int) -> Tensor:
        item = self._item(index)
        place = index % len(self.numbers)
        frames, height, width = self.plan.shape_of(place)
        if self.kind.is_still(item.name):
            picture = torch.from_numpy(read_picture(item, height, width))
            return picture if self.kind.name == "image" else picture[:, None]
        start = random.random() if self.random_start else self._spread(index)  # The loader seeds it for each sample.
        last_time = self.plan.headers[place].last_time if self.plan.headers else None
        with item.open_unless_local() as file:
            clip = read_clip(item.name, frames, height, width, self.stride, self.fps, start, file, last_time)
        return torch.from_numpy(clip)

    def _latents_key(self, index: int) -> object:
        item = self._item(index)
        shape = tuple(self.plan.shape_of(index % len(self.numbers)))
        return _PIXELS_VERSION, item.name, item.stamp(), shape, self.stride, self.fps, self._spread(index)

    def _cached_latents(self, index: int) -> dict[str, Any]:
        cache = self._caches["latents"]
        key = self._latents_key(index)
        if not cache.has(key):
            self._pixels(index)  # A file that could not be encoded says why.
        given = cache.read(key, self.sample_id(index))
        latents = given.pop("latents")
        return {"latents": latents, "given": given} if given else {"latents": latents}


def check_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        if value is not None and value < 1:
            raise ConfigError(f"{name}={value} must be at least 1.")


def stated(model: object, method: str) -> Any:
    """What the model's `method` returns, or None if it has no such method."""
    return getattr(model, method)() if hasattr(model, method) else None


def _cached_kinds(cache: Sequence[str] | str | None) -> list[str]:
    kinds = [cache] if isinstance(cache, str) else cache or []
    if not isinstance(kinds, list | tuple) or (list(kinds) != ["auto"] and set(kinds) - {"text", "latents"}):
        raise ConfigError(f"cache={cache!r} must be 'auto', or a list of 'text', 'latents' or both.")
    return list(kinds)


def _root_of(path: Any) -> str:
    """The folder that `path` is, or that holds it."""
    root = fs.as_path(fs.absolute(path[0] if isinstance(path, list | tuple) else path))
    return str(root if root.is_dir() else root.parent)
