"""Users' prompts, and the image or clip that a denoising model makes of one."""

import csv
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pimm.engines.hooks.val_loss import model_dtype, with_captions
from pimm.tasks.diffusion.data.items import LooseFile
from pimm.tasks.diffusion.data.listings import (
    CAPTION_KEYS,
    FILE_KEYS,
    LIST_SUFFIXES,
    caption_in,
    listed_path,
    read_rows,
)
from pimm.tasks.diffusion.data.pictures import read_picture, read_picture_size
from pimm.tasks.diffusion.models.draws import seeded_noise
from pimm.tasks.diffusion.models.encoders import to_unit_range
from pimm.tasks.diffusion.models.protocol import GIVEN_FRAMES, clip_rules_of, to_pixels, x0_and_condition
from pimm.tasks.diffusion.models.sampling import heun_sample
from pimm.utils import fs
from pimm.utils.errors import BadFileError, ConfigError
from pimm.utils.text import decode_text


class Prompt(NamedTuple):
    """A text, and perhaps the file of the clip's first frame."""

    text: str
    image: str | None = None

    @classmethod
    def of(cls, entry: object) -> "Prompt":
        """From a text, or from a dict with `prompt` and `image`."""
        if isinstance(entry, str):
            return cls(unicodedata.normalize("NFC", entry))
        if isinstance(entry, Mapping) and isinstance(entry.get("prompt"), str) and set(entry) <= {"prompt", "image"}:
            return cls.of(entry["prompt"])._replace(image=entry.get("image") and fs.absolute(entry["image"]))
        raise ConfigError(f"The prompt {entry!r} must be a text, or dict(prompt='...', image='first_frame.png').")

    def first_frame(self, height: int, width: int) -> Tensor | None:
        """The image (3, H, W) from -1 to 1, fitted as training fits its files."""
        if self.image is None:
            return None
        return to_unit_range(torch.from_numpy(read_picture(LooseFile(self.image), height, width)))


def check_prompts(prompts: Sequence[Prompt], model: object) -> None:
    """Refuse a first frame that cannot be read, or that the model would not look at."""
    rules = clip_rules_of(model)
    for prompt in prompts:
        if prompt.image is None:
            continue
        if not rules.given_frames and not rules.needs_first_frame:
            raise ConfigError(f"This model continues no first frame, and a prompt has the image {prompt.image}.")
        try:
            read_picture_size(LooseFile(prompt.image))
        except BadFileError as error:
            raise ConfigError(f"The image of a prompt: {error}") from error


def read_prompts(path: str) -> list[Prompt]:
    """One prompt for each line of a text file, or for each row of a table with `prompt` and perhaps `image`."""
    try:
        prompts = _table_prompts(path) if path.lower().endswith(LIST_SUFFIXES) else _line_prompts(path)
    except (OSError, ValueError, csv.Error) as error:
        raise ConfigError(f"cannot read prompts from {path}: {getattr(error, 'strerror', None) or error}.") from error
    if not prompts:
        raise ConfigError(f"{path} holds no prompt. Write one on each line.")
    return prompts


def _line_prompts(path: str) -> list[Prompt]:
    with fs.open_file(path) as file:
        lines = decode_text(file.read(), "it").splitlines()
    return [Prompt.of(line.strip()) for line in lines if line.strip()]


def _table_prompts(path: str) -> list[Prompt]:
    prompts = []
    for place, values in read_rows(path, CAPTION_KEYS):
        text = caption_in(values, None)
        if text is None:
            raise ValueError(f"{place} has no {' or '.join(CAPTION_KEYS)}")
        image = next((str(values[key]) for key in FILE_KEYS if values.get(key)), None)
        prompts.append(Prompt.of({"prompt": text.strip(), "image": image and listed_path(image, path)}))
    return prompts


def generate(
    model: Any,
    text: str,
    shape: tuple[int, ...],
    first_frame: Tensor | None,
    guidance: float,
    num_steps: int,
    seed: int,
) -> Tensor:
    """Pixels from -1 to 1 for a prompt, on the host. `shape` is theirs: (C, H, W) or (C, T, H, W).

    The model encodes a grey clip, after the `first_frame` if there is one. That gives its condition and the latents'
    shape in the way that training does, whatever the model is.
    """
    device = next(model.parameters()).device
    pixels = torch.zeros(1, *shape, dtype=model_dtype(model), device=device)
    if first_frame is not None:
        pixels[0, :, 0] = first_frame.to(device)
    key = getattr(model, "data_key", None) or ("video" if len(shape) == 4 else "image")
    batch = {key: pixels, "prompt": [text], GIVEN_FRAMES: int(first_frame is not None)}
    x0, condition = x0_and_condition(model, with_captions(model, batch))
    sample = heun_sample(model, seeded_noise(x0, [seed]).to(x0.dtype), condition, guidance, num_steps)
    return to_pixels(model, sample.to(x0.dtype))[0].float().cpu()
