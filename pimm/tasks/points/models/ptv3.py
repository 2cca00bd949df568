"""Point Transformer V3 (arXiv 2312.10035) in plain PyTorch, with Pointcept's arguments and parameter names.

It differs from Pointcept's in two ways. The curves' depth and the patch size are taken per cloud, so a cloud gets the
result that it would get alone, and `enable_flash` changes nothing. And eval mode never shuffles the curves.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from pimm.models.builder import MODELS
from pimm.tasks.points.models.blocks import Block, BlockSettings, Layers, MakeNorm, PDNorm
from pimm.tasks.points.models.curves import CURVES
from pimm.tasks.points.models.level import Level, measure
from pimm.tasks.points.models.point import Point, PointModule, shuffled
from pimm.tasks.points.models.sparse_conv import SubmanifoldConv3d
from pimm.tasks.points.models.stages import DecoderStage, EncoderStage, GridPooling, SerializedPooling, Unpooling
from pimm.utils.errors import ConfigError


class _Sizes(NamedTuple):
    """The encoder's or the decoder's arguments, with one entry per stage, the finest first."""

    depths: Sequence[int]
    channels: Sequence[int]
    num_head: Sequence[int]
    patch_size: Sequence[int]

    def check(self, prefix: str, stages: int) -> None:
        for name, values in self._asdict().items():
            if len(values) != stages:
                raise ConfigError(f"{prefix}_{name}={values} must have {stages} entries, given the length of stride.")
        if any(heads < 1 or channels % heads for channels, heads in zip(self.channels, self.num_head, strict=True)):
            raise ConfigError(f"{prefix}_num_head={self.num_head} must divide {prefix}_channels={self.channels}.")
        if any(size < 1 for size in self.patch_size):
            raise ConfigError(f"{prefix}_patch_size={self.patch_size} must all be at least 1.")

    def blocks(self, stage: int, drop_path: float, settings: BlockSettings, falling: bool = False) -> list[Block]:
        """The rate of drop path rises evenly from the finest stage to the coarsest."""
        first = sum(self.depths[:stage])
        rates = [drop_path * (first + index) / max(sum(self.depths) - 1, 1) for index in range(self.depths[stage])]
        if falling:
            rates.reverse()
        return [
            Block(self.channels[stage], self.num_head[stage], self.patch_size[stage], index, rate, settings)
            for index, rate in enumerate(rates)
        ]


class Embedding(nn.Module):
    """The stem. With `mask_token`, a learnt vector replaces the points that the batch's `mask` marks."""

    def __init__(self, channels: int, mask_token: bool | None, **stem: nn.Module) -> None:
        super().__init__()
        self.reads_mask = mask_token is not None
        self.mask_token = nn.Parameter(torch.zeros(1, channels)) if mask_token else None
        self.stem = Layers(OrderedDict(**stem, act=nn.GELU()))

    def forward(self, features: Tensor, level: Level) -> Tensor:
        features = self.stem(features, level)
        if not (self.reads_mask and "mask" in level.point):
            return features
        if self.mask_token is None:
            raise ConfigError("The batch has a 'mask', which needs mask_token=True.")
        return torch.where(level.point.mask[:, None], self.mask_token.to(features.dtype), features)


