"""Runs the frozen parts of a pipeline: its VAE, its text encoders and a second expert.

They are no submodules of the model, so nothing trains, shards, averages or saves them, and they stay in eval mode. They
wait on the host until a training batch needs them, so a run whose encodings are cached gives them no device memory.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pimm.tasks.diffusion.models.families.base import Condition, PipelineFamily
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")

_HOST = torch.device("cpu")
_CUT_CAPTIONS_SHOWN = 20
_MOST_SPECIAL_TOKENS = 4


class FrozenEncoders:
    """The encoders that go with `network`, and run on its device.

    `kinds` are what they can encode: "text" (a list of captions) and "latents" (images or clips). Results do not depend
    on autocast, so they are the same whether they were cached or not.
    """

    def __init__(self, family: PipelineFamily, network: nn.Module) -> None:
        self.family = family
        self._network = network
        self.modules = {
            "text": self._frozen(family.text_encoders),
            "latents": self._frozen([family.vae, *family.image_encoders]),
            "expert": self._frozen([family.other_network]),
        }
        self.kinds = [kind for kind in ("text", "latents") if self.modules[kind]]
        #: The captions that are known to be longer than the text encoder reads.
        self.cut_captions: set[str] = set()
        self._caption_limit = family.caption_limit() if "text" in self.kinds else None
        self._places = dict.fromkeys(self.modules, _HOST)
        self._constants: dict[tuple[str, torch.device], Condition] = {}

    def _frozen(self, names: Sequence[str | None]) -> list[nn.Module]:
        parts = [getattr(self.family.pipeline, name) for name in names if name]
        return [part.eval().requires_grad_(False) for part in parts if part is not None]

    # Where they are.

    @property
    def device(self) -> torch.device:
        return next(self._network.parameters()).device

    def _move(self, kind: str, device: torch.device) -> None:
        if self._places[kind] != device:
            for module in self.modules[kind]:
                module.to(device)
            self._places[kind] = device

    @contextmanager
    def _running(self, kind: str, stays: bool) -> Iterator[None]:
        """Within the block they are on the device. Unless they `stay`, they then go back to where they were."""
        place = self._places[kind]
        self._move(kind, self.device)
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            if not stays:
                self._move(kind, place)

    def borrowing(self, kind: str) -> Any:
        """A context that holds the encoders of this kind on the device for many calls, and then puts them back."""
        return self._running(kind, stays=False)

    def other_expert(self) -> nn.Module:
        """The frozen network for the noise levels that do not train. It stays on the device until `release_expert`."""
        self._move("expert", self.device)
        return self.modules["expert"][0]

    def release_expert(self) -> None:
        self._move("expert", _HOST)

    # Text.

    @torch.compiler.disable
    def text(self, captions: Sequence[str]) -> Condition:
        for caption in captions:
            if caption not in self.cut_captions and self.is_cut(caption):
                self._report_cut(caption)
        with self._running("text", stays=self._network.training):
            return self.family.encode_text(list(captions), self.device)

    @torch.compiler.disable
    def constant_text(self, caption: str) -> Condition:
        """`text([caption])`, computed once."""
        key = (caption, self.device)
        if key not in self._constants:
            with self.borrowing("text"):
                self._constants[key] = self.text([caption])
        return self._constants[key]

    @property
    def max_tokens(self) -> int | None:
        return self._caption_limit and self._caption_limit[1]

    def is_cut(self, caption: str) -> bool:
        """Whether the caption has more tokens than the text encoder reads."""
        if self._caption_limit is None:
            return False
        tokenizer, limit = self._caption_limit
        if len(caption.encode(errors="replace")) + _MOST_SPECIAL_TOKENS <= limit:  # No token is shorter than a byte.
            return False
        return len(tokenizer(caption, truncation=True, max_length=limit + 1).input_ids) > limit

    def _report_cut(self, caption: str) -> None:
        self.cut_captions.add(caption)
        count = len(self.cut_captions)
        if count <= _CUT_CAPTIONS_SHOWN or count.bit_count() == 1:
            logger.warning(
                f"The text encoder reads only the first {self.max_tokens} tokens of the caption {caption[:60]!r}... "
                f"Captions cut so far: {count}."
            )

    # Pixels.

    @torch.compiler.disable
    def encode(self, pixels: Tensor) -> tuple[Tensor, Condition]:
        """The latents, and the family's `encode_given`, of images (B, C, H, W) or clips (B, C, T, H, W).

        Pixels are uint8, or lie within -1 and 1. Outside training, samples are encoded one at a time, since a
        validation batch or a grid may be larger than a step's, and one clip fills much of a GPU.
        """
        pixels = self._shaped(pixels)
        is_training = self._network.training
        latents = []
        given = []
        with self._running("latents", stays=is_training):
            for part in pixels.split(len(pixels) if is_training else 1):
                scaled = to_unit_range(part.to(self.device)).float()
                latents.append(self.family.encode(scaled))
                given.append(self.family.encode_given(scaled))
        return torch.cat(latents), {name: torch.cat([part[name] for part in given]) for name in given[0]}

    def decode(self, latents: Tensor) -> Tensor:
        """Pixels from -1 to 1, decoded one sample at a time."""
        with self.borrowing("latents"):
            return torch.cat([self.family.decode(sample.float()) for sample in latents.split(1)])

    def _shaped(self, pixels: Tensor) -> Tensor:
        """An image is a clip of one frame. Sizes that the VAE would silently cut are refused."""
        clips = pixels[:, :, None] if pixels.ndim == 4 else pixels
        if problem := self.family.clip_rules().problem_with(*clips.shape[2:]):
            raise ConfigError(f"{type(self.family.pipeline).__name__} {problem}")
        return clips if self.family.is_video else clips[:, :, 0]

    # For caches.

    def identity(self, kind: str) -> list[object]:
        """All that the encodings of this kind depend on, besides their input."""
        pipeline = self.family.pipeline
        weights = [(_config_of(module), module.state_dict()) for module in self.modules[kind]]
        if kind == "text":
            tokenizers = [part for name, part in pipeline.components.items() if "tokenizer" in name and part]
            settings: list[object] = [tokenizers, [tokenizer.model_max_length for tokenizer in tokenizers]]
        else:
            settings = [repr(pipeline.components.get("image_processor")), pipeline.config.get("expand_timesteps")]
        return [type(self.family), type(pipeline), weights, settings]


def to_unit_range(data: Tensor) -> Tensor:
    """uint8 pixels mapped to the range from -1 to 1. Other dtypes stay as they are."""
    return data / 127.5 - 1 if data.dtype == torch.uint8 else data


def _config_of(module: Any) -> str:
    """The config of a model of diffusers or transformers, without the keys that say where it was loaded from."""
    config = module.config if isinstance(module.config, dict) else module.config.to_dict()
    return repr(sorted((key, value) for key, value in config.items() if not key.startswith("_")))
