"""Runs hooks and models that derive from Pointcept's `HookBase`, which has the same phases as ours."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pimm.engines.hooks.default import PHASES, HookBase


def is_foreign_hook(hook: object) -> bool:
    """Whether it derives from another library's class of the name `HookBase`."""
    return not isinstance(hook, HookBase) and any(base.__name__ == "HookBase" for base in type(hook).__mro__)


class CudaMeans(TorchFunctionMode):
    """Within the block, `tensor.cuda()` moves to `device`. Pointcept's evaluators and testers know no other."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return args[0].to(self.device) if func is torch.Tensor.cuda else func(*args, **kwargs or {})


class _StartEpoch(int):
    """The first round, whose product with the steps in a round is the first step, also for a resume in mid-round.

    Pointcept resumes only between rounds. Sonata and similar models thus set their schedules to
    `trainer.start_epoch * len(trainer.train_loader)`, and would otherwise rewind them to the start of the round.
    """

    steps_a_round: int
    steps_done: int

    def __mul__(self, other: Any) -> Any:
        return int(self) * other + self.steps_done * (other == self.steps_a_round)

    __rmul__ = __mul__


class ForeignTrainer:
    """The trainer as code written for Pointcept's expects it."""

    def __init__(self, trainer: Any) -> None:
        vars(self)["_trainer"] = trainer

    @property
    def start_epoch(self) -> int:
        trainer = self._trainer
        if not trainer.start_iter:
            return trainer.start_epoch
        start = _StartEpoch(trainer.start_epoch)
        start.steps_a_round = len(trainer.train_loader)
        start.steps_done = trainer.start_iter
        return start

    @property
    def start_iter(self) -> int:
        """Already counted in `start_epoch`'s product."""
        return 0

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_trainer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._trainer, name, value)


def adopt_hook(hook: Any) -> HookBase:
    """One of our hooks, of the same name, that passes on the phases which `hook` defines."""
    kind = type(hook)
    base = next(base for base in kind.__mro__ if base.__name__ == "HookBase")
    phases = [phase for phase in PHASES if getattr(kind, phase, None) is not getattr(base, phase, None)]
    members: dict[str, Any] = {phase: _passed_on(hook, phase) for phase in phases}
    members |= {name: getattr(hook, name) for name in ("state_dict", "load_state_dict") if hasattr(hook, name)}
    return type(kind.__name__, (HookBase,), members | {"hook": hook, "evaluates": "Evaluator" in kind.__name__})()


def _passed_on(hook: Any, phase: str) -> Callable[..., None]:
    def call(self: HookBase, *arguments: Any) -> None:
        hook.trainer = ForeignTrainer(self.trainer)
        if phase == "modify_config":  # There is no device yet.
            return hook.modify_config(*arguments)
        with CudaMeans(self.trainer.device):
            getattr(hook, phase)()

    return call
