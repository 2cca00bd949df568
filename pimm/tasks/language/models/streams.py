"""Attention and padding for packs of two streams: und (understanding) and gen (generation).

Inside one sample, und attends causally to und, and gen attends to all of und and gen.
"""

import weakref
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from pimm.tasks.language.models.attention import packed_attention, varlen_attention
from pimm.tasks.language.models.host import eager, to_device
from pimm.utils import comm
from pimm.utils.packed import round_up

_BUCKETS = ((2048, 128), (4096, 256), (8192, 512), (16384, 1024))
_LAST_MULTIPLE = 2048
_MARKS = (
    "MAX_CAUSAL_LEN_IMAGE_BATCH",
    "MAX_FULL_LEN_IMAGE_BATCH",
    "MAX_CAUSAL_LEN_VIDEO_BATCH",
    "MAX_FULL_LEN_VIDEO_BATCH",
)

_latest: "weakref.ref[StreamPadding] | None" = None


@eager
def two_stream_attention(
    und: Sequence[Tensor],
    gen: Sequence[Tensor],
    und_lengths: Sequence[int],
    gen_lengths: Sequence[int],
    scale: float | None = None,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The outputs of both streams, from each one's (query, key, value) of shape (positions, heads, head size).

    A stream holds its samples end to end, and a length may be 0. Rows after the last sample are padding, and form a
    segment of their own, since a row with no keys would give NaN.
    """
    if len(und_lengths) != len(gen_lengths) or sum(gen_lengths) > len(gen[0]):
        raise ValueError(f"gen_lengths={gen_lengths} must have one entry a sample, and fit {len(gen[0])} positions.")
    und_output = packed_attention(und[0], und[1], und[2], und_lengths, True, scale, dropout)
    rows, queries, keys = _gen_keys(tuple(und_lengths), tuple(gen_lengths), len(und[0]), len(gen[0]), gen[0].device)
    key, value = (torch.cat([und[part], gen[part]]).index_select(0, rows) for part in (1, 2))
    return und_output, varlen_attention(gen[0], key, value, queries, keys, False, scale, dropout)


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _gen_keys(
    und_lengths: tuple[int, ...], gen_lengths: tuple[int, ...], und_rows: int, gen_rows: int, device: torch.device
) -> tuple[Tensor, tuple[int, ...], tuple[int, ...]]:
    """The rows of [und, gen] that each gen segment attends to, and the numbers of its queries and keys."""
    rows = [np.arange(0)]
    queries = []
    keys = []
    und_start = 0
    gen_start = und_rows
    for und, gen in [*zip(und_lengths, gen_lengths, strict=True), (0, gen_rows - sum(gen_lengths))]:
        if gen:
            rows += [np.arange(und_start, und_start + und), np.arange(gen_start, gen_start + gen)]
            queries.append(gen)
            keys.append(und + gen)
        und_start += und
        gen_start += gen
    return to_device(np.concatenate(rows), device), tuple(queries), tuple(keys)


def bucket_length(length: int) -> int:
    """`length` rounded up to a multiple of 128 up to 2048, 256 up to 4096, and so on to 2048 beyond 16384."""
    return round_up(length, next((multiple for limit, multiple in _BUCKETS if length <= limit), _LAST_MULTIPLE))


class StreamPadding(nn.Module):
    """Chooses the padded length of each stream, so that a compiled model meets few shapes.

    It keeps four marks: the longest bucket so far of each stream, for image and for video batches. They are part of the
    model's state, so a checkpoint holds them. They move in training mode only, where all ranks must call the module
    together and come to the same marks. With `pad_to_longest`, streams are padded to their marks.
    """

    def __init__(self, pad_to_longest: bool = True) -> None:
        super().__init__()
        self.pad_to_longest = pad_to_longest
        self.reset_run_state()
        self._become_latest()

    def reset_run_state(self) -> None:
        """The trainer calls this after loading initial weights, whose marks are another run's."""
        self.marks = [0] * len(_MARKS)

    def _become_latest(self) -> None:
        global _latest
        _latest = weakref.ref(self)

    @eager
    def forward(self, und_length: int, gen_length: int, is_image_batch: bool = False) -> tuple[int, int]:
        """The padded lengths of streams that hold this many real positions."""
        streams = slice(0, 2) if is_image_batch else slice(2, 4)
        buckets = [bucket_length(und_length), bucket_length(gen_length)]
        marks = list(self.marks)
        marks[streams] = map(max, marks[streams], buckets)
        if self.training:
            self.marks = marks = comm.all_reduce(torch.tensor(marks, device="cpu"), "max").tolist()
            self._become_latest()
        und, gen = marks[streams] if self.pad_to_longest else buckets
        return und, gen

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.marks, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.marks = [int(mark) for mark in state.tolist()]


def get_padding_stats(model: nn.Module | None = None) -> dict[str, int]:
    """The four marks of `model`, or of the `StreamPadding` last built or trained. Causal is und, full is gen."""
    modules = model.modules() if model is not None else [_latest and _latest()]
    marks = [module.marks for module in modules if isinstance(module, StreamPadding)]
    return {name: max((of_module[place] for of_module in marks), default=0) for place, name in enumerate(_MARKS)}
