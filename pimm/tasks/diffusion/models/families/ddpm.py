"""DDPM and DDIM: an unconditional U-Net on pixels."""

from torch import Tensor, nn

from pimm.tasks.diffusion.models.families.base import Condition, PipelineFamily, pixel_size


class UnconditionalUNet(PipelineFamily):
    def size_steps(self) -> tuple[int, int]:
        halvings = len(self.pipeline.unet.config.block_out_channels) - 1
        return 1, 2**halvings

    def default_size(self) -> tuple[int, int] | None:
        return pixel_size(self.pipeline.unet.config.sample_size)

    def predict(self, network: nn.Module, x: Tensor, timestep: Tensor, condition: Condition) -> Tensor:
        if self.pipeline.unet.config.time_embedding_type == "learned":
            timestep = timestep.round().long()
        output = super().predict(network, x, timestep, condition)
        return output[:, : x.shape[1]]  # A learned variance may follow.
