"""A folder of video files, each with its prompt."""

import logging
import os
import unicodedata
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from pimm.datasets.builder import DATASETS
from pimm.datasets.video_files import read_clip
from pimm.utils.errors import ConfigError, import_extra
from pimm.utils.text import decode_text

logger = logging.getLogger("pimm")

_VIDEO_SUFFIXES = ".3gp .asf .avi .flv .gif .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .mxf .ogv .ts .webm .wmv .y4m"


@DATASETS.register_module()
class PromptVideoItemDataset(Dataset):
    """Gives uint8 `video` (3, T, H, W) and `prompt` for each video file in `path`, from the `.txt` of the same stem.

    Files are sorted by name, and `start_index` and `end_index` slice that list. A clip is a file's first
    `num_video_frames` frames, resized and centre-cropped. Sizes that are left out are taken from the model.
    """

    def __init__(
        self,
        path: str,
        height: int | None = None,
        width: int | None = None,
        num_video_frames: int | None = None,
        start_index: int = 0,
        end_index: int | None = None,
    ) -> None:
        import_extra("av", "video")
        for name, value in dict(height=height, width=width, num_video_frames=num_video_frames).items():
            if value is not None and value < 1:
                raise ConfigError(f"{name}={value} must be at least 1.")
        self.height, self.width, self.num_video_frames = height, width, num_video_frames
        videos, prompts = _list_files(path)
        self.videos = videos[start_index:end_index]
        if not self.videos:
            raise ConfigError(
                f"start_index={start_index} and end_index={end_index} leave none of the {len(videos)} videos in {path}."
            )
        if lonely := [video for video in self.videos if _stem(video) not in prompts]:
            others = f" {len(lonely) - 1} more videos lack theirs." if len(lonely) > 1 else ""
            raise ConfigError(f"{lonely[0]} has no prompt: write it in {lonely[0].stem}.txt beside it.{others}")
        self.prompts = [prompts[_stem(video)] for video in self.videos]

    def bind_run(self, cfg: Any, model: Any) -> None:
        """Take the sizes that were left out from `get_video_height_width()` and the model's number of pixel frames."""
        if self.height is None or self.width is None:
            height, width = _stated(model, "get_video_height_width") or (None, None)
            self.height, self.width = self.height or height, self.width or width
        self.num_video_frames = self.num_video_frames or _pixel_frames(model)
        self._clip_size()

    def _clip_size(self) -> tuple[int, int, int]:
        if self.num_video_frames is None or self.height is None or self.width is None:
            missing = [name for name in ("height", "width", "num_video_frames") if getattr(self, name) is None]
            raise ConfigError(f"PromptVideoItemDataset needs {', '.join(missing)}, which no model has stated.")
        return self.num_video_frames, self.height, self.width

    def sample_id(self, index: int) -> str:
        return str(self.videos[index])

    def __getitem__(self, index: int) -> dict[str, Any]:
        video = read_clip(str(self.videos[index]), *self._clip_size())
        return {"video": torch.from_numpy(video), "prompt": _read_prompt(self.prompts[index])}

    def __len__(self) -> int:
        return len(self.videos)


def _stem(file: Path) -> str:
    return unicodedata.normalize("NFC", file.stem)  # macOS and Linux spell an accent in different ways.


def _list_files(path: str) -> tuple[list[Path], dict[str, Path]]:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise ConfigError(f"path={os.fspath(path)!r} is not a folder (looked at {folder.absolute()}).")
    files = [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
    videos = [file for file in files if file.suffix.lower() in _VIDEO_SUFFIXES.split()]
    if not videos:
        raise ConfigError(f"path={os.fspath(path)!r} holds no video file ({_VIDEO_SUFFIXES}).")
    prompts = {_stem(file): file for file in files if file.suffix.lower() == ".txt"}
    if unused := sorted(prompts.keys() - set(map(_stem, videos))):
        logger.warning(f"{len(unused)} of the .txt files have no video and are left out, such as {prompts[unused[0]]}.")
    return videos, prompts


def _read_prompt(file: Path) -> str:
    text = decode_text(file.read_bytes(), str(file))
    if "\0" in text:
        raise ValueError(f"{file} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    prompt = "\n".join(line.strip() for line in text.splitlines() if line.strip())
    if not prompt:
        raise ValueError(f"{file} is empty, and must hold the video's prompt.")
    return unicodedata.normalize("NFC", prompt)


def _stated(model: Any, method: str) -> Any:
    return getattr(model, method)() if hasattr(model, method) else None


def _pixel_frames(model: Any) -> int | None:
    """From `get_num_video_frames()` or, as NVIDIA Cosmos has it, from the latent frames through the tokenizer."""
    if (frames := _stated(model, "get_num_video_frames")) is not None:
        return frames
    latent, tokenizer = _stated(model, "get_num_video_latent_frames"), getattr(model, "tokenizer", None)
    return latent if latent is None or tokenizer is None else tokenizer.get_pixel_num_frames(latent)
