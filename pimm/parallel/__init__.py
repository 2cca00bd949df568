"""Spreads a model and its batches over ranks."""

from pimm.parallel.parallel import Parallel, unwrap
from pimm.parallel.ranks import DataRanks

__all__ = ["DataRanks", "Parallel", "unwrap"]
