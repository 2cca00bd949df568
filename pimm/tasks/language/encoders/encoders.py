"""One encoder for each type of sample. Each lays out text and images; their base turns that into tensors."""

import numbers
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from pimm.tasks.language.encoders.chat import ChatFormat, Messages, is_answer
from pimm.tasks.language.encoders.config import as_sample_config
from pimm.tasks.language.encoders.joint import JointProcessor
from pimm.tasks.language.encoders.processors import image_tiles
from pimm.tasks.language.encoders.records import parse_messages
from pimm.tasks.language.encoders.samples import ImageTextSample, no_images
from pimm.tasks.language.encoders.text import Piece, start_tokens, stop_string, tokenize
from pimm.utils.errors import ConfigError

_IMAGE_TAGS = {None: ("", ""), "": ("", ""), "internvl": ("<img>", "</img>"), "nvlm": ("<Image>", "</Image>")}


class SampleEncoder:
    """Subclasses write `encode`, usually as one call to `fill`. `processor` is the task encoder's `joint_processor`."""

    def __init__(
        self,
        tokenizer: Any,
        image_processor: Any = None,
        multimodal_sample_config: Any = None,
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
        self.processor, self._tags = processor, _IMAGE_TAGS[image_tag_type]
        self._start = start_tokens(tokenizer)

    def encode(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        """Fill `output_sample` from `input_sample`, which stays as it is, and return it."""
        raise NotImplementedError(f"{type(self).__name__} must define encode.")

    def fill(
        self, input_sample: Any, output_sample: ImageTextSample, parts: Iterable[Any], add_start: bool = True
    ) -> ImageTextSample:
        """Encode `parts`, each a `Piece` of text or an image, into `output_sample`, with the labels shifted."""
        output_sample.__key__ = getattr(input_sample, "__key__", "")
        if self.processor is not None:
            return self._fill_by_processor(output_sample, self.processor, list(self._with_tags(parts)))
        ids = list(self._start) if add_start else []
        supervised, tiles = [False] * len(ids), []
        for is_text, run in groupby(self._with_tags(parts), key=lambda part: isinstance(part, Piece)):
            if is_text:
                more, flags = tokenize(self.tokenizer, list(run))
                if self.image_token.token_id in more:
                    raise ValueError(f"The text holds token {self.image_token.token_id}, which stands for an image.")
            else:
                images = [image_tiles(self.image_processor, image) for image in run]
                more, flags = [self.image_token.token_id] * len(images), [False] * len(images)
                tiles += images
            ids += more
            supervised += flags
        # The last token predicts nothing and goes, unless an image depends on it or nothing else is left.
        keeps_last = len(ids) < 2 or ids[-1] == self.image_token.token_id
        self._set_tokens(output_sample, ids, supervised, len(ids) if keeps_last else len(ids) - 1)
        output_sample.num_image_tiles = [len(image) for image in tiles]
        if tiles:
            output_sample.images = join_tiles(tiles)
        return output_sample

    def _fill_by_processor(self, sample: ImageTextSample, processor: JointProcessor, parts: Any) -> ImageTextSample:
        ids, supervised, sample.token_inputs, sample.image_inputs, sample.images_end = processor(parts)
        self._set_tokens(sample, ids, supervised, len(ids))
        sample.image_tokens = ids.count(processor.image_token_id)
        return sample

    def _set_tokens(self, sample: ImageTextSample, ids: list[int], supervised: list[bool], kept: int) -> None:
        if not ids:
            raise ValueError("The sample has no text and no image.")
        ignore = self.ignore_place_holder
        labels = [token if flag else ignore for token, flag in zip(ids[1:], supervised[1:], strict=True)] + [ignore]
        sample.tokens, sample.labels = torch.from_numpy(np.array([ids, labels], np.int64)[:, :kept])
        sample.loss_mask = (sample.labels != ignore).float()

    def _with_tags(self, parts: Iterable[Any]) -> Iterable[Any]:
        opening, closing = self._tags
        for part in parts:
            yield from [part] if isinstance(part, Piece) else [Piece(opening, False), part, Piece(closing, False)]


def join_tiles(images: Sequence[torch.Tensor]) -> torch.Tensor:
    """The tiles of several images or samples as one (tiles, C, H, W). No blank ones are added."""
    present = [tiles for tiles in images if len(tiles)]
    shapes = sorted({tuple(tiles.shape[1:]) for tiles in present})
    if len(shapes) > 1:
        raise ConfigError(f"Tiles have shapes {shapes[:3]}. Make image_processor resize or crop them to one size.")
    return torch.cat(present) if present else no_images()


def _text(value: Any, name: str) -> str:
    """Labels arrive from JSON and `cls` parts as numbers, and stand for their digits."""
    if not isinstance(value, str | numbers.Real):
        raise TypeError(f"{name} must be text, not {type(value).__name__}.")
    return str(value)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 4:
        return list(value)
    return [] if value is None else [value]


class ConversationSampleEncoder(SampleEncoder):
    """Supervises the assistant's turns. Images stand where the image token does, else before the first question."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.chat = ChatFormat(
            self.tokenizer, self.multimodal_sample_config, self.processor and self.processor.processor
        )

    def conversation(self, sample: Any) -> tuple[Messages, list[Any]]:
        """The sample's messages and images."""
        messages, inline = parse_messages(sample.messages, self.image_token.token_str)
        return messages, _as_list(sample.images) or [image for image in inline if image is not None]

    def encode(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        messages, images = self.conversation(input_sample)
        if not any(map(is_answer, messages)):
            raise ValueError("The conversation has no answer to learn from.")
        key, mark = getattr(input_sample, "__key__", ""), self.image_token.token_str
        tools, options = getattr(input_sample, "tools", None), getattr(input_sample, "chat_template_kwargs", None)
        pieces = self.chat.pieces(
            self._with_image_tokens(messages, len(images)), tools or (), options, key, bool(images)
        )
        if images and self.processor is not None and self.chat.has_template:
            mark = self.processor.image_token
        places = sum(piece.text.count(mark) for piece in pieces if not piece.supervised)
        if places and not images and hasattr(input_sample, "messages"):
            encoded = self.fill(input_sample, output_sample, pieces, add_start=not self.chat.has_template)
            self.chat.warn(key, f"a prompt holds {mark}, but the chat has no image. It is read as text.")
            return encoded
        if places != len(images):
            raise ValueError(f"The prompts hold {mark} {places} times, but the sample has {len(images)} images.")
        parts: list[Any] = []
        remaining = iter(images)
        for piece in pieces:
            first, *others = [piece.text] if piece.supervised else piece.text.split(mark)
            parts.append(Piece(first, piece.supervised))
            for text in others:
                parts += [next(remaining), Piece(text, False)]
        return self.fill(input_sample, output_sample, parts, add_start=not self.chat.has_template)

    def _with_image_tokens(self, messages: Messages, images: int) -> Messages:
        mark = self.image_token.token_str
        if not images or any(mark in message["content"] for message in messages if message["role"] != "assistant"):
            return messages
        first = next((turn for turn, message in enumerate(messages) if message["role"] == "user"), None)
        return [
            {**message, "content": f"{mark}\n" * images + message["content"]} if turn == first else message
            for turn, message in enumerate(messages)
        ]


class VQASampleEncoder(ConversationSampleEncoder):
    """Questions and answers, in one turn or several."""

    def conversation(self, sample: Any) -> tuple[Messages, list[Any]]:
        questions, answers = _as_list(sample.context), _as_list(sample.answers)
        if isinstance(sample.context, str) and len(answers) > 1:
            weights = getattr(sample, "answer_weights", None)
            answers = [answers[0 if weights is None else int(np.asarray(weights).argmax())]]
        if len(questions) != len(answers):
            raise ValueError(f"context has {len(questions)} questions, but there are {len(answers)} answers.")
        messages = []
        for question, answer in zip(questions, answers, strict=True):
            messages.append({"role": "user", "content": _text(question, "context")})
            messages.append({"role": "assistant", "content": _text(answer, "answers")})
        return messages, _as_list(sample.image)


class CaptioningSampleEncoder(ConversationSampleEncoder):
    """The caption as the answer to `caption_prompt`."""

    def conversation(self, sample: Any) -> tuple[Messages, list[Any]]:
        question = {"role": "user", "content": self.multimodal_sample_config.caption_prompt}
        return [question, {"role": "assistant", "content": _text(sample.caption, "caption")}], _as_list(sample.image)


class InterleavedSampleEncoder(SampleEncoder):
    """Supervises all text. Neighbouring strings are joined by a space, unless they bring their own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.processor is not None:
            chat = ChatFormat(self.tokenizer, self.multimodal_sample_config, self.processor.processor)
            self._tags = chat.around_image(self.processor.image_token)

    def sequence(self, sample: Any) -> Sequence[Any]:
        """The sample's strings and images, in order."""
        return _as_list(sample.sequence)

    def encode(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        parts: list[Any] = []
        for item in self.sequence(input_sample):
            if not isinstance(item, str):
                parts.append(item)
            elif item:
                before = parts[-1].text[-1] if parts and isinstance(parts[-1], Piece) else " "
                parts.append(Piece(item if before.isspace() or item[0].isspace() else f" {item}", True))
        return self.fill(input_sample, output_sample, parts)


class SimilarityInterleavedEncoder(InterleavedSampleEncoder):
    """Puts each image after its sentence or, with `image_following_text=False`, before it."""

    def sequence(self, sample: Any) -> Sequence[Any]:
        images, texts = _as_list(sample.images), _as_list(sample.texts)
        groups: list[list[Any]] = [[] for _ in texts]
        for image, match in zip(images, _matches(sample, len(images), len(texts)), strict=True):
            groups[match].append(image)
        follows = self.multimodal_sample_config.image_following_text
        sentences = zip((_text(text, "texts") for text in texts), groups, strict=True)
        return [item for text, group in sentences for item in ([text, *group] if follows else [*group, text])]


def _matches(sample: Any, images: int, texts: int) -> list[int]:
    """Each image's sentence. From a matrix: the best one-to-one assignment, and for images left over their best."""
    if not images:
        return []
    if sample.matched_text_indices is not None:
        matches = [int(index) for index in sample.matched_text_indices]
        if len(matches) != images or not all(0 <= index < texts for index in matches):
            raise ValueError(f"matched_text_indices={matches} must name one of {texts} texts for {images} images.")
        return matches
    if sample.similarity_matrix is None:
        raise ValueError("The sample has neither matched_text_indices nor similarity_matrix.")
    from scipy.optimize import linear_sum_assignment

    similarity = np.asarray(sample.similarity_matrix)
    if similarity.shape != (images, texts) or not texts:
        raise ValueError(f"similarity_matrix has shape {similarity.shape}, for {images} images and {texts} texts.")
    best = similarity.argmax(axis=1)
    rows, columns = linear_sum_assignment(similarity, maximize=True)
    best[rows] = columns
    return best.tolist()


class CompletionSampleEncoder(SampleEncoder):
    """Supervises the completion, and the stop token after it."""

    def encode(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        stop = stop_string(self.tokenizer, self.multimodal_sample_config)
        completion = _text(input_sample.completion, "completion").removesuffix(stop) + stop
        pieces = [Piece(_text(input_sample.prompt, "prompt"), False), Piece(completion, True)]
        return self.fill(input_sample, output_sample, pieces)


class TextSampleEncoder(SampleEncoder):
    """Supervises the whole text, and the stop token after it."""

    def encode(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        text = _text(input_sample.text, "text") + stop_string(self.tokenizer, self.multimodal_sample_config)
        return self.fill(input_sample, output_sample, [Piece(text, True)])