class _PointTransformer(PointModule):
    """A U-Net of attention over patches of points that follow each other on a space-filling curve.

    The batch needs `feat`, `offset` and `grid_coord`, or `coord` and `grid_size` in place of the last. Its
    `curve_seed`, if any, decides how training shuffles the curves. The result is a `Point` with the input's points.
    Without a decoder it is the coarsest level, which leads to the finer ones by `pooling_parent` and `pooling_inverse`.

    Args:
        in_channels: The width of `feat`.
        order: The curves that the blocks take in turn: "z", "z-trans", "hilbert" and "hilbert-trans".
        stride: How much coarser each stage is than the one before.
        enc_depths, dec_depths: The blocks in each stage of the encoder and the decoder, the finest first.
        enc_channels, dec_channels: Each stage's width.
        enc_num_head, dec_num_head: Each stage's attention heads.
        enc_patch_size, dec_patch_size: How many points attend to each other.
        mlp_ratio: The width of a block's MLP, as a multiple of the block's.
        qkv_bias: Queries, keys and values have a bias.
        qk_scale: Multiplies the attention's scores. By default one over the root of a head's width.
        attn_drop, proj_drop: The dropout of the attention's weights, and of the branches' outputs.
        drop_path: The chance that a point skips a branch of the deepest block. It is 0 for the first.
        pre_norm: Each norm comes before its branch, and not after the sum.
        shuffle_orders: Training shuffles the curves at the input. It always does after pooling.
        enable_rpe: Adds a learnt bias for relative position to the attention.
        enable_flash: Has no effect. torch picks the attention kernel, and `enable_amp` its precision.
        upcast_attention, upcast_softmax: Either runs attention in float32.
    """

    embedding: Embedding
    traceable = False
    pools_along_curves = False

    def __init__(self, in_channels: int, order: str | Sequence[str], shuffle_orders: bool, drop_path: float) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.shuffle_orders = shuffle_orders
        self.drop_path = drop_path
        self.order = [order] if isinstance(order, str) else list(order)
        if not self.order or not set(self.order) <= set(CURVES):
            raise ConfigError(f"order={order!r} must name one or more of {', '.join(CURVES)}.")
        if not 0 <= drop_path < 1:
            raise ConfigError(f"drop_path={drop_path} must be at least 0 and below 1.")

    def _add_encoder(
        self, sizes: _Sizes, stride: Sequence[int], settings: BlockSettings, pooling: Callable[..., nn.Module]
    ) -> None:
        if any(not isinstance(step, int) or step < 1 for step in stride):
            raise ConfigError(f"stride={stride} must be whole numbers above 0.")
        sizes.check("enc", len(stride) + 1)
        self.stride = list(stride)
        self.enc = nn.ModuleDict()
        self.dec = nn.ModuleDict()
        for stage in range(len(stride) + 1):
            down = None
            if stage > 0:
                down = pooling(sizes.channels[stage - 1], sizes.channels[stage], stride[stage - 1])
            self.enc[f"enc{stage}"] = EncoderStage(down, sizes.blocks(stage, self.drop_path, settings))

    def _add_decoder(
        self, sizes: _Sizes, skips: Sequence[int], settings: BlockSettings, make_norm: MakeNorm, convolves_skip: bool
    ) -> None:
        sizes.check("dec", len(skips) - 1)
        channels = [*sizes.channels, skips[-1]]
        for stage in reversed(range(len(skips) - 1)):
            up = Unpooling(channels[stage + 1], skips[stage], channels[stage], make_norm)
            blocks = sizes.blocks(stage, self.drop_path, settings, falling=True)
            self.dec[f"dec{stage}"] = DecoderStage(up, blocks, convolves_skip)

    def forward(self, batch: Mapping[str, Any]) -> Point:
        point = Point(batch)
        if point.feat.shape[1] != self.in_channels:
            raise ConfigError(f"in_channels={self.in_channels}, but Collect's feat_keys give {point.feat.shape[1]}.")
        level = Level(point, self.order, measure(point, self.stride, self.pools_along_curves))
        if "curve_seed" in point:
            level.generator = torch.Generator().manual_seed(point.curve_seed)
        if self.training and self.shuffle_orders:
            level.orders = shuffled(self.order, level.generator)
        features = self.embedding(point.feat, level)
        levels = []
        for stage in self.enc.values():
            features, level = stage(features, level)
            level.point.feat = features
            levels.append(level)
        for stage in self.dec.values():
            coarse = levels.pop()
            level = levels[-1]
            level.point.feat = stage(coarse.point.feat, coarse, level.point.feat, level)
            del coarse.point["pooling_parent"]
            if self.traceable:
                level.point.unpooling_parent = coarse.point
        return level.point


