"""A small unified model: text in one stream, and vision, action and sound in the other."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pimm.models.builder import MODELS
from pimm.tasks.language.models.blocks import TransformerLayer, make_shape, rotary_angles
from pimm.tasks.language.models.flops import TransformerShape
from pimm.tasks.language.models.host import eager, segment_positions, to_device
from pimm.tasks.language.models.streams import StreamPadding, two_stream_attention
from pimm.utils.errors import ConfigError
from pimm.utils.packed import BatchLayout

_MODALITIES = ("vision", "action", "sound")


@MODELS.register_module()
class SmallTwoStreamModel(nn.Module):
    """A small unified model for the batches of `TwoStreamCollator`. Each stream has its own weights.

    Args:
        vocab_size: The number of text tokens.
        channels: The width of a gen token.
        width: The width of the layers.
        depth: Their number.
        heads: The query heads.
        kv_heads: The key and value heads, by default as many.
        mlp_width: By default three times `width`.
        mask_every: One gen token in this many is hidden, and predicted from the text and the other gen tokens.
        pad_to_longest: Whether each stream is padded to its longest bucket so far, or only to its own.
    """

    def __init__(
        self,
        vocab_size: int,
        channels: int,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
        kv_heads: int | None = None,
        mlp_width: int | None = None,
        mask_every: int = 2,
        pad_to_longest: bool = True,
    ) -> None:
        super().__init__()
        if mask_every < 1:
            raise ConfigError(f"mask_every={mask_every} must be at least 1.")
        self.transformer_shape = make_shape(width, depth, heads, kv_heads, mlp_width)
        self.mask_every = mask_every
        self.padding = StreamPadding(pad_to_longest)
        self.und_in = nn.Embedding(vocab_size, width)
        self.gen_in = nn.Linear(channels + 1, width)
        self.modality = nn.Embedding(len(_MODALITIES), width)
        self.layers = nn.ModuleList(_TwoStreamLayer(self.transformer_shape) for _ in range(depth))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.gen_out = nn.Linear(width, channels)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        layout = batch["layout"]
        target = batch["gen"]
        modality = batch["gen_modality"]
        und_positions, gen_positions, is_hidden = self._positions(layout, target.device)
        und = self.und_in(batch["und_tokens"])
        gen = self.gen_in(torch.cat([target.masked_fill(is_hidden, 0), is_hidden], dim=1)) + self.modality(modality)
        und_length = len(und)
        gen_length = len(gen)
        und_rows, gen_rows = self.padding(und_length, gen_length, batch["is_image_batch"])
        und = _pad(und, und_rows)
        gen = _pad(gen, gen_rows)
        angles = [
            rotary_angles(_pad(positions, rows), self.transformer_shape.head_size)
            for positions, rows in ((und_positions, und_rows), (gen_positions, gen_rows))
        ]
        for layer in self.layers:
            und, gen = layer(und, gen, angles, layout)
        prediction = self.gen_out(self.norm(gen[:gen_length]))
        count = is_hidden.sum()
        errors = ((prediction.float() - target) ** 2).mean(dim=1, keepdim=True)
        outputs = {
            # The last layer's und output feeds nothing, yet DDP wants a gradient for the weights behind it.
            "loss": (errors * is_hidden).sum() / count.clamp(min=1) + 0 * und[:0].sum(),
            "loss_count": count,
            "und_token_length": und_length,
            "gen_token_length": gen_length,
            "padded_token_length": und_rows + gen_rows,
            "is_image_batch": batch["is_image_batch"],
            **{f"{name}_token_length": (modality == code).sum() for code, name in enumerate(_MODALITIES)},
        }
        if not self.training:
            outputs["prediction"] = prediction
        return outputs

    @eager
    def _positions(self, layout: BatchLayout, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Positions in both streams, where gen goes on from its sample's und, and which gen tokens are hidden."""
        samples, within = segment_positions(layout.gen_lengths, device)
        _, und_positions = segment_positions(layout.und_lengths, device)
        gen_positions = within + to_device(layout.und_lengths, device)[samples]
        is_hidden = (within % self.mask_every == 0)[:, None]
        return und_positions, gen_positions, is_hidden


def _pad(x: Tensor, rows: int) -> Tensor:
    return functional.pad(x, [0, 0] * (x.ndim - 1) + [0, rows - len(x)])


class _TwoStreamLayer(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.und = TransformerLayer(shape)
        self.gen = TransformerLayer(shape)

    def forward(
        self, und: Tensor, gen: Tensor, angles: list[tuple[Tensor, Tensor]], layout: BatchLayout
    ) -> tuple[Tensor, Tensor]:
        attended = _attend(self.und.project(und, angles[0]), self.gen.project(gen, angles[1]), layout)
        return self.und.finish(und, attended[0]), self.gen.finish(gen, attended[1])


@eager
def _attend(und: tuple[Tensor, ...], gen: tuple[Tensor, ...], layout: BatchLayout) -> tuple[Tensor, Tensor]:
    return two_stream_attention(und, gen, layout.und_lengths, layout.gen_lengths)
