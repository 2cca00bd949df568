"""Joins loaded samples into micro-batches: one, or as many as `micro_batch_budget` calls for."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from pimm.datasets.collate import is_cloud
from pimm.datasets.loading.batches import MicroBatch, Packing
from pimm.datasets.loading.budget import cut, measured
from pimm.datasets.loading.feed import Batching
from pimm.datasets.loading.order import split_evenly
from pimm.datasets.mix import merge_pairs
from pimm.utils.packed import BatchLayout


def join(batching: Batching, ids: Sequence[Any], samples: Sequence[Any], is_mixed: bool) -> list[MicroBatch]:
    """Under packing, `ids` and `samples` hold a list for each pack. The pairs that `is_mixed` merges stay together."""
    if batching.packing:
        return _join_packs(batching, batching.packing, ids, samples)
    kept = _kept(batching, samples)
    unit = 2 if is_mixed else 1
    runs = [slice(0, len(samples))]
    if batching.budget is not None:
        samples, lengths = zip(*(measured(batching.collate, sample) for sample in samples), strict=True)
        runs = cut(ids, lengths, batching.budget, not is_cloud(samples[0]), unit)
    batches = []
    for run in _halved(runs, len(samples), batching.halvings, unit):
        data = batching.collate(list(samples[run]))
        if is_mixed:
            data = merge_pairs(data)
        batches.append(MicroBatch(data, ids[run], len(ids[run]), kept and kept[run]))
    return batches


def _by_pack(items: Sequence[Any], pack_numbers: Sequence[int]) -> list[list[Any]]:
    packs: dict[int, list[Any]] = {}
    for item, number in zip(items, pack_numbers, strict=True):
        packs.setdefault(number, []).append(item)
    return list(packs.values())


def _leave_first_pack_uncounted(data: Any) -> None:
    """A pack that is cut over several micro-batches counts in the one where it begins."""
    layout = data.get("layout") if isinstance(data, dict) else None
    if isinstance(layout, BatchLayout):
        data["layout"] = replace(layout, packs=layout.packs - 1)


def _join_packs(
    batching: Batching, packing: Packing, pack_ids: Sequence[Any], packs: Sequence[Any]
) -> list[MicroBatch]:
    ids = [sample_id for pack in pack_ids for sample_id in pack]
    samples = [sample for pack in packs for sample in pack]
    pack_numbers = [number for number, pack in enumerate(packs) for _ in pack]
    kept = _kept(batching, samples)
    runs = [slice(0, len(samples))]
    if batching.budget is not None:
        runs = cut(ids, [packing.length(sample) for sample in samples], batching.budget, is_padded=False)
    batches = []
    for run in _halved(runs, len(samples), batching.halvings):
        data = packing.collate(_by_pack(samples[run], pack_numbers[run]), _by_pack(ids[run], pack_numbers[run]))
        if run.start > 0 and pack_numbers[run.start - 1] == pack_numbers[run.start]:
            _leave_first_pack_uncounted(data)
        batches.append(MicroBatch(data, ids[run], len(ids[run]), kept and kept[run]))
    return batches


def _halved(runs: list[slice], size: int, halvings: int, unit: int = 1) -> list[slice]:
    """Each run of range(size), cut into up to 2**halvings runs of whole units."""
    if not halvings:
        return runs
    pieces = []
    for run in runs:
        places = range(size)[run]
        shares = (split_evenly(len(places), 2**halvings, part, unit) for part in range(2**halvings))
        pieces += [slice(places.start + share.start, places.start + share.stop) for share in shares if share]
    return pieces


def _kept(batching: Batching, samples: Sequence[Any]) -> list[Any] | None:
    """Copies, since a collate may change its samples."""
    return deepcopy(list(samples)) if batching.keeps_samples else None
