"""The encoders of samples that are written as a chat: conversations, questions about images, and captions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pimm.tasks.language.encoders.base import Part, SampleEncoder, as_list, as_text
from pimm.tasks.language.encoders.joining import join_sequences
from pimm.tasks.language.encoders.messages import Message, is_answer, parse_messages
from pimm.tasks.language.encoders.samples import Image, ImageTextSample
from pimm.tasks.language.encoders.text import Piece


class ConversationSampleEncoder(SampleEncoder):
    """Supervises the assistant's turns. Images stand where the image token does, else before the first question."""

    #: Whether what the template writes after the last stop token is supervised too, as TRL does for preferences.
    supervises_ending = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.chat = self._chat_format()

    def conversation(self, sample: Any) -> tuple[Sequence[Message], list[Image]]:
        """The sample's messages and images."""
        messages, inline = parse_messages(sample.messages, self.image_token.token_str)
        return messages, as_list(sample.images) or [image for image in inline if image is not None]

    def encode(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        messages, images = self.conversation(input_sample)
        if not any(map(is_answer, messages)):
            raise ValueError("The conversation has no answer to learn from.")
        messages = self._with_image_tokens(input_sample, messages, len(images))
        sequences = self.chat.sequences(messages, *_template_inputs(input_sample))
        if self.supervises_ending and is_answer(messages[-1]):
            sequences[-1][-1] = Piece(sequences[-1][-1].text, True)
        last_answer = max(index for index, message in enumerate(messages) if is_answer(message))
        self._check_image_places(sequences[-1], self._count_places(messages[:last_answer]) if images else 0)
        encoded = [self._fill_chat(input_sample, replace(output_sample), pieces, images) for pieces in sequences]
        vars(output_sample).update(vars(join_sequences(encoded)))
        return output_sample

    def encode_prompt(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        """An answer that ends the chat is left out."""
        messages, images = self.conversation(input_sample)
        if messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not messages:
            raise ValueError("The conversation has no question to answer.")
        messages = self._with_image_tokens(input_sample, messages, len(images))
        pieces = [Piece(self.chat.prompt(messages, *_template_inputs(input_sample)), False)]
        self._check_image_places(pieces, len(images))
        return self._fill_chat(input_sample, output_sample, pieces, images, keep_last=True)

    def _fill_chat(
        self, sample: object, output: ImageTextSample, pieces: list[Piece], images: list[Image], keep_last: bool = False
    ) -> ImageTextSample:
        """Each sequence begins where the chat does, so its image tokens stand for the first of `images`."""
        parts: list[Part] = []
        remaining = list(images)
        for piece in pieces:
            texts = piece.text.split(self._written_image_token()) if images and not piece.supervised else [piece.text]
            if len(texts) - 1 > len(remaining):
                raise ValueError(f"The chat template writes more image tokens than the sample's {len(images)} images.")
            parts.append(Piece(texts[0], piece.supervised))
            for text in texts[1:]:
                parts += [remaining.pop(0), Piece(text, False)]
        return self.fill(sample, output, parts, add_start=not self.chat.has_template, keep_last=keep_last)

    def _written_image_token(self) -> str:
        """What stands for an image once the chat is written."""
        if self.processor is not None and self.chat.has_template:
            return self.processor.image_token
        return self.image_token.token_str

    def _check_image_places(self, pieces: list[Piece], images: int) -> None:
        places = sum(piece.text.count(self._written_image_token()) for piece in pieces if not piece.supervised)
        if places < images:
            raise ValueError(f"The chat template leaves out {images - places} of the sample's images.")

    def _count_places(self, messages: Sequence[Message]) -> int:
        prompts = (message["content"] for message in messages if message["role"] != "assistant")
        return sum(prompt.count(self.image_token.token_str) for prompt in prompts)

    def _with_image_tokens(self, sample: object, messages: Sequence[Message], images: int) -> Sequence[Message]:
        """The messages with one image token for each image."""
        token = self.image_token.token_str
        places = self._count_places(messages)
        is_plain_text = not images and self.image_processor is None and hasattr(sample, "messages")
        if places == images or is_plain_text:
            return messages
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if places or not questions:
            raise ValueError(
                f"The prompts hold {token} {places} times, but the sample has {images} images. "
                "If that is meant as text, set another multimodal_sample_config.image_token.token_str."
            )
        first = questions[0]
        question = {**messages[first], "content": f"{token}\n" * images + messages[first]["content"]}
        return [*messages[:first], question, *messages[first + 1 :]]


def _template_inputs(sample: object) -> tuple[Sequence[Any], dict[str, Any] | None]:
    """The tools and the template's variables, which only some types of sample have."""
    return getattr(sample, "tools", None) or (), getattr(sample, "chat_template_kwargs", None)


class VQASampleEncoder(ConversationSampleEncoder):
    """Encodes questions and answers, in one turn or several."""

    def conversation(self, sample: Any) -> tuple[Sequence[Message], list[Image]]:
        questions = as_list(sample.context)
        answers = as_list(sample.answers)
        if isinstance(sample.context, str) and len(answers) > 1:
            weights = getattr(sample, "answer_weights", None)
            best = 0 if weights is None else int(np.asarray(weights).argmax())
            answers = [answers[best]]
        if len(questions) != len(answers):
            raise ValueError(f"context has {len(questions)} questions, but there are {len(answers)} answers.")
        messages = []
        for question, answer in zip(questions, answers, strict=True):
            messages.append({"role": "user", "content": as_text(question, "context")})
            messages.append({"role": "assistant", "content": as_text(answer, "answers")})
        return messages, as_list(sample.image)


class CaptioningSampleEncoder(ConversationSampleEncoder):
    """Encodes the caption as the answer to `caption_prompt`."""

    def conversation(self, sample: Any) -> tuple[Sequence[Message], list[Image]]:
        question = {"role": "user", "content": self.multimodal_sample_config.caption_prompt}
        answer = {"role": "assistant", "content": as_text(sample.caption, "caption")}
        return [question, answer], as_list(sample.image)
