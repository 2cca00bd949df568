"""Joins loaded samples into micro-batches: one, or as many as `micro_batch_budget` calls for."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from typing import Any

from pimm.datasets.collate import is_cloud
from pimm.datasets.loading.batches import MicroBatch, Packing
from pimm.datasets.loading.budget import cut, measured
from pimm.datasets.loading.feed import Batching
from pimm.datasets.mix import merge_pairs
from pimm.utils.packed import BatchLayout


def join(batching: Batching, ids: Sequence[Any], samples: Sequence[Any], is_mixed: bool) -> list[MicroBatch]:
    """Under packing, `ids` and `samples` hold a list for each pack. The pairs that `is_mixed` merges stay together."""
    if batching.packing:
        return _join_packs(batching, batching.packing, ids, samples)
    kept, runs = _kept(batching, samples), [slice(None)]
    if batching.budget is not None:
        samples, lengths = zip(*(measured(batching.collate, sample) for sample in samples), strict=True)
        runs = cut(ids, lengths, batching.budget, not is_cloud(samples[0]), unit=1 + is_mixed)
    batches = []
    for run in runs:
        data = batching.collate(list(samples[run]))
        batches.append(MicroBatch(merge_pairs(data) if is_mixed else data, ids[run], len(ids[run]), kept and kept[run]))
    return batches


def _join_packs(
    batching: Batching, packing: Packing, pack_ids: Sequence[Any], packs: Sequence[Any]
) -> list[MicroBatch]:
    ids, samples = ([own for pack in lists for own in pack] for lists in (pack_ids, packs))
    numbers = [number for number, pack in enumerate(packs) for _ in pack]
    kept, runs = _kept(batching, samples), [slice(0, None)]
    if batching.budget is not None:
        runs = cut(ids, [packing.length(sample) for sample in samples], batching.budget, is_padded=False)
    batches = []
    for run in runs:
        groups = [list(group) for _, group in groupby(range(len(ids))[run], numbers.__getitem__)]
        data = packing.collate(*([[values[at] for at in group] for group in groups] for values in (samples, ids)))
        goes_on = run.start and numbers[run.start - 1] == numbers[run.start]
        if goes_on and isinstance(data, dict) and isinstance(layout := data.get("layout"), BatchLayout):
            data["layout"] = replace(layout, packs=layout.packs - 1)  # A pack counts where it begins.
        batches.append(MicroBatch(data, ids[run], len(ids[run]), kept and kept[run]))
    return batches


def _kept(batching: Batching, samples: Sequence[Any]) -> list[Any] | None:
    """Copies, since a collate may change its samples."""
    return deepcopy(list(samples)) if batching.keeps_samples else None
