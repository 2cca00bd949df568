"""Samples before and after encoding, under the names and fields that Energon and NeMo give them.

An image is a PIL image, or a tensor or array of uint8, or of floats within 0 and 1.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from pimm.datasets.builder import SAMPLE_TYPES
from pimm.utils.packed import BatchLayout, PackedSeqParams


@dataclass(kw_only=True)
class Sample:
    """`__key__` names the sample in errors. Energon's loader keeps a sample's origin in `__restore_key__`."""

    __key__: str = ""
    __restore_key__: tuple[Any, ...] = ()


@dataclass(kw_only=True)
class VQASample(Sample):
    """Two strings, or two lists for several turns. `image` may also be None or a list.

    One question with several answers is trained on the one with the greatest weight, else on the first.
    """

    image: Any = None
    context: str | list[str]
    answers: str | list[str]
    answer_weights: Any = None


@dataclass(kw_only=True)
class CaptioningSample(Sample):
    image: Any
    caption: str


@dataclass(kw_only=True)
class ConversationSample(Sample):
    """`messages` are dicts of `role` and `content`, or of `from` and `value`. All else goes to the chat template."""

    messages: list[dict[str, Any]]
    images: list[Any] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class CompletionSample(Sample):
    """Two texts that are joined as they are, with no chat template."""

    prompt: str
    completion: str


@dataclass(kw_only=True)
class InterleavedSample(Sample):
    """Strings and images, in reading order."""

    sequence: list[Any]


@dataclass(kw_only=True)
class SimilarityInterleavedSample(Sample):
    """Image i belongs to sentence `matched_text_indices[i]`, or as `similarity_matrix` (images, texts) suggests."""

    images: list[Any]
    texts: list[str]
    matched_text_indices: Any = None
    similarity_matrix: Any = None


@dataclass(kw_only=True)
class TextSample(Sample):
    text: str


RAW_SAMPLE_TYPES = {kind.__name__: kind for kind in Sample.__subclasses__()}
for _kind in RAW_SAMPLE_TYPES.values():
    SAMPLE_TYPES.register_module(module=_kind)


def no_images() -> torch.Tensor:
    return torch.zeros(0, 0, 0, 0)


def _no_integers() -> torch.Tensor:
    return torch.zeros(0, dtype=torch.int64)


@dataclass(kw_only=True)
class ImageTextSample(Sample):
    """An encoded sample. `labels[i]` is the target at `tokens[i]`: the shift is done.

    `images` is (tiles, C, H, W). `tokens` holds one placeholder for each image, and `num_image_tiles` its tiles.
    `extras` go to the model's dict as they are, with one entry for each sample.

    From a model's own processor, `tokens` has each image's tokens in full and `images` is empty. The pixels are among
    `image_inputs`, and `token_inputs` have a value for each token. `image_tokens` counts the images' tokens, which end
    at `images_end`.
    """

    images: torch.Tensor = field(default_factory=no_images)
    tokens: torch.Tensor = field(default_factory=_no_integers)
    labels: torch.Tensor = field(default_factory=_no_integers)
    loss_mask: torch.Tensor = field(default_factory=lambda: torch.zeros(0))
    num_image_tiles: list[int] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    image_inputs: dict[str, Any] = field(default_factory=dict)
    token_inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    image_tokens: int = 0
    images_end: int = 0


@dataclass(kw_only=True)
class PackedImageTextSample(ImageTextSample):
    """Samples end to end, as (1, tokens). The key joins their keys with commas, and each extra is a list."""

    position_ids: torch.Tensor
    packed_seq_params: PackedSeqParams


@dataclass(kw_only=True)
class ImageTextRawBatch:
    """One row for each sample, padded on the right."""

    __keys__: list[str] = field(default_factory=list)
    images: torch.Tensor = field(default_factory=no_images)
    tokens: torch.Tensor
    labels: torch.Tensor
    loss_mask: torch.Tensor
    num_image_tiles: list[int] = field(default_factory=list)
    layout: BatchLayout | None = None
    extras: dict[str, list[Any]] = field(default_factory=dict)
    attention_mask: torch.Tensor | None = None
    image_inputs: dict[str, Any] = field(default_factory=dict)
    token_inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    image_tokens: int = 0
    __restore_key__: tuple[Any, ...] = ()


@dataclass(kw_only=True)
class PackedImageTextRawBatch(ImageTextRawBatch):
    """All packs of a micro-batch in one row, so that none is padded to the length of another."""

    position_ids: torch.Tensor
    packed_seq_params: PackedSeqParams
