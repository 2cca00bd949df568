"""The encoders of samples that get no chat template: plain text, completions, and text interleaved with images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pimm.tasks.language.encoders.base import Part, SampleEncoder, as_list, as_text
from pimm.tasks.language.encoders.samples import Image, ImageTextSample
from pimm.tasks.language.encoders.text import Piece, stop_string


class TextSampleEncoder(SampleEncoder):
    """Supervises the whole text, and the stop token after it."""

    def encode(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        stop = stop_string(self.tokenizer, self.multimodal_sample_config)
        text = as_text(input_sample.text, "text").removesuffix(stop) + stop
        output_sample.is_document = True
        return self.fill(input_sample, output_sample, [Piece(text, True)])

    def encode_prompt(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        prompt = Piece(as_text(input_sample.text, "text"), False)
        return self.fill(input_sample, output_sample, [prompt], keep_last=True)


class CompletionSampleEncoder(SampleEncoder):
    """Supervises the completion, and the stop token after it."""

    def encode(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        stop = stop_string(self.tokenizer, self.multimodal_sample_config)
        prompt = Piece(as_text(input_sample.prompt, "prompt"), False)
        completion = Piece(as_text(input_sample.completion, "completion").removesuffix(stop) + stop, True)
        return self.fill(input_sample, output_sample, [prompt, completion])

    def encode_prompt(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        prompt = Piece(as_text(input_sample.prompt, "prompt"), False)
        return self.fill(input_sample, output_sample, [prompt], keep_last=True)


class InterleavedSampleEncoder(SampleEncoder):
    """Supervises all text. Neighbouring strings are joined by a space, unless they bring their own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.processor is not None:
            self._tags = self._chat_format().around_image(self.processor.image_token)

    def sequence(self, sample: Any) -> Sequence[str | Image]:
        """The sample's strings and images, in order."""
        return as_list(sample.sequence)

    def encode(self, input_sample: Any, output_sample: ImageTextSample) -> ImageTextSample:
        parts: list[Part] = []
        for item in self.sequence(input_sample):
            if not isinstance(item, str):
                parts.append(item)
            elif item:
                follows_word = bool(parts) and isinstance(parts[-1], Piece) and not parts[-1].text[-1].isspace()
                space = " " if follows_word and not item[0].isspace() else ""
                parts.append(Piece(space + item, True))
        return self.fill(input_sample, output_sample, parts)


class SimilarityInterleavedEncoder(InterleavedSampleEncoder):
    """Puts each image after its sentence or, with `image_following_text=False`, before it."""

    def sequence(self, sample: Any) -> Sequence[str | Image]:
        images = as_list(sample.images)
        texts = [as_text(text, "texts") for text in as_list(sample.texts)]
        groups: list[list[Image]] = [[] for _ in texts]
        for image, match in zip(images, _matches(sample, len(images), len(texts)), strict=True):
            groups[match].append(image)
        items: list[str | Image] = []
        for text, group in zip(texts, groups, strict=True):
            items += [text, *group] if self.multimodal_sample_config.image_following_text else [*group, text]
        return items


def _matches(sample: Any, images: int, texts: int) -> list[int]:
    """Each image's sentence. From a matrix: the best one-to-one assignment, and for images left over their best."""
    from scipy.optimize import linear_sum_assignment

    if not images:
        return []
    if sample.matched_text_indices is not None:
        matches = [int(index) for index in sample.matched_text_indices]
        if len(matches) != images or not all(0 <= index < texts for index in matches):
            raise ValueError(f"matched_text_indices={matches} must name one of {texts} texts for {images} images.")
        return matches
    if sample.similarity_matrix is None:
        raise ValueError("The sample has neither matched_text_indices nor similarity_matrix.")
    similarity = np.asarray(sample.similarity_matrix)
    if similarity.shape != (images, texts) or not texts:
        raise ValueError(f"similarity_matrix has shape {similarity.shape}, for {images} images and {texts} texts.")
    best = similarity.argmax(axis=1)
    rows, columns = linear_sum_assignment(similarity, maximize=True)
    best[rows] = columns
    return best.tolist()
