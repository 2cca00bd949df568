"""Wan image-to-video. Wan 2.1 and A14B get the first frame in further channels, and the 5B model by replacement."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pimm.tasks.diffusion.models.families.base import Condition, Pipeline
from pimm.tasks.diffusion.models.families.wan import Wan
from pimm.tasks.diffusion.models.protocol import ClipRules
from pimm.utils.errors import ConfigError, import_extra

_FIRST_FRAME = "first_frame_latents"


class WanImageToVideo(Wan):
    """By channels, the input is [x_t, mask, y], and all frames are noised and count in the loss."""

    image_encoders = ("image_encoder",)
    given_frame_chances = (0.0, 1.0)

    @classmethod
    def load(cls, pretrained: str, **options: Any) -> Pipeline:
        import_extra("ftfy", "diffusion")  # The pipeline cleans prompts with it, and does not check that it is there.
        return super().load(pretrained, **options)

    @property
    def _is_by_channels(self) -> bool:
        return not self.pipeline.config.expand_timesteps

    def clip_rules(self) -> ClipRules:
        if not self._is_by_channels:
            return super().clip_rules()
        rules = super().clip_rules()
        return rules._replace(given_frames=1, needs_first_frame=True, least_frames=1 + rules.frame_step)

    def encode_given(self, pixels: Tensor) -> Condition:
        if not self._is_by_channels:
            return {}
        # y encodes the first frame and then grey ones, whose latents are not zero. So it cannot be cut from x0.
        later_frames = pixels.shape[2] - 1
        given = {_FIRST_FRAME: self.encode(F.pad(pixels[:, :, :1], (0, 0, 0, 0, 0, later_frames)))}
        if getattr(self.pipeline, self.network).config.image_dim is not None:
            images = ((pixels[:, :, 0] + 1) * 127.5).round().to("cpu", torch.uint8)
            given["encoder_hidden_states_image"] = self.pipeline.encode_image(
                list(images.permute(0, 2, 3, 1).numpy()), pixels.device
            )
        return given

    def predict(self, network: nn.Module, x: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        if not self._is_by_channels:
            return super().predict(network, x, timestep, condition)
        if _FIRST_FRAME not in condition:
            raise ConfigError("This pipeline encodes a clip's first frame apart. Give it 'video', and not 'latents'.")
        rest = dict(condition)
        first_frame = rest.pop(_FIRST_FRAME)
        mask = x.new_zeros(len(x), self.pipeline.vae_scale_factor_temporal, *x.shape[2:])
        mask[:, :, 0] = 1
        return super().predict(network, torch.cat([x, mask, first_frame], dim=1), timestep, rest)
