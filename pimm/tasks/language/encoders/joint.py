"""Text and images through a model's own Hugging Face processor, and the joining of what it returns into batches."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pimm.tasks.language.encoders.sequences import join_padded
from pimm.tasks.language.encoders.text import Piece, covered, joined
from pimm.utils.errors import ConfigError
from pimm.utils.images import ImageSize, to_rgb

_KNOWN_SIZES = 2**16


class Processed(NamedTuple):
    """`token_inputs` have a value for each token. The last image's tokens end at `images_end`."""

    ids: list[int]
    supervised: list[bool]
    token_inputs: dict[str, Tensor]
    image_inputs: dict[str, Tensor]
    images_end: int


class JointProcessor:
    """A processor of transformers, which widens each image's placeholder to the tokens that its model expects."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer
        if getattr(processor, "image_token", None) is None:
            raise ConfigError(f"{type(processor).__name__} has no image_token, so its images have no place in a text.")
        self.image_token = str(processor.image_token)
        own_id = getattr(processor, "image_token_id", None)
        self.image_token_id = self.tokenizer.convert_tokens_to_ids(self.image_token) if own_id is None else own_id
        self._expansions: dict[Any, list[str]] = {}

    def fingerprint(self) -> Any:
        return self.processor

    def __call__(self, parts: Sequence[Any]) -> Processed:
        """`parts` are `Piece`s and images. With `ImageSize`s for images there are the same tokens, but no pixels."""
        images = [part for part in parts if not isinstance(part, Piece)]
        text, _ = joined([part if isinstance(part, Piece) else Piece(self.image_token, False) for part in parts])
        if text.count(self.image_token) != len(images):
            raise ValueError(f"The text holds {self.image_token}, which this model reserves for images.")
        start = self.tokenizer.bos_token
        options = dict(add_special_tokens=not (start and text.startswith(start)), return_offsets_mapping=True)
        if all(isinstance(image, ImageSize) for image in images) and images:
            expansions = self._expansions_for(images)
            outputs = dict(self.tokenizer([_expanded(parts, expansions)[0]], return_tensors="pt", **options))
        else:
            outputs, expansions = self._process(text, [to_rgb(image) for image in images], **options)
        _, spans, last_image = _expanded(parts, expansions)
        ids, offsets = outputs.pop("input_ids"), outputs.pop("offset_mapping")[0].tolist()
        outputs.pop("attention_mask", None)
        by_token = {key: outputs.pop(key)[0] for key in list(outputs) if key.endswith("token_type_ids")}
        images_end = max((n + 1 for n, (_, end) in enumerate(offsets) if 0 < end <= last_image), default=0)
        return Processed(ids[0].tolist(), covered(offsets, spans), by_token, outputs if images else {}, images_end)

    def _process(self, text: str, images: list[Any], **options: Any) -> tuple[dict[str, Any], list[str]]:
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
        from PIL import Image

        key = tuple(map(self._cut, sizes))
        if key not in self._expansions:
            if len(self._expansions) >= _KNOWN_SIZES:
                self._expansions.clear()
            blanks = [Image.new("RGB", (size.width, size.height)) for size in sizes]
            self._expansions[key] = self._process(self.image_token * len(sizes), blanks, return_offsets_mapping=True)[1]
        return self._expansions[key]

    def _cut(self, size: ImageSize) -> Any:
        """What serving engines ask a processor in order to plan, or the size itself where it cannot tell."""
        count = getattr(self.processor, "_get_num_multimodal_tokens", None)
        grid = getattr(self.processor.image_processor, "get_number_of_image_patches", lambda *_: None)
        if count is None:
            return size
        tokens = count(image_sizes=[(size.height, size.width)])["num_image_tokens"]
        return repr((tokens, grid(size.height, size.width, {})))


def _expanded(parts: Sequence[Any], expansions: list[str]) -> tuple[str, list[tuple[int, int]], int]:
    """The text as the processor tokenises it, its supervised spans, and where its last image ends."""
    remaining = iter(expansions)
    pieces = [part if isinstance(part, Piece) else Piece(next(remaining), False) for part in parts]
    ends = accumulate(len(piece.text) for piece in pieces)
    image_ends = [end for end, part in zip(ends, parts, strict=True) if not isinstance(part, Piece)]
    return *joined(pieces), max(image_ends, default=0)


def join_token_inputs(inputs: Sequence[Mapping[str, Tensor]], widths: Sequence[int]) -> dict[str, Tensor]:
    """Each key's rows end to end, filled up to `widths` with 0, which is also what a sample that lacks the key gets."""
    blanks = {key: row.new_zeros(0) for own in inputs for key, row in own.items()}
    return {
        key: join_padded([own.get(key, blank).flatten() for own in inputs], widths, 0) for key, blank in blanks.items()
    }


def join_image_inputs(inputs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each key's tensors along their first dimension, with the others padded by 0, as processors do for a batch."""
    result = {}
    for key in dict.fromkeys(key for own in inputs for key in own):
        tensors = [torch.as_tensor(own[key]) for own in inputs if key in own]
        shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        if all(list(tensor.shape[1:]) == shape for tensor in tensors):
            result[key] = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
            continue
        result[key] = tensors[0].new_zeros(sum(map(len, tensors)), *shape)
        for place, tensor in zip(result[key].split(list(map(len, tensors))), tensors, strict=True):
            place[tuple(map(slice, tensor.shape))] = tensor
    return result
