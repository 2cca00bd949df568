"""Turns an allocator's error into one that names the batch, and a way to make it fit."""

from collections.abc import Sequence
from typing import Any

import torch

from pimm.datasets.loading.batches import MicroBatch
from pimm.utils.errors import some
from pimm.utils.packed import find_layout


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA's allocator has an exception of its own."""
    return isinstance(error, torch.OutOfMemoryError) or any(
        words in str(error) for words in ("can't allocate memory", "MPS backend out of memory")
    )


def explained(cfg: Any, step: int, batches: Sequence[MicroBatch], failed: MicroBatch) -> torch.OutOfMemoryError:
    """`batches` are this rank's in the step, and `failed` is the one whose forward or backward ran out."""
    samples = "; ".join(
        f"{'the pass that failed' if batch is failed else 'another pass'} has {_named(batch)}"
        for batch in sorted(batches, key=lambda batch: batch is not failed)
        if batch.samples or batch is failed
    )
    takes_budget = (
        bool(failed.ids or not failed.samples) and cfg.data.get("replay") is None
    )  # An own loader has no ids.
    if not takes_budget or (layout := find_layout(failed.data)) is None:
        remedy = "Halve batch_size and double gradient_accumulation_steps"
    elif len(layout.lengths) > 1:
        remedy = f"Resume with micro_batch_budget={max(layout.positions // 2, *layout.lengths)}"
    else:
        remedy = f"No micro_batch_budget splits one sample. Crop it, or resume with skip_steps=[{step}]"
    if not cfg.checkpoint_activations:
        remedy += ", or set checkpoint_activations=True"
    return torch.OutOfMemoryError(
        f"Step {step} ran out of memory. Of this rank's samples, {samples}. {remedy}. "
        f"`pimm inspect RUN --step {step}` shows the samples."
    )


def _named(batch: MicroBatch) -> str:
    names = some([str(name) for name in batch.ids], 64) or f"{batch.samples} without ids"
    if (layout := find_layout(batch.data)) is None:
        return names
    return f"{names}, of sizes {some([str(length) for length in layout.lengths], 64)} ({layout.positions} in all)"
