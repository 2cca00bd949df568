"""The layers of Point Transformer V3. Their names follow Pointcept's, so that its checkpoints load."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pimm.tasks.points.models.level import Level
from pimm.tasks.points.models.sparse_conv import SubmanifoldConv3d
from pimm.utils.attention import kernels_for_changing_shapes

MakeNorm = Callable[[int], nn.Module]


class PDNorm(nn.Module):
    """One norm per dataset, chosen by the batch's `condition` (arXiv 2308.09718).

    With `adaptive`, the batch's `context` (1, 256) also shifts and scales the result.
    """

    def __init__(self, channels: int, make_norm: MakeNorm, conditions: Sequence[str], adaptive: bool) -> None:
        super().__init__()
        self.conditions = list(conditions)
        self.norm = nn.ModuleList(make_norm(channels) for _ in conditions)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(256, 2 * channels)) if adaptive else None

    def forward(self, features: Tensor, level: Level) -> Tensor:
        condition = level.point.condition
        if not isinstance(condition, str):
            condition = condition[0]
        if condition not in self.conditions:
            raise ValueError(f"The batch's condition {condition!r} is not among pdnorm_conditions={self.conditions}.")
        features = self.norm[self.conditions.index(condition)](features)
        if self.modulation is None:
            return features
        shift, scale = self.modulation(level.point.context).chunk(2, dim=1)
        return features * (1 + scale) + shift


class Layers(nn.Sequential):
    """A sequence of layers, which passes the level on to those that need it."""

    def forward(self, features: Tensor, level: Level) -> Tensor:  # type: ignore[override]
        for layer in self:
            if isinstance(layer, SubmanifoldConv3d):
                features = layer(features, level.neighbours(layer.kernel_size))
            elif isinstance(layer, PDNorm):
                features = layer(features, level)
            else:
                features = layer(features)
        return features


class LayerScale(nn.Module):
    """A learnt gain per channel."""

    def __init__(self, channels: int, start: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((channels,), float(start)))

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gamma


class RelativePositionBias(nn.Module):
    """A learnt bias per head for each axis's distance between two voxels, up to a bound."""

    def __init__(self, patch_size: int, num_heads: int) -> None:
        super().__init__()
        self.bound = int((4 * patch_size) ** (1 / 3) * 2)
        self.rpe_table = nn.Parameter(nn.init.trunc_normal_(torch.empty(3 * (2 * self.bound + 1), num_heads), std=0.02))

    def forward(self, voxels: Tensor) -> Tensor:
        """(patches, width, 3) to (patches, heads, width, width)."""
        x, y, z = (
            F.embedding((axis[:, :, None] - axis[:, None]).clamp(-self.bound, self.bound) + self.bound, table)
            for axis, table in zip(voxels.unbind(2), self.rpe_table.chunk(3), strict=True)
        )
        return (x + y + z).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class BlockSettings:
    """What all the blocks of a model have in common."""

    make_norm: MakeNorm
    mlp_ratio: float
    qkv_bias: bool
    qk_scale: float | None
    attn_drop: float
    proj_drop: float
    pre_norm: bool
    enable_rpe: bool
    upcast: bool
    layer_scale: float | None = None


class PatchAttention(nn.Module):
    """Self-attention within runs of points along a curve, through torch's fused kernels."""

    def __init__(self, channels: int, num_heads: int, patch_size: int, index: int, settings: BlockSettings) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.patch_size = patch_size
        self.index = index
        self.scale = settings.qk_scale or None
        self.attn_drop = settings.attn_drop
        self.upcast = settings.upcast
        self.qkv = nn.Linear(channels, 3 * channels, bias=settings.qkv_bias)
        self.proj = nn.Linear(channels, channels)
        self.proj_drop = nn.Dropout(settings.proj_drop)
        self.rpe = RelativePositionBias(patch_size, num_heads) if settings.enable_rpe else None

    def forward(self, features: Tensor, level: Level) -> Tensor:
        points, slots, mask = level.patches(self.index, self.patch_size)
        qkv = self.qkv(features.index_select(0, points.flatten()))
        dtype = qkv.dtype
        if self.upcast:
            qkv = qkv.to(torch.promote_types(dtype, torch.float32))
        if self.rpe is not None:
            bias = self.rpe(level.voxels[points]).to(qkv.dtype)
            mask = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
        query, key, value = (part.transpose(1, 2) for part in qkv.view(*points.shape, 3, self.num_heads, -1).unbind(2))
        dropout = self.attn_drop if self.training else 0.0
        precision = torch.autocast(qkv.device.type, enabled=False) if self.upcast else nullcontext()
        with precision, kernels_for_changing_shapes(qkv.device):
            mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=self.scale)
        mixed = mixed.transpose(1, 2).reshape(points.numel(), -1).to(dtype)
        return self.proj_drop(self.proj(mixed).index_select(0, slots))


class Block(nn.Module):
    """A sparse convolution that encodes position, attention and an MLP, each added to its input."""

    def __init__(
        self, channels: int, num_heads: int, patch_size: int, index: int, drop_path: float, settings: BlockSettings
    ) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.pre_norm = settings.pre_norm
        make_norm = settings.make_norm
        gain = settings.layer_scale
        hidden = int(channels * settings.mlp_ratio)
        self.cpe = Layers(SubmanifoldConv3d(channels, channels, 3), nn.Linear(channels, channels), make_norm(channels))
        self.norm1 = Layers(make_norm(channels))
        self.ls1 = nn.Identity() if gain is None else nn.Sequential(LayerScale(channels, gain))
        self.attn = PatchAttention(channels, num_heads, patch_size, index, settings)
        self.norm2 = Layers(make_norm(channels))
        self.ls2 = nn.Identity() if gain is None else nn.Sequential(LayerScale(channels, gain))
        mlp = OrderedDict(
            fc1=nn.Linear(channels, hidden),
            act=nn.GELU(),
            drop1=nn.Dropout(settings.proj_drop),
            fc2=nn.Linear(hidden, channels),
            drop2=nn.Dropout(settings.proj_drop),
        )
        self.mlp = nn.Sequential(nn.Sequential(mlp))

    def forward(self, features: Tensor, level: Level, convolved: Tensor | None = None) -> Tensor:
        """The convolution reads `convolved` in place of `features`, if that is given."""
        features = features + self.cpe(features if convolved is None else convolved, level)
        if self.pre_norm:
            features = self._add(features, self.ls1(self.attn(self.norm1(features, level), level)))
            return self._add(features, self.ls2(self.mlp(self.norm2(features, level))))
        features = self.norm1(self._add(features, self.ls1(self.attn(features, level))), level)
        return self.norm2(self._add(features, self.ls2(self.mlp(features))), level)

    def _add(self, features: Tensor, branch: Tensor) -> Tensor:
        """In training, each point loses the branch with chance `drop_path`."""
        if not (self.training and self.drop_path):
            return features + branch
        kept = branch.new_empty(len(branch), 1).bernoulli_(1 - self.drop_path)
        with torch.autocast(features.device.type, enabled=False):  # It would first copy both to float32.
            return torch.addcmul(features, branch, kept, value=1 / (1 - self.drop_path))
