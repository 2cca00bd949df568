"""`trainer.writer`: the calls of torch's `SummaryWriter`, reaching every sink."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from pimm.writers import media
from pimm.writers.buffer import LogBuffer


class Writer:
    """TensorBoard keeps the caller's step. In JSONL and W&B a value lands in the current row."""

    def __init__(self, buffer: LogBuffer) -> None:
        self._buffer = buffer

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int | None = None) -> None:
        self._buffer.add("scalar", tag, self._buffer.scalar(tag, scalar_value), global_step)

    def add_scalars(self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: int | None = None) -> None:
        """Logged as `<main_tag>/<tag>`."""
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value, global_step)

    def add_image(self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "CHW") -> None:
        """uint8, or floats from 0 to 1."""
        self._buffer.add("image", tag, media.to_pixels(img_tensor, dataformats)[0], global_step)

    def add_images(self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "NCHW") -> None:
        self.add_image(tag, img_tensor, global_step, dataformats)

    def add_figure(self, tag: str, figure: Any, global_step: int | None = None, close: bool = True) -> None:
        figures = figure if isinstance(figure, list) else [figure]
        self.add_image(tag, np.stack([media.figure_pixels(one, close) for one in figures]), global_step, "NHWC")

    def add_video(self, tag: str, vid_tensor: Any, global_step: int | None = None, fps: float = 4) -> None:
        """(N, T, C, H, W)."""
        self._buffer.add("video", tag, (media.to_pixels(vid_tensor, "NTCHW"), fps), global_step)

    def add_histogram(self, tag: str, values: Any, global_step: int | None = None, bins: Any = "tensorflow") -> None:
        array = media.to_array(values).astype(float).ravel()
        bins = 64 if isinstance(bins, str) and bins == "tensorflow" else bins
        if (finite := array[np.isfinite(array)]).size:
            self._buffer.add("histogram", tag, (finite, bins), global_step)
        else:
            logging.getLogger("pimm").warning(f"The histogram {tag!r} has no finite value, and is left out.")

    def add_text(self, tag: str, text_string: str, global_step: int | None = None) -> None:
        self._buffer.add("text", tag, str(text_string), global_step)

    def flush(self) -> None:
        """Write what has been handed on. The open row follows when its step is over."""
        self._buffer.hand_on_media()
        if self._buffer.dispatcher is not None:
            self._buffer.dispatcher.drain()

    def close(self) -> None:
        """The same as `flush`: the trainer closes the files, after the last hook has had its say."""
        self.flush()
