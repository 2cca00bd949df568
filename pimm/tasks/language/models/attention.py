"""Attention that stays inside each sample of a pack, at a cost of the sum of the squared lengths.

On CUDA in half precision this is torch's variable-length flash kernel. Elsewhere, samples of similar length are
gathered into a few dense batches. Lengths come from the host, so neither path waits for the device.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention

from pimm.tasks.language.models.host import eager, to_device, upload
from pimm.utils import torch_compat
from pimm.utils.attention import kernels_for_changing_shapes
from pimm.utils.packed import PackedSeqParams, cumulative, round_up

_GROUP_SPREAD = 1.25  # How much longer than a sample the longest of its group may be...
_SHORT = 16  # ...beyond this length, under which a call costs more than its padding.
_HEAD_SIZE_MULTIPLE = 8
_LARGEST_FLASH_HEAD = 256
_WINDOW_QUERIES = 512


@eager
def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: PackedSeqParams | Sequence[int],
    causal: bool = True,
    scale: float | None = None,
    dropout: float = 0.0,
    window: int | None = None,
) -> Tensor:
    """Self-attention within each sample. `query` is (T, H, d), `key` and `value` are (T, K, d), and K divides H.

    `params` is the batch's `packed_seq_params`, or the samples' lengths. Padding, between the samples or after them,
    attends only to itself. With `window`, a causal query sees that many positions, its own included.
    """
    if isinstance(params, PackedSeqParams):
        pairs = zip(params.seqlens, params.seqlens_padded, strict=True)
        lengths = [length for real, padded in pairs for length in (real, padded - real)]
    else:
        lengths = [int(length) for length in params]
    if query.ndim != 3 or len(key) != len(query) or sum(lengths) > len(query):
        raise ValueError(
            f"The samples take {sum(lengths)} positions, but query is {tuple(query.shape)} and key {tuple(key.shape)}. "
            "Pass (positions, heads, head size), with images expanded."
        )
    if window is not None and not (causal and window > 0):
        raise ValueError(f"window={window} must be positive, and needs causal=True.")
    segments = tuple(length for length in (*lengths, len(query) - sum(lengths)) if length)
    return varlen_attention(query, key, value, segments, segments, causal, scale, dropout, window)


class _Rule(NamedTuple):
    """Who attends to whom within a segment, and how."""

    causal: bool
    scale: float | None
    dropout: float
    window: int | None


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lengths: tuple[int, ...],
    key_lengths: tuple[int, ...],
    causal: bool,
    scale: float | None = None,
    dropout: float = 0.0,
    window: int | None = None,
) -> Tensor:
    """Segment i of the queries attends to segment i of the keys. No length is 0, and under `causal` they are equal."""
    if not query_lengths:
        return query + key.sum() + value.sum()  # Empty, but still connected, so that every parameter gets a gradient.
    device_type = query.device.type
    if torch.is_autocast_enabled(device_type):
        query, key, value = (x.to(torch.get_autocast_dtype(device_type)) for x in (query, key, value))
    value_size = value.shape[-1]
    size = max(query.shape[-1], value_size)
    if query.is_cuda:
        size = round_up(size, _HEAD_SIZE_MULTIPLE)
    if not query.shape[-1] == value_size == size:
        # For other head sizes torch would build the whole attention matrix. Zeros change no product.
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        query, key, value = (functional.pad(x, (0, size - x.shape[-1])) for x in (query, key, value))
    attend = _flash if _has_flash(query, dropout) else _in_dense_groups
    output = attend(query, key, value, query_lengths, key_lengths, _Rule(causal, scale, dropout, window))
    return output if value_size == size else output[..., :value_size]


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """torch's attention on (rows, heads, length, d), kept to the kernels that build no attention matrix."""
    groups = query.shape[1] // key.shape[1]
    if query.is_cuda and groups > 1:  # The one kernel for float32 and for masks has no grouped queries.
        key = key.repeat_interleave(groups, dim=1)
        value = value.repeat_interleave(groups, dim=1)
    is_grouped = key.shape[1] != query.shape[1]
    with kernels_for_changing_shapes(query.device):
        return scaled_dot_product_attention(
            query, key, value, mask, dropout, causal, scale=scale, enable_gqa=is_grouped
        )


def _has_flash(query: Tensor, dropout: float) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and torch_compat.varlen_attn() is not None
        and not dropout
        and query.shape[-1] <= _LARGEST_FLASH_HEAD
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _flash(
    query: Tensor, key: Tensor, value: Tensor, query_lengths: tuple[int, ...], key_lengths: tuple[int, ...], rule: _Rule
) -> Tensor:
    unlimited = -1
    before = unlimited if rule.window is None else rule.window - 1
    after = 0 if rule.causal else unlimited
    return torch_compat.varlen_attn()(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        _offsets(query_lengths, query.device),
        _offsets(key_lengths, query.device),
        max(query_lengths),
        max(key_lengths),
        scale=rule.scale,
        window_size=(before, after),
    )


