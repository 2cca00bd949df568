"""What the teacher's pass leaves for the student's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pimm.tasks.points.models.point import offset2bincount


class Teaching(NamedTuple):
    """The teacher's points in the global views of one sample or several."""

    #: (M, 3): where they lay before the views were augmented.
    coord: Tensor
    #: The end of each view.
    offset: Tensor
    #: (M, E) by head.
    embeddings: dict[str, Tensor]

    def split(self, views: int) -> list["Teaching"]:
        """By sample. Apart from the offsets, the parts share this one's memory."""
        sizes = offset2bincount(self.offset).view(-1, views)
        totals = sizes.sum(dim=1).tolist()
        embeddings = {head: values.split(totals) for head, values in self.embeddings.items()}
        return [
            Teaching(coord, offset, {head: parts[sample] for head, parts in embeddings.items()})
            for sample, (coord, offset) in enumerate(zip(self.coord.split(totals), sizes.cumsum(1), strict=True))
        ]

    @classmethod
    def join(cls, parts: Sequence["Teaching"]) -> "Teaching":
        ends = torch.stack([part.offset for part in parts])
        starts = ends[:, -1:].cumsum(0) - ends[:, -1:]
        embeddings = {head: torch.cat([part.embeddings[head] for part in parts]) for head in parts[0].embeddings}
        return cls(torch.cat([part.coord for part in parts]), (ends + starts).flatten(), embeddings)
