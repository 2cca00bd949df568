"""Packing puts samples of different lengths end to end, so that a batch holds little padding."""

from pimm.datasets.packing.packer import greedy_knapsack, pack_lengths
from pimm.datasets.packing.stage import build_packing, unpacked_collate
from pimm.utils.packed import BatchLayout, PackedSeqParams

__all__ = ["BatchLayout", "PackedSeqParams", "build_packing", "greedy_knapsack", "pack_lengths", "unpacked_collate"]