def _in_dense_groups(
    query: Tensor, key: Tensor, value: Tensor, query_lengths: tuple[int, ...], key_lengths: tuple[int, ...], rule: _Rule
) -> Tensor:
    plan = _plan(query_lengths, key_lengths, rule.causal, query.device)
    key_sizes = [group.size * group.keys for group in plan.groups]
    queries = query.index_select(0, plan.query_rows).split([group.size * group.queries for group in plan.groups])
    keys = key.index_select(0, plan.key_rows).split(key_sizes)
    values = value.index_select(0, plan.key_rows).split(key_sizes)
    outputs = []
    for group, *inputs in zip(plan.groups, queries, keys, values, strict=True):
        q, k, v = (x.unflatten(0, (group.size, -1)).transpose(1, 2) for x in inputs)  # (size, heads, length, d)
        if rule.window is not None and rule.window < group.keys:
            output = _in_window(q, k, v, rule.window, rule)
        else:
            output = dense_attention(q, k, v, group.key_mask, rule.causal, rule.scale, rule.dropout)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, plan.output_rows)


def _in_window(query: Tensor, key: Tensor, value: Tensor, window: int, rule: _Rule) -> Tensor:
    """A block of queries at a time, with the keys that it can see, so that no mask has the square of the length."""
    outputs = []
    for start in range(0, query.shape[2], _WINDOW_QUERIES):
        queries = query[:, :, start : start + _WINDOW_QUERIES]
        seen = slice(max(start - window + 1, 0), start + queries.shape[2])
        earlier = start - seen.start
        mask = torch.ones(queries.shape[2], seen.stop - seen.start, dtype=torch.bool, device=query.device)
        mask = mask.tril(earlier).triu(earlier - window + 1)
        outputs.append(
            dense_attention(queries, key[:, :, seen], value[:, :, seen], mask, False, rule.scale, rule.dropout)
        )
    return torch.cat(outputs, dim=2)


# The layers of a model share what these caches hold. Tensors made in inference mode could not serve in training.
@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _offsets(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return to_device(cumulative(lengths), device)


class _Group(NamedTuple):
    """`size` segments, each padded to this many queries and keys."""

    size: int
    queries: int
    keys: int
    key_mask: Tensor | None


class _Plan(NamedTuple):
    """The rows of the inputs that the groups take, end to end, and the rows of their outputs that are real."""

    groups: list[_Group]
    query_rows: Tensor
    key_rows: Tensor
    output_rows: Tensor


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _plan(query_lengths: tuple[int, ...], key_lengths: tuple[int, ...], causal: bool, device: torch.device) -> _Plan:
    groups = []
    all_query_rows = []
    all_key_rows = []
    output_rows = np.empty(sum(query_lengths), dtype=np.int64)
    done = 0
    for members in _similar(query_lengths, key_lengths):
        query_rows, is_query = _padded_rows(query_lengths, members)
        key_rows, is_key = _padded_rows(key_lengths, members)
        output_rows[query_rows[is_query]] = done + np.flatnonzero(is_query)
        done += is_query.size
        key_mask = None if causal or is_key.all() else to_device(is_key[:, None, None], device)
        groups.append(_Group(len(members), query_rows.shape[1], key_rows.shape[1], key_mask))
        all_query_rows.append(query_rows.ravel())
        all_key_rows.append(key_rows.ravel())
    return _Plan(groups, *upload(device, np.concatenate(all_query_rows), np.concatenate(all_key_rows), output_rows))


def _padded_rows(lengths: tuple[int, ...], members: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """(members, longest): the rows of these segments, and which of them are real.

    A short member is filled up with its own first row, so not even a NaN passes between samples.
    """
    starts = np.array(list(accumulate(lengths, initial=0)))[members, None]
    sizes = np.array(lengths)[members, None]
    places = np.arange(sizes.max())
    is_real = places < sizes
    return starts + places * is_real, is_real


def _similar(query_lengths: tuple[int, ...], key_lengths: tuple[int, ...]) -> list[list[int]]:
    """The segments, grouped so that padding each to the longest of its group adds a bounded share of work."""
    classes = np.floor(np.log(np.maximum([query_lengths, key_lengths], _SHORT)) / np.log(_GROUP_SPREAD)).T.tolist()
    groups: dict[tuple[float, ...], list[int]] = {}
    for segment, size_class in enumerate(classes):
        groups.setdefault(tuple(size_class), []).append(segment)
    return list(groups.values())
