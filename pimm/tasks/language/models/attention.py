"""Attention that stays inside each sample of a pack, at a cost of the sum of the squared lengths.

On CUDA in half precision this is torch's variable-length flash kernel. Elsewhere, samples of similar length are
gathered into a few dense batches. Lengths come from the host, so neither path waits for the device.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pimm.utils import torch_compat
from pimm.utils.packed import PackedSeqParams, cumulative

F = TypeVar("F", bound=Callable[..., Any])

_GROUP_SPREAD = 1.25  # How much longer than a sample the longest of its group may be...
_SHORT = 16  # ...beyond this length, under which a call costs more than its padding.


def eager(function: F) -> F:
    """Keeps a function of host lengths out of `torch.compile`, which would compile it again for each batch."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # `torch.compiler.disable` imports the whole compiler, so it waits until that is in use.
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return cast(F, wrapper)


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
        lengths = [length for real, full in pairs for length in (real, full - real)]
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
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    if _has_flash(query, value, dropout):
        return _flash(query, key, value, query_lengths, key_lengths, causal, scale, window)
    plan = _plan(query_lengths, key_lengths, causal, query.device)
    queries = query.index_select(0, plan.query_rows).split([g.size * g.queries for g in plan.groups])
    keys, values = (
        x.index_select(0, plan.key_rows).split([g.size * g.keys for g in plan.groups]) for x in (key, value)
    )
    outputs = []
    for group, *inputs in zip(plan.groups, queries, keys, values, strict=True):
        mask = group.key_mask
        if window is not None and window < group.keys:
            mask = torch.ones(group.keys, group.keys, dtype=torch.bool, device=query.device).tril().triu(1 - window)
        q, k, v = (x.unflatten(0, (group.size, -1)).transpose(1, 2) for x in inputs)  # (size, heads, length, d)
        if query.is_cuda and k.shape[1] != q.shape[1]:  # CUDA's kernel for float32 has no grouped queries.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        output = scaled_dot_product_attention(
            q, k, v, mask, dropout, causal and mask is None, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, plan.output_rows)


def to_device(values: Any, device: torch.device) -> Tensor:
    """Host values as a tensor on `device`, without waiting for it."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _has_flash(query: Tensor, value: Tensor, dropout: float) -> bool:
    size = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and torch_compat.varlen_attn() is not None
        and not dropout
        and size % 8 == 0
        and size == value.shape[-1] <= 256
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lengths: tuple[int, ...],
    key_lengths: tuple[int, ...],
    causal: bool,
    scale: float | None,
    window: int | None,
) -> Any:
    return torch_compat.varlen_attn()(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        _offsets(query_lengths, query.device),
        _offsets(key_lengths, query.device),
        max(query_lengths),
        max(key_lengths),
        scale=scale,
        window_size=(-1 if window is None else window - 1, 0 if causal else -1),
        enable_gqa=key.shape[1] != query.shape[1],
    )


# The layers of a model share what these caches hold. Tensors made in inference mode could not serve in training.
@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _offsets(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return to_device(cumulative(lengths), device)


class _Group(NamedTuple):
    size: int
    queries: int
    keys: int
    key_mask: Tensor | None


class _Plan(NamedTuple):
    groups: list[_Group]
    query_rows: Tensor
    key_rows: Tensor
    output_rows: Tensor


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _plan(query_lengths: tuple[int, ...], key_lengths: tuple[int, ...], causal: bool, device: torch.device) -> _Plan:
    lengths = np.array([query_lengths, key_lengths])
    starts = np.array([list(accumulate(own, initial=0)) for own in (query_lengths, key_lengths)])
    groups, done = [], 0
    rows: tuple[list[np.ndarray], list[np.ndarray]] = ([], [])
    output_rows = np.empty(starts[0, -1], dtype=np.int64)
    for members in _similar(query_lengths, key_lengths):
        longest = lengths[:, members].max(axis=1).tolist()
        real = [np.arange(longest[side]) < lengths[side, members, None] for side in (0, 1)]
        for side in (0, 1):
            # A short member is filled up with its own first row, so not even a NaN passes between samples.
            rows[side].append((starts[side, members, None] + np.arange(longest[side]) * real[side]).ravel())
        output_rows[rows[0][-1][real[0].ravel()]] = done + np.flatnonzero(real[0])
        done += real[0].size
        key_mask = None if causal or real[1].all() else to_device(real[1][:, None, None], device)
        groups.append(_Group(len(members), longest[0], longest[1], key_mask))
    query_rows, key_rows = (to_device(np.concatenate(own), device) for own in rows)
    return _Plan(groups, query_rows, key_rows, to_device(output_rows, device))


def _similar(query_lengths: tuple[int, ...], key_lengths: tuple[int, ...]) -> list[list[int]]:
    """The segments, grouped so that padding each to the longest of its group adds a bounded share of work."""
    classes = np.floor(np.log(np.maximum([query_lengths, key_lengths], _SHORT)) / np.log(_GROUP_SPREAD)).T.tolist()
    groups: dict[tuple[float, ...], list[int]] = {}
    for segment, both in enumerate(classes):
        groups.setdefault(tuple(both), []).append(segment)
    return list(groups.values())