@MODELS.register_module("PT-v3m1")
class PointTransformerV3(_PointTransformer):
    """The original: a sparse convolution as its stem, batch norm between stages, and pooling along the curves.

    Its batch norm makes training depend on how a batch is split. Each `stride` is a power of two.

    Args:
        enc_mode: Leaves out the decoder. `cls_mode` is its older name.
        pdnorm_bn: One batch norm for each of `pdnorm_conditions`, chosen by the batch's `condition`.
        pdnorm_ln: The same for the layer norms.
        pdnorm_decouple: Must be True.
        pdnorm_adaptive: The batch's `context` also shifts and scales those norms' results.
        pdnorm_affine: Whether those norms have a gain and a bias.
    """

    pools_along_curves = True

    def __init__(
        self,
        in_channels: int = 6,
        order: str | Sequence[str] = ("z", "z-trans"),
        stride: Sequence[int] = (2, 2, 2, 2),
        enc_depths: Sequence[int] = (2, 2, 2, 6, 2),
        enc_channels: Sequence[int] = (32, 64, 128, 256, 512),
        enc_num_head: Sequence[int] = (2, 4, 8, 16, 32),
        enc_patch_size: Sequence[int] = (48, 48, 48, 48, 48),
        dec_depths: Sequence[int] = (2, 2, 2, 2),
        dec_channels: Sequence[int] = (64, 64, 128, 256),
        dec_num_head: Sequence[int] = (4, 4, 8, 16),
        dec_patch_size: Sequence[int] = (48, 48, 48, 48),
        mlp_ratio: float = 4,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        drop_path: float = 0.3,
        pre_norm: bool = True,
        shuffle_orders: bool = True,
        enable_rpe: bool = False,
        enable_flash: bool = True,
        upcast_attention: bool = False,
        upcast_softmax: bool = False,
        enc_mode: bool = False,
        pdnorm_bn: bool = False,
        pdnorm_ln: bool = False,
        pdnorm_decouple: bool = True,
        pdnorm_adaptive: bool = False,
        pdnorm_affine: bool = True,
        pdnorm_conditions: Sequence[str] = ("ScanNet", "S3DIS", "Structured3D"),
        cls_mode: bool = False,
    ) -> None:
        super().__init__(in_channels, order, shuffle_orders, drop_path)
        if any(isinstance(step, int) and step & (step - 1) for step in stride):
            raise ConfigError(f"stride={stride} must be powers of two. PT-v3m2 takes any.")
        if (pdnorm_bn or pdnorm_ln) and not pdnorm_decouple:
            raise ConfigError("pdnorm_decouple=False is not supported. Pointcept cannot run it either.")
        batch_norm: MakeNorm = partial(nn.BatchNorm1d, eps=1e-3, momentum=0.01, affine=pdnorm_affine or not pdnorm_bn)
        layer_norm: MakeNorm = partial(nn.LayerNorm, elementwise_affine=pdnorm_affine or not pdnorm_ln)
        per_condition = partial(PDNorm, conditions=pdnorm_conditions, adaptive=pdnorm_adaptive)
        if pdnorm_bn:
            batch_norm = partial(per_condition, make_norm=batch_norm)
        if pdnorm_ln:
            layer_norm = partial(per_condition, make_norm=layer_norm)
        upcast = upcast_attention or upcast_softmax
        settings = BlockSettings(
            layer_norm, mlp_ratio, qkv_bias, qk_scale, attn_drop, proj_drop, pre_norm, enable_rpe, upcast
        )

        conv = SubmanifoldConv3d(in_channels, enc_channels[0], 5, bias=False)
        self.embedding = Embedding(enc_channels[0], None, conv=conv, norm=batch_norm(enc_channels[0]))
        encoder = _Sizes(enc_depths, enc_channels, enc_num_head, enc_patch_size)
        self._add_encoder(encoder, stride, settings, partial(SerializedPooling, make_norm=batch_norm))
        if not (enc_mode or cls_mode):
            decoder = _Sizes(dec_depths, dec_channels, dec_num_head, dec_patch_size)
            self._add_decoder(decoder, enc_channels, settings, batch_norm, convolves_skip=True)


