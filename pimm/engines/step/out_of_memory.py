"""Gets a step through a lack of memory by running it in smaller micro-batches, and remembers which steps that was."""

import json
import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch

from pimm.config import Config
from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.halving import halved
from pimm.utils import comm
from pimm.utils.errors import some
from pimm.utils.packed import find_layout

logger = logging.getLogger("pimm")

#: Loads this rank's micro-batches of the current step again, each halved so many times. None if it cannot.
Reload = Callable[[int], list[MicroBatch] | None]

# Once so many of the recent steps have run out of memory, all later ones are split from the start.
_OFTEN = 3
_RECENT_STEPS = 20
_PLAN_VERSION = 1


class SplitPlan:
    """How often each step's micro-batches are halved. A resume follows it, and so repeats the same splits."""

    def __init__(self) -> None:
        self._steps: dict[int, int] = {}
        self._from_steps: dict[int, int] = {}

    def halvings(self, step: int) -> int:
        if not self._steps:
            return 0
        lasting = [count for first, count in self._from_steps.items() if first <= step]
        return max([self._steps.get(step, 0), *lasting])

    def split_further(self, step: int) -> None:
        """Note that `step` did not fit as it was."""
        self._steps[step] = self.halvings(step) + 1
        recent = [count for number, count in self._steps.items() if step - _RECENT_STEPS < number <= step]
        common = sorted(recent, reverse=True)[_OFTEN - 1 : _OFTEN]
        if common and common[0] > self.halvings(step + 1):
            self._from_steps[step + 1] = common[0]
            logger.info(f"Steps often run out of memory, so from now on each is split into {2 ** common[0]} at once.")

    def to_json(self) -> str:
        return json.dumps({"format_version": _PLAN_VERSION, "steps": self._steps, "from_steps": self._from_steps})

    def add_json(self, text: str) -> None:
        """Take in the splits of another plan."""
        other = json.loads(text)
        for table, added in ((self._steps, other["steps"]), (self._from_steps, other["from_steps"])):
            for step, count in added.items():
                table[int(step)] = max(count, table.get(int(step), 0))


class RestartNeeded(torch.OutOfMemoryError):
    """A step did not fit, and other ranks wait in exchanges that this one can no longer join."""


def split(batches: Sequence[MicroBatch], halvings: int, reload: Reload, has_default_collate: bool) -> list[MicroBatch]:
    """The micro-batches, each halved so many times or down to single samples.

    A batch is cut as it is where its form allows, and otherwise joined anew from its samples.
    """
    pieces = [batch for batch in batches if batch.samples]
    if not pieces:
        return list(batches[:1])
    for _ in range(halvings):
        halves = [halved(piece, has_default_collate) for piece in pieces]
        if None in halves:
            reloaded = reload(halvings)
            return [batch for batch in reloaded or pieces if batch.samples]
        pieces = [half for pair in halves for half in pair or ()]
    return pieces


def with_fillers(batches: list[MicroBatch]) -> list[MicroBatch]:
    """As many micro-batches as any rank has, since a forward may hold collectives. All ranks call this together."""
    most = int(comm.all_reduce(torch.tensor(len(batches)), "max"))
    return batches + [MicroBatch(deepcopy(batches[-1].data), (), 0) for _ in range(most - len(batches))]


def explain(cfg: Config, step: int, batches: Sequence[MicroBatch], failed: MicroBatch) -> str:
    """The message for a step that is not rescued. `failed` is the one among this rank's `batches` that ran out."""
    parts = [f"the pass that failed has {_described(failed)}"]
    parts += [f"another pass has {_described(batch)}" for batch in batches if batch is not failed and batch.samples]
    return (
        f"Step {step} ran out of memory. Of this rank's samples, {some(parts, 8, '; ')}. "
        f"{', or '.join(_remedies(cfg, step, failed))}. `pimm inspect RUN --step {step}` shows the samples."
    )


def _remedies(cfg: Config, step: int, failed: MicroBatch) -> list[str]:
    layout = find_layout(failed.data)
    takes_budget = bool(failed.ids) and cfg.data.get("replay") is None  # A loader of the user's gives no ids.
    if failed.samples == 1:
        remedies = [f"One sample cannot be split. Crop it, or resume with skip_steps=[{step}]"]
    elif takes_budget and layout is not None:
        remedies = [f"Resume with micro_batch_budget={max(layout.positions // 2, *layout.lengths)}"]
    else:
        remedies = ["Halve batch_size and double gradient_accumulation_steps"]
    if not cfg.checkpoint_activations:
        remedies.append("set checkpoint_activations=True")
    if not cfg.enable_amp:
        remedies.append("enable_amp=True")
    return remedies


def _described(batch: MicroBatch) -> str:
    names = some([str(name) for name in batch.ids], 64) or f"{batch.samples} without ids"
    layout: Any = find_layout(batch.data)
    if layout is None:
        return names
    return f"{names}, of sizes {some([str(length) for length in layout.lengths], 64)} ({layout.positions} in all)"
