"""Batches for unified models, whose samples are an und part (text) followed by a gen part (vision, action, sound)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pimm.datasets.builder import COLLATES
from pimm.utils.errors import ConfigError
from pimm.utils.packed import BatchLayout

_MODALITIES = ("vision", "action", "sound")


@COLLATES.register_module()
class TwoStreamCollator:
    """Concatenates each stream, with or without `data.packing`. Nothing is padded here.

    A sample is a dict of `und_tokens` (u,), any of `vision`, `action` and `sound`, each (n, channels), and optionally
    `is_image`. The batch has `und_tokens`, `gen` (the modalities in that order, sample by sample), `gen_modality`
    (0, 1 or 2), `is_image_batch` (all samples are images) and `layout`.
    """

    def __call__(self, samples: Sequence[Any]) -> dict[str, Any]:
        samples = [self.prepare(sample) for sample in samples]
        parts = [(code, sample[name]) for sample in samples for code, name in enumerate(_MODALITIES) if name in sample]
        lengths = tuple(self.sample_length(sample) for sample in samples)
        gen_lengths = tuple(self.sample_length(sample) - len(sample["und_tokens"]) for sample in samples)
        return {
            "und_tokens": torch.cat([sample["und_tokens"] for sample in samples]),
            "gen": torch.cat([values for _, values in parts]),
            "gen_modality": torch.cat([torch.full((len(values),), code) for code, values in parts]),
            "is_image_batch": all(bool(sample.get("is_image", False)) for sample in samples),
            "layout": BatchLayout(lengths, sum(lengths), gen_lengths=gen_lengths),
        }

    def prepare(self, sample: Any) -> dict[str, Any]:
        if not isinstance(sample, Mapping) or "und_tokens" not in sample or not sample.keys() & _MODALITIES:
            raise ConfigError(f"TwoStreamCollator needs dicts of und_tokens and any of {', '.join(_MODALITIES)}.")
        gen = {name: torch.as_tensor(sample[name]).float() for name in _MODALITIES if name in sample}
        return {**sample, **gen, "und_tokens": torch.as_tensor(sample["und_tokens"], dtype=torch.int64)}

    def sample_length(self, sample: Mapping[str, Any]) -> int:
        return sum(len(sample[name]) for name in ("und_tokens", *_MODALITIES) if name in sample)

    def truncate(self, sample: Mapping[str, Any], length: int) -> dict[str, Any] | None:
        """Cuts the text, since an image or a clip is never split. None if the gen part alone is too long."""
        room = length - self.sample_length(sample) + len(sample["und_tokens"])
        if room < 0:
            return None
        return {**sample, "und_tokens": sample["und_tokens"][:room]}
