"""Runs a pipeline's frozen VAE and text encoders.

They are no submodules of the model, so nothing trains, shards, averages or saves them, and they stay in eval mode. They
wait on the host until a batch needs them, so a run whose encodings are all cached gives them no device memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pimm.tasks.diffusion.models.families import Condition, PipelineFamily
from pimm.utils.errors import ConfigError


class FrozenEncoders:
    """`kinds` are what it can encode: "text" (a list of captions) and "latents" (images or clips).

    Results do not depend on autocast, so they are the same whether they were cached or not.
    """

    def __init__(self, family: PipelineFamily, device: Callable[[], torch.device]) -> None:
        self.family, self._device = family, device
        names = {"text": family.text_encoders, "latents": [family.vae] if family.vae else []}
        self.modules: dict[str, list[nn.Module]] = {
            kind: [part.eval().requires_grad_(False) for name in own if (part := getattr(family.pipeline, name))]
            for kind, own in names.items()
        }
        self.kinds = [kind for kind, modules in self.modules.items() if modules]
        self._places = dict.fromkeys(self.modules, torch.device("cpu"))
        self._constants: dict[tuple[str, torch.device], Condition] = {}
        for name in ("text", "constant_text", "latents"):  # Tokenizers and moves between devices do not compile.
            setattr(self, name, torch.compiler.disable(getattr(self, name)))

    def _move(self, kind: str, device: torch.device) -> None:
        if self._places[kind] != device:
            for module in self.modules[kind]:
                module.to(device)
            self._places[kind] = device

    @contextmanager
    def _running(self, kind: str) -> Iterator[torch.device]:
        device = self._device()
        self._move(kind, device)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield device

    @contextmanager
    def borrowing(self, kind: str) -> Iterator[None]:
        """After the block, the encoders of this kind are back where they were."""
        place = self._places[kind]
        try:
            yield
        finally:
            self._move(kind, place)

    def identity(self, kind: str) -> list[Any]:
        """All that the encodings of this kind depend on, besides their input."""
        pipeline = self.family.pipeline
        tokenizers = [part for name, part in pipeline.components.items() if kind == "text" and "tokenizer" in name]
        settings = [(_config_of(module), module.state_dict()) for module in self.modules[kind]]
        lengths = [getattr(tokenizer, "model_max_length", None) for tokenizer in tokenizers]
        return [type(self.family), type(pipeline), settings, tokenizers, lengths]

    def text(self, captions: Sequence[str]) -> Condition:
        with self._running("text") as device:
            return self.family.encode_text(list(captions), device)

    def constant_text(self, caption: str) -> Condition:
        """`text([caption])`, computed once."""
        key = caption, self._device()
        if key not in self._constants:
            with self.borrowing("text"):
                self._constants[key] = self.text([caption])
        return self._constants[key]

    def latents(self, pixels: Tensor) -> Tensor:
        """From images (B, C, H, W) or clips (B, C, T, H, W), in uint8 or within -1 and 1."""
        pixels = self._shaped(pixels)
        with self._running("latents") as device:
            pixels = pixels.to(device)
            return self.family.encode(pixels / 127.5 - 1 if pixels.dtype == torch.uint8 else pixels.float())

    def pixels(self, latents: Tensor) -> Tensor:
        with self.borrowing("latents"), self._running("latents"):
            return self.family.decode(latents.float())

    def _shaped(self, pixels: Tensor) -> Tensor:
        """An image is a clip of one frame. Sizes that the VAE would silently cut are refused."""
        name, (frame_step, side_step) = type(self.family.pipeline).__name__, self.family.size_steps()
        clips = pixels[:, :, None] if pixels.ndim == 4 else pixels
        frames, height, width = clips.shape[2:]
        if frames > 1 and not self.family.is_video:
            raise ConfigError(f"{name} makes images, and the clips have {frames} frames. Set num_video_frames=1.")
        if (frames - 1) % frame_step:
            fewer = frames - (frames - 1) % frame_step
            raise ConfigError(f"{name} takes clips of {fewer} or {fewer + frame_step} frames, not {frames}.")
        if height % side_step or width % side_step:
            raise ConfigError(f"{name} needs sides that are multiples of {side_step}, not {height} x {width}.")
        return clips if self.family.is_video else clips[:, :, 0]


def _config_of(module: Any) -> str:
    """Without the keys that only say where it was loaded from."""
    config = module.config.to_dict() if hasattr(module.config, "to_dict") else module.config
    return repr(sorted((key, value) for key, value in config.items() if not key.startswith("_")))
