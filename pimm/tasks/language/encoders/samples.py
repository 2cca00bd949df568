"""Samples before and after encoding, under the names and fields that Energon and NeMo give them.

An image is a PIL image, or a tensor or array of uint8, or of floats within 0 and 1.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image as PillowImage
from torch import Tensor

from pimm.datasets.builder import SAMPLE_TYPES
from pimm.utils.packed import BatchLayout, PackedSeqParams

Image = PillowImage.Image | Tensor | np.ndarray


@dataclass(kw_only=True)
class Sample:
    """The base of all samples. `__key__` names one in errors. Energon keeps its origin in `__restore_key__`."""

    __key__: str = ""
    __restore_key__: tuple[Any, ...] = ()


@dataclass(kw_only=True)
class VQASample(Sample):
    """A question and its answer, or two lists for several turns. `image` may also be None or a list.

    One question with several answers is trained on the one with the greatest weight, else on the first.
    """

    image: Image | list[Image] | None = None
    context: str | list[str]
    answers: str | list[str]
    answer_weights: Any = None


@dataclass(kw_only=True)
class CaptioningSample(Sample):
    """An image and its caption."""

    image: Image
    caption: str


@dataclass(kw_only=True)
class ConversationSample(Sample):
    """A chat. `messages` are dicts of `role` and `content`, or of `from` and `value`. All else goes to the template."""

    messages: list[dict[str, Any]]
    images: list[Image] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class CompletionSample(Sample):
    """Two texts that are joined as they are, with no chat template."""

    prompt: str
    completion: str


@dataclass(kw_only=True)
class PreferenceSample(Sample):
    """A prompt with a better and a worse answer: three lists of messages, or three texts that get no chat template.

    `is_demonstration` says that the record also offers the better answer for plain fine-tuning.
    """

    prompt: str | list[dict[str, Any]]
    chosen: str | list[dict[str, Any]]
    rejected: str | list[dict[str, Any]]
    images: list[Image] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    is_demonstration: bool = False

    def with_answer(self, answer: str | list[dict[str, Any]]) -> "ConversationSample | CompletionSample":
        """The prompt and one answer as a sample, in which only that answer is supervised."""
        if isinstance(self.prompt, str) and isinstance(answer, str):
            return CompletionSample(__key__=self.__key__, prompt=self.prompt, completion=answer)
        if isinstance(self.prompt, str) or isinstance(answer, str):
            raise TypeError("prompt, chosen and rejected must all be texts, or all be lists of messages.")
        return ConversationSample(
            __key__=self.__key__,
            messages=[*({**message, "weight": 0} for message in self.prompt), *answer],
            images=self.images,
            tools=self.tools,
            chat_template_kwargs=self.chat_template_kwargs,
        )


@dataclass(kw_only=True)
class InterleavedSample(Sample):
    """Strings and images, in reading order."""

    sequence: list[str | Image]


@dataclass(kw_only=True)
class SimilarityInterleavedSample(Sample):
    """Image i belongs to sentence `matched_text_indices[i]`, or as `similarity_matrix` (images, texts) suggests."""

    images: list[Image]
    texts: list[str]
    matched_text_indices: Any = None
    similarity_matrix: Any = None


@dataclass(kw_only=True)
class TextSample(Sample):
    """A plain document."""

    text: str


for _raw_type in Sample.__subclasses__():
    SAMPLE_TYPES.register_module(module=_raw_type)


def no_images() -> Tensor:
    return torch.zeros(0, 0, 0, 0)


def _no_integers() -> Tensor:
    return torch.zeros(0, dtype=torch.int64)


class SequenceSize(NamedTuple):
    """The share of a sample's fields that one of its sequences takes. `image_inputs` has the rows of each key."""

    tokens: int
    images: int
    image_inputs: dict[str, int]
    image_tokens: int
    images_end: int


@dataclass(kw_only=True)
class ImageTextSample(Sample):
    """An encoded sample. `labels[i]` is the target at `tokens[i]`: the shift is done.

    `images` is (tiles, C, H, W). `tokens` holds one placeholder for each image, and `num_image_tiles` its tiles.
    `extras` go to the model's dict as they are, with one entry for each sequence.

    From a model's own processor, `tokens` has each image's tokens in full and `images` is empty. The pixels are among
    `image_inputs`, and `token_inputs` have a value for each token. `image_tokens` counts the images' tokens, which end
    at `images_end`.

    Most samples are one sequence. A preference pair, or a chat whose template rewrites earlier turns, is several that
    do not see one another. They lie end to end, and `sequence_sizes` tells them apart. A sample that `is_document` may
    be cut anywhere, to be spread over packs.
    """

    images: Tensor = field(default_factory=no_images)
    tokens: Tensor = field(default_factory=_no_integers)
    labels: Tensor = field(default_factory=_no_integers)
    loss_mask: Tensor = field(default_factory=lambda: torch.zeros(0))
    num_image_tiles: list[int] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)
    image_inputs: dict[str, Any] = field(default_factory=dict)
    token_inputs: dict[str, Tensor] = field(default_factory=dict)
    image_tokens: int = 0
    images_end: int = 0
    sequence_sizes: tuple[SequenceSize, ...] = ()
    is_document: bool = False


@dataclass(kw_only=True)
class PackedImageTextSample(ImageTextSample):
    """Samples end to end, as (1, tokens). The key joins their keys with commas, and each extra is a list."""

    position_ids: Tensor
    packed_seq_params: PackedSeqParams
    sequences_per_sample: tuple[int, ...] = ()
    image_input_rows: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(kw_only=True)
class ImageTextRawBatch:
    """A batch with one row for each sequence, padded on the right."""

    __keys__: list[str] = field(default_factory=list)
    images: Tensor = field(default_factory=no_images)
    tokens: Tensor
    labels: Tensor
    loss_mask: Tensor
    num_image_tiles: list[int] = field(default_factory=list)
    layout: BatchLayout | None = None
    extras: dict[str, list[Any]] = field(default_factory=dict)
    attention_mask: Tensor | None = None
    image_inputs: dict[str, Any] = field(default_factory=dict)
    token_inputs: dict[str, Tensor] = field(default_factory=dict)
    image_tokens: int = 0
    __restore_key__: tuple[Any, ...] = ()


@dataclass(kw_only=True)
class PackedImageTextRawBatch(ImageTextRawBatch):
    """A batch with all its packs in one row, so that none is padded to the length of another.

    `image_input_rows` has, for each key of `image_inputs`, the number of its rows that belong to each sequence.
    """

    position_ids: Tensor
    packed_seq_params: PackedSeqParams
    image_input_rows: dict[str, tuple[int, ...]] = field(default_factory=dict)
