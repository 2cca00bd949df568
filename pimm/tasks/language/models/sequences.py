"""What the host knows of a batch of tokens: where its sequences lie, and which positions are supervised."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pimm.tasks.language.models.host import places_in_segments
from pimm.utils.packed import find_layout

_MOST_PADDING = 1.5  # The positions of a padded group, over its real tokens.


class Sequences:
    """The sequences of a packed or padded batch. A place is an index into its positions, laid end to end.

    Building it reads the tokens and the loss mask, which is the one time that a forward pass waits for the device.
    """

    def __init__(self, batch: Mapping[str, Any], is_supervised: Tensor) -> None:
        tokens = batch["tokens"]
        params = batch.get("packed_seq_params")
        layout = find_layout(batch)
        self.shape = tuple(tokens.shape)
        self.is_packed = params is not None
        if params is not None:
            lengths = params.seqlens
            widths = params.seqlens_padded
        else:
            widths = (tokens.shape[1],) * len(tokens)
            lengths = widths if layout is None else layout.lengths
        self.lengths = np.array(lengths)
        self.starts = np.cumsum(widths) - widths
        #: The sequence that each place belongs to, its padding included.
        self.owners = places_in_segments(widths)[0]
        counts = (layout and layout.sequences_per_sample) or (1,) * len(lengths)
        #: Each sequence's sample, and its number within that sample.
        self.samples, self.numbers = places_in_segments(counts)
        self.tokens, flags = torch.stack([tokens.flatten(), is_supervised.flatten().to(tokens.dtype)]).cpu().numpy()
        self.supervised = np.flatnonzero(flags)

    def __len__(self) -> int:
        return len(self.lengths)

    def real_places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each token that is no padding: its place, its sequence, and its position in that."""
        owners, positions = places_in_segments(self.lengths)
        return self.starts[owners] + positions, owners, positions

    def as_rows(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(members, longest): the places of these sequences, padded on the right, and which of them are real."""
        positions = np.arange(self.lengths[members].max())
        is_real = positions < self.lengths[members, None]
        last = self.lengths[members, None] - 1
        return self.starts[members, None] + np.minimum(positions, last), is_real

    def shared_prefixes(self) -> np.ndarray:
        """How many tokens each sequence begins with that the previous sequence of its sample does too."""
        shared = np.zeros(len(self), dtype=np.int64)
        for index in np.flatnonzero(self.numbers):
            length = min(self.lengths[index - 1], self.lengths[index])
            previous, current = (self.tokens[start : start + length] for start in self.starts[index - 1 : index + 1])
            differences = np.flatnonzero(previous != current)
            shared[index] = differences[0] if len(differences) else length
        return shared

    def similar_groups(self) -> list[np.ndarray]:
        """The sequences in groups, each of which takes little more room when padded to its longest."""
        groups: list[list[int]] = []
        for index in np.argsort(-self.lengths, kind="stable").tolist():
            lengths = self.lengths[[*groups[-1], index]] if groups else None
            if lengths is None or len(lengths) * lengths[0] > _MOST_PADDING * lengths.sum():
                groups.append([])
            groups[-1].append(index)
        return [np.array(sorted(group)) for group in groups]
