"""A hook overrides the phases that it needs. Name it in the config's `hooks`."""

import math
from typing import Any

from pimm import HOOKS, HookBase


@HOOKS.register_module()
class MyLowestLoss(HookBase):
    """Logs the lowest mean training loss of any epoch so far."""

    def __init__(self) -> None:
        self.lowest = math.inf

    def after_epoch(self) -> None:
        self.lowest = min(self.lowest, self.trainer.storage.history("loss").avg)
        self.trainer.log({"train/lowest_loss": self.lowest})

    # What a hook remembers goes into each checkpoint through these two. `pimm check` says if they miss something.

    def state_dict(self) -> dict[str, Any]:
        return {"lowest": self.lowest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lowest = state["lowest"]
