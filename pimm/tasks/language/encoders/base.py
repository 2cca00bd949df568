"""The base of the sample encoders: it turns text and images, in reading order, into tensors."""

import numbers
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch

from pimm.tasks.language.encoders.chat import ChatFormat, chat_format
from pimm.tasks.language.encoders.config import SampleSettings, as_sample_config
from pimm.tasks.language.encoders.joining import join_tiles
from pimm.tasks.language.encoders.joint import JointProcessor
from pimm.tasks.language.encoders.processors import image_tiles
from pimm.tasks.language.encoders.samples import Image, ImageTextSample
from pimm.tasks.language.encoders.text import Piece, Tokenizer, start_tokens, tokenize
from pimm.utils.errors import ConfigError

Part = Piece | Image

_IMAGE_TAGS = {None: ("", ""), "": ("", ""), "internvl": ("<img>", "</img>"), "nvlm": ("<Image>", "</Image>")}


class SampleEncoder:
    """Encodes one type of sample. A subclass writes `encode`, usually as one call to `fill`.

    The arguments are those of `MultiModalTaskEncoder`, built. `processor` is its `joint_processor`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        image_processor: Any = None,
        multimodal_sample_config: SampleSettings = None,
        image_tag_type: str | None = None,
        processor: JointProcessor | None = None,
    ) -> None:
        if image_tag_type not in _IMAGE_TAGS:
            raise ConfigError(f"image_tag_type={image_tag_type!r} must be None, 'internvl' or 'nvlm'.")
        self.tokenizer = tokenizer
        self.image_processor = image_processor
        self.multimodal_sample_config = as_sample_config(multimodal_sample_config)
        self.image_tag_type = image_tag_type
        self.image_token = self.multimodal_sample_config.image_token
        self.ignore_place_holder = self.multimodal_sample_config.ignore_place_holder
        self.processor = processor
        self._tags = _IMAGE_TAGS[image_tag_type]
        self._start = start_tokens(tokenizer)

    def encode(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        """Fill `output_sample` from `input_sample`, which stays as it is, and return it."""
        raise NotImplementedError(f"{type(self).__name__} must define encode.")

    def encode_prompt(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        """The same for the part of `input_sample` from which the model is to generate an answer."""
        raise ValueError(f"A {type(input_sample).__name__} holds no prompt to answer.")

    def fill(
        self,
        input_sample: object,
        output_sample: ImageTextSample,
        parts: Iterable[Part],
        add_start: bool = True,
        keep_last: bool = False,
    ) -> ImageTextSample:
        """Encode `parts`, each a `Piece` of text or an image, into `output_sample`, with the labels shifted.

        The last token predicts nothing and goes, unless `keep_last`.
        """
        output_sample.__key__ = getattr(input_sample, "__key__", "")
        tagged = list(self._with_tags(parts))
        if self.processor is not None:
            self._fill_by_processor(output_sample, self.processor, tagged)
        else:
            self._fill_with_tiles(output_sample, tagged, add_start, keep_last)
        return output_sample

    def _chat_format(self) -> ChatFormat:
        if self.processor is None:
            return chat_format(self.tokenizer, self.multimodal_sample_config)
        template = getattr(self.processor.processor, "chat_template", None)
        return chat_format(self.tokenizer, self.multimodal_sample_config, template, takes_parts=True)

    def _fill_with_tiles(self, sample: ImageTextSample, parts: list[Part], add_start: bool, keep_last: bool) -> None:
        placeholder = self.image_token.token_id
        ids: list[int] = []
        supervised: list[bool] = []
        tiles = []
        for is_text, group in groupby(parts, key=lambda part: isinstance(part, Piece)):
            run: list[Any] = list(group)
            if is_text:
                text_ids, flags = tokenize(self.tokenizer, run)
                if placeholder in text_ids:
                    raise ValueError(f"The text holds token {placeholder}, which stands for an image.")
                ids += text_ids
                supervised += flags
                continue
            for image in run:
                tiles.append(image_tiles(self.image_processor, image))
                ids.append(placeholder)
                supervised.append(False)
        if add_start and ids[:1] != self._start:
            ids = self._start + ids
            supervised = [False] * len(self._start) + supervised
        keeps_all = keep_last or len(ids) < 2 or ids[-1] == placeholder
        self._set_tokens(sample, ids, supervised, len(ids) if keeps_all else len(ids) - 1)
        sample.num_image_tiles = [len(image) for image in tiles]
        if tiles:
            sample.images = join_tiles(tiles)

    def _fill_by_processor(self, sample: ImageTextSample, processor: JointProcessor, parts: list[Part]) -> None:
        processed = processor(parts)
        self._set_tokens(sample, processed.ids, processed.supervised, len(processed.ids))
        sample.token_inputs = processed.token_inputs
        sample.image_inputs = processed.image_inputs
        sample.images_end = processed.images_end
        sample.image_tokens = processed.ids.count(processor.image_token_id)

    def _set_tokens(self, sample: ImageTextSample, ids: list[int], supervised: list[bool], kept: int) -> None:
        if not ids:
            raise ValueError("The sample has no text and no image.")
        ignore = self.ignore_place_holder
        tokens = np.array(ids, np.int64)
        labels = np.append(np.where(supervised[1:], tokens[1:], ignore), ignore).astype(np.int64)
        sample.tokens = torch.from_numpy(tokens[:kept])
        sample.labels = torch.from_numpy(labels[:kept])
        sample.loss_mask = (sample.labels != ignore).float()

    def _with_tags(self, parts: Iterable[Part]) -> Iterator[Part]:
        opening, closing = self._tags
        for part in parts:
            if isinstance(part, Piece):
                yield part
            else:
                yield from (Piece(opening, False), part, Piece(closing, False))


def as_text(value: object, name: str) -> str:
    """Labels arrive from JSON and `cls` parts as numbers, and stand for their digits."""
    if not isinstance(value, str | numbers.Real):
        raise TypeError(f"{name} must be text, not {type(value).__name__}.")
    return str(value)


def as_list(value: Any) -> list[Any]:
    """A field that may hold none, one or several. An array of four dimensions is several images."""
    if value is None:
        return []
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 4:
        return list(value)
    return [value]
