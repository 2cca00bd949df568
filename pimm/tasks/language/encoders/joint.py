"""Text and images through a model's own Hugging Face processor."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from pimm.tasks.language.encoders.text import Piece, Span, covered, joined
from pimm.utils.errors import ConfigError
from pimm.utils.images import ImageSize, to_rgb

_KNOWN_SIZES = 2**16


class Processed(NamedTuple):
    """One sequence. `token_inputs` have a value for each token. The last image's tokens end at `images_end`."""

    ids: list[int]
    supervised: list[bool]
    token_inputs: dict[str, Tensor]
    image_inputs: dict[str, Tensor]
    images_end: int


class _ExpandedText(NamedTuple):
    """The text as the processor tokenises it, its supervised spans, and the character at which its last image ends."""

    text: str
    spans: list[Span]
    images_end: int


class JointProcessor:
    """A processor of transformers, which widens each image's placeholder to the tokens that its model expects."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        if getattr(processor, "image_token", None) is None:
            raise ConfigError(f"{type(processor).__name__} has no image_token, so its images have no place in a text.")
        self.image_token = str(processor.image_token)
        token_id = getattr(processor, "image_token_id", None)
        if token_id is None:
            token_id = self.tokenizer.convert_tokens_to_ids(self.image_token)
        self.image_token_id: int = token_id
        self._expansions: dict[Hashable, list[str]] = {}

    def fingerprint(self) -> object:
        return self.processor

    def __call__(self, parts: Sequence[Any]) -> Processed:
        """`parts` are `Piece`s and images. With `ImageSize`s for images there are the same tokens, but no pixels."""
        images = [part for part in parts if not isinstance(part, Piece)]
        text = _expanded(parts, [self.image_token] * len(images)).text
        if text.count(self.image_token) != len(images):
            raise ValueError(f"The text holds {self.image_token}, which this model reserves for images.")
        start = self.tokenizer.bos_token
        has_start = bool(start) and text.startswith(start)
        options = dict(add_special_tokens=not has_start, return_offsets_mapping=True)
        if images and all(isinstance(image, ImageSize) for image in images):
            expanded = _expanded(parts, self._expansions_for(images))
            outputs = dict(self.tokenizer([expanded.text], return_tensors="pt", **options))
        else:
            outputs, expansions = self._process(text, [to_rgb(image) for image in images], **options)
            expanded = _expanded(parts, expansions)

        ids = outputs.pop("input_ids")[0].tolist()
        offsets = outputs.pop("offset_mapping")[0].tolist()
        outputs.pop("attention_mask", None)
        token_inputs = {key: outputs.pop(key)[0] for key in list(outputs) if key.endswith("token_type_ids")}
        through_images = [count for count, (_, end) in enumerate(offsets, 1) if 0 < end <= expanded.images_end]
        return Processed(
            ids=ids,
            supervised=covered(offsets, expanded.spans),
            token_inputs=token_inputs,
            image_inputs=outputs if images else {},
            images_end=max(through_images, default=0),
        )

    def _process(self, text: str, images: list[Image.Image], **options: Any) -> tuple[dict[str, Any], list[str]]:
        """The processor's outputs, and what it wrote for each image."""
        if images:
            options |= dict(images=[images], return_text_replacement_offsets=True)
        outputs = dict(self.processor(text=[text], return_tensors="pt", **options))
        replacements = (outputs.pop("text_replacement_offsets", None) or [[]])[0]
        if len(replacements) != len(images) or "offset_mapping" not in outputs:
            raise ConfigError(
                f"{type(self.processor).__name__} does not say where it puts each image's tokens "
                "(return_text_replacement_offsets), so the answers cannot be located. Upgrade transformers."
            )
        return outputs, [entry["replacement"] for entry in replacements]

    def _expansions_for(self, sizes: list[ImageSize]) -> list[str]:
        """Blank images of these sizes are processed, once for each way in which the processor cuts images up."""
        key = tuple(map(self._cut, sizes))
        if key not in self._expansions:
            if len(self._expansions) >= _KNOWN_SIZES:
                self._expansions.clear()
            blanks = [Image.new("RGB", (size.width, size.height)) for size in sizes]
            _, expansions = self._process(self.image_token * len(sizes), blanks, return_offsets_mapping=True)
            self._expansions[key] = expansions
        return self._expansions[key]

    def _cut(self, size: ImageSize) -> Hashable:
        """What serving engines ask a processor in order to plan, or the size itself where it cannot tell."""
        count_tokens = getattr(self.processor, "_get_num_multimodal_tokens", None)
        count_patches = getattr(self.processor.image_processor, "get_number_of_image_patches", None)
        if count_tokens is None:
            return size
        tokens = count_tokens(image_sizes=[(size.height, size.width)])["num_image_tokens"]
        patches = None if count_patches is None else count_patches(size.height, size.width, {})
        return repr((tokens, patches))


def _expanded(parts: Sequence[Any], expansions: list[str]) -> _ExpandedText:
    remaining = iter(expansions)
    pieces = []
    length = 0
    images_end = 0
    for part in parts:
        pieces.append(part if isinstance(part, Piece) else Piece(next(remaining), False))
        length += len(pieces[-1].text)
        if not isinstance(part, Piece):
            images_end = length
    return _ExpandedText(*joined(pieces), images_end)
