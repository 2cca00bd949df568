"""Finds the settings and hooks that the user's own code passes by, from what that code is seen to do."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pimm.engines.loop.hook_runner import HookCalls
from pimm.engines.hooks.default import HookBase
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")


def check_choosers(hooks: Sequence[HookBase]) -> None:
    """Refuse two choosers of the best checkpoint."""
    names = [f"hooks[{index}] ({type(hook).__name__})" for index, hook in enumerate(hooks) if hook.select_best is True]
    if len(names) > 1:
        raise ConfigError(f"{' and '.join(names)} each choose model_best.pth. Set select_best=False on all but one.")


def check_own_loader(cfg: Any, trainer_name: str) -> None:
    """For a trainer that builds its training loader without ours."""
    if cfg.micro_batch_budget is not None:
        raise ConfigError(
            f"micro_batch_budget={cfg.micro_batch_budget} cuts between samples, and the loader that {trainer_name} "
            "builds gives whole batches. Use gradient_accumulation_steps."
        )
    stages = {
        "mix_prob": cfg.mix_prob,
        **{f"data.{key}": cfg.data.get(key) for key in ("collate", "packing", "replay")},
    }
    for key in filter(stages.get, stages):
        logger.warning(f"{key} has no effect on the loader that {trainer_name} builds, unless that code applies it.")


class Usage:
    """Says each thing once."""

    def __init__(self, cfg: Any, trainer_name: str) -> None:
        self.cfg, self.trainer_name = cfg, trainer_name
        self.calls_after_backward = self.reads_val_loader = False
        self._said: set[str] = set()
        self._checked: tuple[int, bool] | None = None

    def _warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning(text)

    def check_step(self, reads: set[tuple[str | None, str]], micro_batches: int, calls: HookCalls) -> None:
        """After `run_step`. `reads` are those of `CommInfo`."""
        if (seen := (len(reads), micro_batches > 1)) == self._checked:
            return
        self._checked, name = seen, f"{self.trainer_name}.run_step"
        if (unheard := calls.phases["after_backward"]) and not self.calls_after_backward:
            self._warn(f"{name} does not call self.after_backward(), so {unheard[0].label} never runs.")
        if micro_batches == 1:
            return
        if ("stepping", "micro_batches") not in reads:
            key = "gradient_accumulation_steps" if self.cfg.micro_batch_budget is None else "micro_batch_budget"
            raise ConfigError(
                f"{key}={self.cfg[key]}: {name} is called once for all of a step's batches, and reads only the first. "
                "Loop over comm_info['micro_batches'] in it."
            )
        for call in calls.phases["before_step"]:
            if (call.label, "input_dict") in reads and (call.label, "micro_batches") not in reads:
                self._warn(
                    f"{call.identity} uses comm_info['input_dict'], which is only the first of a step's "
                    f"{micro_batches} batches. All are in comm_info['micro_batches']."
                )

    def check_results(self, hooks: Sequence[HookBase], saves: bool, folder: Path | None) -> None:
        """Warn of a run that keeps or measures nothing.

        A hook written for Pointcept declares neither, so with one in the list this waits until a round has left its
        traces in `folder`.
        """
        if self.cfg.test_only or (folder is None and not all(is_builtin(type(hook)) for hook in hooks)):
            return
        if not saves and not (folder and any((folder / "model").iterdir())):
            self._warn("No hook saves checkpoints so far. Add dict(type='CheckpointSaver') to hooks.")
        evaluates = self.reads_val_loader or any(hook.evaluates for hook in hooks)
        if self.cfg.evaluate and self.cfg.data.get("val") and not evaluates:
            self._warn("data.val is set, and no hook evaluates it so far. Add an evaluator, or set evaluate=False.")