@MODELS.register_module("PT-v3m2")
class PointTransformerV3m2(_PointTransformer):
    """Sonata's backbone (arXiv 2503.16429): a linear stem, layer norm throughout, and pooling on the grid.

    Args:
        layer_scale: The initial value of a learnt gain on each branch, or None for no gains.
        traceable: Each level of the decoder links to the coarser one, as `unpooling_parent`.
        mask_token: A learnt vector replaces the points that the batch's `mask` marks.
        enc_mode: Leaves out the decoder. `DefaultSegmentorV2` then joins all levels, for `sum(enc_channels)` channels.
        freeze_encoder: Trains the decoder alone.
        cpe_first_layer_only: Must be False, as must `cpe_shared_weight`. Panda's configs name both.
    """

    def __init__(
        self,
        in_channels: int = 6,
        order: str | Sequence[str] = ("z", "z-trans"),
        stride: Sequence[int] = (2, 2, 2, 2),
        enc_depths: Sequence[int] = (2, 2, 2, 6, 2),
        enc_channels: Sequence[int] = (32, 64, 128, 256, 512),
        enc_num_head: Sequence[int] = (2, 4, 8, 16, 32),
        enc_patch_size: Sequence[int] = (48, 48, 48, 48, 48),
        dec_depths: Sequence[int] = (2, 2, 2, 2),
        dec_channels: Sequence[int] = (64, 64, 128, 256),
        dec_num_head: Sequence[int] = (4, 4, 8, 16),
        dec_patch_size: Sequence[int] = (48, 48, 48, 48),
        mlp_ratio: float = 4,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        drop_path: float = 0.3,
        layer_scale: float | None = None,
        pre_norm: bool = True,
        shuffle_orders: bool = True,
        enable_rpe: bool = False,
        enable_flash: bool = True,
        upcast_attention: bool = False,
        upcast_softmax: bool = False,
        traceable: bool = False,
        mask_token: bool = False,
        enc_mode: bool = False,
        freeze_encoder: bool = False,
        cpe_first_layer_only: bool = False,
        cpe_shared_weight: bool = False,
    ) -> None:
        if cpe_first_layer_only or cpe_shared_weight:
            raise ConfigError("cpe_first_layer_only=True and cpe_shared_weight=True are not supported.")
        super().__init__(in_channels, order, shuffle_orders, drop_path)
        self.traceable = traceable
        norm = nn.LayerNorm
        upcast = upcast_attention or upcast_softmax
        settings = BlockSettings(
            norm, mlp_ratio, qkv_bias, qk_scale, attn_drop, proj_drop, pre_norm, enable_rpe, upcast, layer_scale
        )

        linear = nn.Linear(in_channels, enc_channels[0])
        self.embedding = Embedding(enc_channels[0], mask_token, linear=linear, norm=norm(enc_channels[0]))
        encoder = _Sizes(enc_depths, enc_channels, enc_num_head, enc_patch_size)
        self._add_encoder(encoder, stride, settings, partial(GridPooling, make_norm=norm, orders=self.order))
        if not enc_mode:
            decoder = _Sizes(dec_depths, dec_channels, dec_num_head, dec_patch_size)
            self._add_decoder(decoder, enc_channels, settings, norm, convolves_skip=False)
        for module in self.modules():
            if isinstance(module, nn.Linear | SubmanifoldConv3d):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        # With no bias at all, a cloud whose features are 0 meets every layer norm with zero variance, and its gradient
        # overflows.
        nn.init.normal_(linear.bias, std=0.02)
        if freeze_encoder:
            self.embedding.requires_grad_(False)
            self.enc.requires_grad_(False)

    def pooled(self, batch: Mapping[str, Any], times: int) -> Point:
        """The encoder's points after that many poolings, without their features."""
        point = Point(batch)
        level = Level(point, self.order, measure(point, self.stride, along_curves=False))
        for stage in range(1, times + 1):
            level = cast(GridPooling, self.enc[f"enc{stage}"].down).coarsen(level)
        return level.point
