"""Datasets of videos and of images, each with its prompt."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from pimm.datasets.builder import DATASETS
from pimm.tasks.diffusion.data.captioned import CaptionedFiles, check_counts, stated
from pimm.tasks.diffusion.data.finding import FileFinder
from pimm.tasks.diffusion.data.items import IMAGES, VIDEOS, VIDEOS_AND_IMAGES, Item, ShardMembers
from pimm.utils import fs
from pimm.utils.errors import ConfigError, import_extra

logger = logging.getLogger("pimm")


@DATASETS.register_module()
class ImageFiles(CaptionedFiles):
    """Images with captions. A sample has `image`, uint8 sRGB (3, H, W), and `prompt`.

    Each image is turned upright, scaled to cover its size, and cropped in the centre.

    Args:
        path: A folder, one file, a table (CSV, TSV, JSON Lines or JSON) or tar shards, local or at a URL.
        height: With `width`, the size of the samples. None asks the model's `get_video_height_width()`.
        width: See `height`.
        start_index: With `end_index`, slices the files: a folder's sorted by path, a table's in its order.
        end_index: See `start_index`.
        caption: For the files that have none. With None, a missing caption is an error.
        file_key: The table's column of files, if it has none of the usual names.
        caption_key: The table's column of captions, likewise.
        transform: A list of `dict(type="RandomFlip")` and of functions from sample to sample.
        cache: What the model's frozen encoders compute once, before training: a list of "text" and "latents". "auto"
            is the text, if the model has a frozen text encoder. Latents need that there is no `transform`.
        buckets: False gives all files one shape. True gives each the usual aspect ratio nearest to its own, within the
            area `height` x `width`. A list of (height, width) names the shapes. Each step has files of one shape.
        split: "train" or "val" takes the folder of that name or, where there is no val/, divides the files by
            `holdout`. "all" reads every folder. None does too, but refuses a path that has train/ and val/.
        holdout: The share of the files that `split="val"` takes, or their number if it is a whole one.
    """

    kind = IMAGES


@DATASETS.register_module()
class VideoFiles(CaptionedFiles):
    """Clips of videos with captions. A sample has `video`, uint8 sRGB (3, T, H, W), and `prompt`.

    With `buckets`, a short video takes the most frames that it fills, an image is a clip of one frame, and a listed
    shape may be (frames, height, width).

    Args:
        path: A folder, one file, a table (CSV, TSV, JSON Lines or JSON) or tar shards, local or at a URL.
        height: With `width`, the size of the samples. None asks the model's `get_video_height_width()`.
        width: See `height`.
        num_video_frames: The frames of a clip. None asks the model's `get_num_video_frames()`.
        stride: Takes every so many frames, whatever their timing.
        fps: In place of `stride`: takes the frames that show at this rate, and repeats those of a slower file.
        random_start: True seeds each clip's start by its position in the run. False spreads a file's clips evenly
            from its first frame to its last, which cached latents need.
        clips_per_video: How many clips an epoch takes from each file.

    From `ImageFiles` come `start_index`, `end_index`, `caption`, `file_key`, `caption_key`, `transform`, `cache`,
    `buckets`, `split` and `holdout`.
    """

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
        check_counts(num_video_frames=num_video_frames, stride=stride, clips_per_video=clips_per_video)
        if fps is not None and (fps <= 0 or stride > 1):
            raise ConfigError(f"fps={fps} must be above 0, and takes the place of stride={stride}.")
        self.kind = VIDEOS_AND_IMAGES if options.get("buckets") else VIDEOS
        super().__init__(path, height, width, **options)
        if random_start and "latents" in self.cached_kinds:
            raise ConfigError(
                "cache: latents are computed once, so their clips cannot start at random. Set random_start=False, "
                "with clips_per_video for more than one clip of each file, or cache only 'text'."
            )
        self.num_video_frames = num_video_frames
        self.stride = stride
        self.fps = fps
        self.random_start = random_start
        self.samples_per_file = clips_per_video

    def _take_sizes(self, model: object) -> None:
        super()._take_sizes(model)
        self.num_video_frames = self.num_video_frames or stated_frames(model)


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

    def _find(self, finder: FileFinder, path: Any) -> Sequence[Item]:
        items = finder.find(path)
        if isinstance(items, ShardMembers):
            return items
        at_top = [item for item in items if os.path.dirname(item.name) == fs.absolute(path)]
        if 0 < len(at_top) < len(items):
            left_out = len(items) - len(at_top)
            logger.info(f"{left_out} videos in the subfolders of {path} are left out. VideoFiles reads all.")
        return at_top or items


def stated_frames(model: object) -> int | None:
    """From `get_num_video_frames()` or, as NVIDIA Cosmos has it, from the latent frames through the tokenizer."""
    if (frames := stated(model, "get_num_video_frames")) is not None:
        return frames
    latent_frames = stated(model, "get_num_video_latent_frames")
    tokenizer = getattr(model, "tokenizer", None)
    if latent_frames is None or tokenizer is None:
        return latent_frames
    return tokenizer.get_pixel_num_frames(latent_frames)
