"""`micro_batch_budget`: cuts a rank's share between samples, into passes that hold few enough points or tokens."""

from collections.abc import Generator, Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any

import torch

from pimm.datasets import tally
from pimm.datasets.collate import natural_length
from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.utils import comm
from pimm.utils.errors import ConfigError

OVER_BUDGET = "samples_over_budget"


def measured(collate: Any, sample: Any) -> tuple[Any, int]:
    """The sample as far as `collate` must prepare it to know its length, and that length."""
    if hasattr(collate, "sample_length"):
        sample = collate.prepare(sample) if hasattr(collate, "prepare") else sample
        return sample, int(collate.sample_length(sample))
    if (length := natural_length(sample)) is None:
        raise ConfigError(
            f"micro_batch_budget counts points or tokens, and a sample ({type(sample).__name__}) has no offset, coord, "
            "tokens or input_ids. Give data.collate a sample_length(sample), or use gradient_accumulation_steps."
        )
    return sample, length


def cut(ids: Sequence[Any], lengths: Sequence[int], budget: int, is_padded: bool, unit: int = 1) -> list[slice]:
    """The fewest runs of whole `unit`s that each fit the budget. A unit that cannot runs alone, and is counted.

    Where the batch `is_padded`, each sample takes the room of the longest.
    """

    def size(run: slice) -> int:
        return len(lengths[run]) * max(lengths[run]) if is_padded else sum(lengths[run])

    runs: list[slice] = []
    for start in range(0, len(lengths), unit):
        rows = slice(start, start + unit)
        if runs and size(longer := slice(runs[-1].start, rows.stop)) <= budget:
            runs[-1] = longer
            continue
        runs.append(rows)
        if size(rows) > budget:
            name = " mixed with ".join(map(str, ids[rows]))
            note = f"Sample {name} has size {size(rows)}, above micro_batch_budget={budget}, and runs alone."
            tally.count(OVER_BUDGET, len(ids[rows]), note)
    return runs


def with_equal_micro_batches(steps: Generator[Step, None, None]) -> Generator[Step, None, None]:
    """`steps`, with fillers on the ranks that need fewer passes than another. A forward may hold collectives."""
    with closing(steps):
        for step in steps:
            batches = step.micro_batches
            most = int(comm.all_reduce(torch.tensor(len(batches)), "max"))
            batches += [MicroBatch(deepcopy(batches[-1].data), (), 0) for _ in range(most - len(batches))]
            yield step
