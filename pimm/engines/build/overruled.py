"""Warns of a setting that another one overrules."""

import logging
from collections.abc import Iterator
from typing import Any

from torch import nn

from pimm.datasets.loading.skips import StepSet
from pimm.utils import comm
from pimm.utils.errors import some

logger = logging.getLogger("pimm")


def warn_of_overruled(cfg: Any, module: nn.Module, optimizer: Any) -> None:
    """Goes by the objects as they were built, so a class of the user's or of torch's is covered too."""
    for text in dict.fromkeys([*_by_scheduler(cfg, optimizer), *_by_loss(cfg, module), *_by_strategy(cfg)]):
        logger.warning(text)


def report_skipped(skipped: StepSet, resumed: dict[str, Any], step: int, total_steps: int | None) -> None:
    """Say what `skip_steps` will do in a job that starts after `step`. `resumed` are its checkpoint's facts."""
    if not skipped.ranges:
        return
    listed = (f"{own[0]} to {own[-1]}" if len(own) > 1 else str(own[0]) for own in skipped.ranges)
    logger.info(f"skip_steps passes over these steps: {some(list(listed), 20)}.")
    earlier = StepSet(resumed.get("skip_steps"))
    if late := skipped.through(step) - earlier.through(step):
        logger.warning(
            f"skip_steps comes too late for step {min(late)}, since this checkpoint is that of step {step}. "
            "Resume from an earlier one, with weight=<checkpoint> resume=True."
        )
    if beyond := [own[0] for own in skipped.ranges if own[0] > (total_steps or own[0])]:
        logger.warning(f"skip_steps names step {beyond[0]}, and the run has only {total_steps}.")


def _by_scheduler(cfg: Any, optimizer: Any) -> Iterator[str]:
    """A cyclic schedule leaves the bounds that it follows in each group."""
    entries = {"optimizer": cfg.optimizer} | {f"param_dicts[{i}]": own for i, own in enumerate(cfg.param_dicts or ())}
    for (place, entry), group in zip(entries.items(), optimizer.param_groups, strict=False):
        for key in entry.keys() & {"betas", "momentum"} if "max_momentum" in group else ():
            yield (
                f"{place}.{key}={entry[key]} is overruled: the scheduler cycles the momentum between "
                f"{group['base_momentum']} and {group['max_momentum']}. To keep it, set scheduler.cycle_momentum=False."
            )
        if "min_lr" in group and entry.get("lr") not in (None, group["max_lr"], group["initial_lr"]):
            yield f"{place}.lr={entry['lr']} is overruled by scheduler.max_lr, which gives it {group['max_lr']}."


def _by_loss(cfg: Any, module: nn.Module) -> Iterator[str]:
    if "ignore_index" not in cfg.data and "num_classes" not in cfg.data:
        return
    ignored = cfg.data.get("ignore_index", -1)
    for part in module.modules():
        listed = getattr(getattr(part, "criteria", None), "criteria", ())  # Pointcept's losses are no submodules.
        for loss in (part, *listed):
            own = getattr(loss, "ignore_index", None)
            # Between two values that are no class, there is nothing to choose unless the data says which it uses.
            if isinstance(own, int) and own != ignored and (own >= 0 or "ignore_index" in cfg.data):
                yield (
                    f"{type(loss).__name__} has ignore_index={own}, and data.ignore_index is {ignored}. "
                    "So the loss and the evaluators leave out different labels. Give both the same."
                )


def _by_strategy(cfg: Any) -> Iterator[str]:
    own = cfg.parallel
    splits, shards = own.get("tensor", 1) > 1, own.get("strategy") == "fsdp2"
    for key in ("wrap", "init"):
        if own.get(key) is not None and not (shards or splits):
            yield f"parallel.{key} has no effect under DDP. Set parallel.strategy='fsdp2'."
    if own.get("replicate", 1) > 1 and not shards:
        yield "parallel.replicate has no effect under DDP. Set parallel.strategy='fsdp2'."
    if own.get("plan") is not None and not splits:
        yield "parallel.plan has no effect unless parallel.tensor is above 1."
    if comm.get_world_size() == 1 and (splits or own.get("replicate", 1) > 1 or own.get("init")):
        yield "One rank holds the whole model, so parallel.tensor, parallel.replicate and parallel.init have no effect."
