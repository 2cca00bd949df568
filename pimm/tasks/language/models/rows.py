"""A batch of plain tokens as a transformers model takes it, and the way from a pack to one row for each sample."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pimm.tasks.language.models.attention import to_device
from pimm.tasks.language.models.tokens import segment_positions
from pimm.utils.packed import find_layout


class Rows:
    """Where the samples of a packed or padded batch lie, among its positions laid end to end.

    `lengths` are the samples' real lengths, and `widths` those with their padding.
    """

    def __init__(self, batch: Mapping[str, Any]) -> None:
        tokens, self.params = batch["tokens"], batch.get("packed_seq_params")
        if self.params is not None:
            self.lengths, self.widths = self.params.seqlens, self.params.seqlens_padded
        else:
            layout, self.widths = find_layout(batch), (tokens.shape[1],) * len(tokens)
            self.lengths = self.widths if layout is None else layout.lengths
        self.samples, self.positions = segment_positions(self.widths, tokens.device)

    def real_samples(self) -> Tensor:
        """Each position's sample, or the number of samples where it is padding."""
        lengths = to_device(np.array(self.lengths), self.samples.device)
        return self.samples.masked_fill(self.positions >= lengths[self.samples], len(self.lengths))

    def unpack(self, values: Tensor) -> Tensor:
        """(1, positions) as (samples, the longest real length), padded on the right with 0."""
        rows = values.new_zeros(len(self.widths), max(self.widths))
        rows[self.samples, self.positions] = values[0]
        return rows[:, : max(self.lengths)]

    def repack(self, rows: Tensor) -> Tensor:
        """(samples, length, ...) as (1, positions, ...). Padding repeats some value of its row."""
        return rows[self.samples, self.positions.clamp(max=rows.shape[1] - 1)][None]

    def packed_positions(self, model: Any, by_token: Mapping[str, Tensor], images: Mapping[str, Any]) -> Tensor:
        """The positions that `model` gives each sample alone: (1, T), or (3, 1, T) where images have three."""
        locate = getattr(model.base_model, "get_rope_index", None)
        if locate is None or not images:
            return self.positions.clamp(max=max(self.lengths) - 1)[None]  # Padding may reach past the model's last.
        mask = self.unpack(torch.ones_like(by_token["input_ids"]))
        offered = {**images, **{key: self.unpack(values) for key, values in by_token.items()}, "attention_mask": mask}
        known = inspect.signature(locate).parameters
        positions, _ = locate(**{key: value for key, value in offered.items() if key in known})
        return self.repack(positions.movedim(0, -1)).movedim(-1, 0)
