"""Makes hooks do now what they would first do hours into the run."""

import traceback
from collections.abc import Iterator
from typing import Any

from pimm.engines.calls import STEP_PHASES, overrides
from pimm.engines.hooks.default import HookBase
from pimm.utils.arguments import is_builtin

_MOST_MOMENTS = 6


def rehearse(trainer: Any) -> list[str]:
    """A report of each hook that fails. It spoils the run, so it comes last.

    A hook with a `rehearse` method knows what to do. Any other of the user's is called as if the run had come to each
    of the numbers that it holds or that its code names, since one of those is its interval.
    """
    problems = []
    for identity, hook in trainer.calls.hooks.items():
        now = trainer.global_step, trainer.epoch, dict(trainer.comm_info)
        moment = "its periodic work"
        try:
            if overrides(hook, "rehearse"):
                hook.rehearse()
            elif not is_builtin(type(hook)):
                for moment, method in _later_calls(trainer, hook, now[0]):  # noqa: B007
                    method()
        except Exception as error:
            trace = "".join(traceback.format_exception(error))
            problems.append(f"The hook {identity} will fail in {moment}:\n{trace.rstrip()}")
        trainer.global_step, trainer.epoch = now[:2]
        trainer.comm_info.update(now[2])
    return problems


def _later_calls(trainer: Any, hook: HookBase, done: int) -> Iterator[tuple[str, Any]]:
    info, per_round = trainer.comm_info, trainer.feed.steps_per_epoch
    numbers = sorted(_numbers_in(hook))
    last_step, last_round = trainer.total_steps or 2**31, trainer.max_epoch or 1
    for step in _moments(numbers, done, last_step):
        info["epoch"], info["iter"] = divmod(step - 1, per_round or last_step)
        trainer.epoch = info["epoch"]
        for phase in (phase for phase in STEP_PHASES if overrides(hook, phase)):
            trainer.global_step = step - (phase != "after_step")
            yield f"{phase}, at step {step}", getattr(hook, phase)
    for number in _moments(numbers, 2, last_round):
        trainer.epoch = info["epoch"] = number - 1
        for phase in (phase for phase in ("after_epoch", "before_epoch") if overrides(hook, phase)):
            yield f"{phase}, in round {number}", getattr(hook, phase)


def _moments(numbers: list[int], done: int, last: int) -> list[int]:
    """Each number and the next, since some hooks count from 0 and some from 1."""
    ahead = [number for number in numbers if done < number <= last][:_MOST_MOMENTS]
    return sorted({min(number + late, last) for number in ahead for late in (0, 1)})


def _numbers_in(hook: HookBase) -> set[int]:
    classes = [cls for cls in type(hook).__mro__ if not is_builtin(cls)]
    members = [value for holder in (hook, *classes) for value in vars(holder).values()]
    constants = [value for member in members if hasattr(member, "__code__") for value in member.__code__.co_consts]
    return {value for value in (*members, *constants) if type(value) is int}
