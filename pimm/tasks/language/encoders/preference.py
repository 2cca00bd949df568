"""Encodes a prompt with a chosen and a rejected answer, for `HuggingFaceDPO`."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from pimm.datasets.builder import COLLATES
from pimm.tasks.language.encoders.joining import join_sequences, split_sequences
from pimm.tasks.language.encoders.samples import ImageTextSample, PreferenceSample
from pimm.tasks.language.encoders.task_encoder import MultiModalTaskEncoder


@COLLATES.register_module()
class PreferenceEncoder(MultiModalTaskEncoder):
    """Encodes records with `chosen` and `rejected`. It takes the arguments of `MultiModalTaskEncoder`.

    A pair is one sample, so it stays in one pack. Its sequences are the chosen one and then the rejected one. The batch
    has for each sequence `pair_key`, a digest of the pair, and `chosen_sequences`, the number of the pair's that are
    chosen.
    """

    def __init__(self, tokenizer: Any = None, **options: Any) -> None:
        super().__init__(tokenizer, **options)
        self.encoders["ConversationSample"].supervises_ending = True  # type: ignore[attr-defined]

    def encode_sample(self, sample: Any) -> ImageTextSample:
        sample = self._parsed(sample)
        if not isinstance(sample, PreferenceSample):
            raise ValueError(f"Preference training needs chosen and rejected, but this is a {type(sample).__name__}.")
        chosen = split_sequences(super().encode_sample(sample.with_answer(sample.chosen)))
        rejected = split_sequences(super().encode_sample(sample.with_answer(sample.rejected)))
        return _pair(chosen, rejected)

    def split_sample(self, sample: ImageTextSample, length: int, may_cut: bool) -> list[ImageTextSample]:
        """The loss needs both answers at once, so a pair is never split."""
        return [sample]

    def truncate(self, sample: ImageTextSample, length: int) -> ImageTextSample | None:
        """Cut the ends off the longest sequences. None if one is left without any of its answer."""
        sequences = split_sequences(sample)
        kept: dict[int, ImageTextSample] = {}
        for index in sorted(range(len(sequences)), key=lambda index: self.sample_length(sequences[index])):
            cut = super().truncate(sequences[index], length // (len(sequences) - len(kept)))
            if cut is None or not cut.loss_mask.any():
                return None
            kept[index] = cut
            length -= self.sample_length(cut)
        ordered = [kept[index] for index in sorted(kept)]
        chosen = sample.extras["chosen_sequences"]
        return _pair(ordered[:chosen], ordered[chosen:])


def _pair(chosen: Sequence[ImageTextSample], rejected: Sequence[ImageTextSample]) -> ImageTextSample:
    pair = join_sequences([*chosen, *rejected])
    digest = hashlib.blake2b(digest_size=16)
    for tensor in (pair.tokens, pair.labels, pair.images, *pair.image_inputs.values()):
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return replace(pair, extras={**pair.extras, "pair_key": digest.hexdigest(), "chosen_sequences": len(chosen)})
