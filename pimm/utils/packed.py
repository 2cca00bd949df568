"""Where the samples of a batch lie. Collates write these descriptions; models and hooks read them.

Both keep their lengths on the host, so that reading them never waits for a device.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

IMAGE_TOKEN_ID = -200
IGNORE_INDEX = -100


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def cumulative(lengths: Sequence[int]) -> torch.Tensor:
    """[0, l0, l0 + l1, ...] as int32, the form that attention kernels take."""
    return torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)


@dataclass
class PackedSeqParams:
    """The samples in one row of tokens, in Megatron's terms. All lengths count images as expanded.

    `cu_seqlens_*` add up the real lengths, and `cu_seqlens_*_padded` are the offsets at which the samples start.
    `seqlens` and `seqlens_padded` hold the same on the host. Only the first two fields are needed.
    """

    cu_seqlens_q: torch.Tensor
    cu_seqlens_kv: torch.Tensor
    cu_seqlens_q_padded: Any = None
    cu_seqlens_kv_padded: Any = None
    max_seqlen_q: int = 0
    max_seqlen_kv: int = 0
    qkv_format: str = "thd"
    seqlens: tuple[int, ...] = ()
    seqlens_padded: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.cu_seqlens_q_padded is None:
            self.cu_seqlens_q_padded = self.cu_seqlens_q
            self.cu_seqlens_kv_padded = self.cu_seqlens_kv
        self.seqlens = self.seqlens or tuple(self.cu_seqlens_q.diff().tolist())
        self.seqlens_padded = self.seqlens_padded or tuple(self.cu_seqlens_q_padded.diff().tolist())
        self.max_seqlen_q = self.max_seqlen_q or max(self.seqlens_padded, default=0)
        self.max_seqlen_kv = self.max_seqlen_kv or self.max_seqlen_q

    @classmethod
    def from_lengths(cls, lengths: Sequence[int], padded: Sequence[int] | None = None) -> "PackedSeqParams":
        """For samples of these `lengths`, each followed by padding up to its entry in `padded`."""
        padded = lengths if padded is None else padded
        real_offsets = cumulative(lengths)
        offsets = cumulative(padded)
        return cls(real_offsets, real_offsets, offsets, offsets, seqlens=tuple(lengths), seqlens_padded=tuple(padded))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "PackedSeqParams":
        """The offsets go to a GPU in one pinned copy, which the host does not wait for."""
        if torch.device(device).type == "cuda" and self.cu_seqlens_q.is_cpu:
            return self._in_one_piece(lambda offsets: offsets.pin_memory().to(device, non_blocking=True))
        return self._in_one_piece(lambda offsets: offsets.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "PackedSeqParams":
        return self._in_one_piece(torch.Tensor.pin_memory)

    def _in_one_piece(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "PackedSeqParams":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        parts = function(torch.cat(list(tensors.values()))).split([len(tensor) for tensor in tensors.values()])
        return replace(self, **dict(zip(tensors, parts, strict=True)))  # type: ignore[arg-type]


@dataclass(frozen=True)
class BatchLayout:
    """What a micro-batch holds, found under its key "layout".

    `lengths` are the samples' real lengths, and `gen_lengths` the part of each that is the gen stream, if any.
    `positions` counts padding too. `packs` are those that begin here; `capacity` is 0 where none was set.
    `image_positions` is the room that the collate left for images, which a model can check against its own need.
    Where some samples are several sequences, such as a preference pair, `lengths` has an entry for each sequence, and
    `sequences_per_sample` groups them.
    """

    lengths: tuple[int, ...]
    positions: int
    packs: int = 0
    capacity: int = 0
    gen_lengths: tuple[int, ...] = ()
    image_positions: int | None = None
    sequences_per_sample: tuple[int, ...] = ()

    @property
    def und_lengths(self) -> tuple[int, ...]:
        if not self.gen_lengths:
            return self.lengths
        return tuple(length - gen for length, gen in zip(self.lengths, self.gen_lengths, strict=True))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "BatchLayout":
        return self


def find_layout(batch: object) -> BatchLayout | None:
    """The batch's layout, or one made from its `packed_seq_params`, `offset` or `attention_mask`.

    The last two are read from the device, which waits for it.
    """
    if not isinstance(batch, Mapping):
        return None
    if isinstance(layout := batch.get("layout"), BatchLayout):
        return layout
    if isinstance(params := batch.get("packed_seq_params"), PackedSeqParams):
        return BatchLayout(params.seqlens, sum(params.seqlens_padded), packs=1)
    if isinstance(ends := batch.get("offset"), torch.Tensor) and ends.ndim == 1:
        lengths = ends.diff(prepend=ends.new_zeros(1)).tolist()
        return BatchLayout(tuple(lengths), sum(lengths))
    if isinstance(mask := batch.get("attention_mask"), torch.Tensor) and mask.ndim == 2:
        return BatchLayout(tuple(mask.count_nonzero(dim=1).tolist()), mask.numel())
    return None
