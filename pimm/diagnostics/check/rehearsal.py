"""Makes hooks do now what they would first do hours into the run."""

import types
from collections.abc import Iterator, Mapping
from typing import Any

from pimm.config.config import leaves, plain
from pimm.engines.hooks.default import HookBase
from pimm.engines.loop.hook_runner import STEP_PHASES, overrides
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import format_error

_MOST_MOMENTS = 8


def integers_of(hook: HookBase) -> dict[str, int]:
    return {name: value for name in dir(hook) if type(value := vars(hook).get(name, vars(type(hook)).get(name))) is int}


def rehearse(trainer: Any, at_start: Mapping[str, Mapping[str, int]]) -> list[str]:
    """A report of each hook that fails. It spoils the run, so it comes last.

    A hook with a `rehearse` method knows what to do. Any other of the user's is called as if the run had come to its
    end, and to each number that the hook holds or names, since one of those is its interval. `at_start` has each hook's
    `integers_of` from before the first step: those that have since kept pace with the run are counters, and move too.
    """
    problems = []
    for identity, hook in trainer.calls.hooks.items():
        now = trainer.global_step, trainer.epoch, dict(trainer.comm_info)
        moment = "its periodic work"
        try:
            if overrides(hook, "rehearse"):
                hook.rehearse()
            elif not is_builtin(type(hook)):
                moved = {
                    name: value for name, value in integers_of(hook).items() if at_start[identity].get(name) != value
                }
                for moment, method in _later_calls(trainer, hook, moved):  # noqa: B007
                    method()
        except Exception as error:
            problems.append(f"The hook {identity} will fail in {moment}:\n{format_error(error)}")
        trainer.global_step, trainer.epoch = now[:2]
        trainer.comm_info.update(now[2])
    return problems


def _later_calls(trainer: Any, hook: HookBase, moved: dict[str, int]) -> Iterator[tuple[str, Any]]:
    info, per_round, numbers = trainer.comm_info, trainer.feed.steps_per_epoch, _numbers_in(hook, trainer.cfg)
    done, rounds = trainer.global_step, trainer.epoch + 1
    for step in _moments(numbers, done, trainer.total_steps):
        info["epoch"], info["iter"] = divmod(step - 1, per_round or step)
        trainer.epoch = info["epoch"]
        vars(hook).update({name: step - 1 for name, value in moved.items() if value == done})
        for phase in (phase for phase in STEP_PHASES if overrides(hook, phase)):
            trainer.global_step = step - (phase != "after_step")
            yield f"{phase}, at step {step}", getattr(hook, phase)
    for number in _moments(numbers, rounds, trainer.max_epoch or 1):
        trainer.epoch = info["epoch"] = number - 1
        vars(hook).update({name: number - 1 for name, value in moved.items() if value in (rounds - 1, rounds)})
        for phase in (phase for phase in ("after_epoch", "before_epoch") if overrides(hook, phase)):
            yield f"{phase}, in round {number}", getattr(hook, phase)


def _moments(numbers: set[int], done: int, last: int | None) -> list[int]:
    """Each number and the next, since some hooks count from 0 and some from 1. And the last."""
    ahead = sorted(number for number in numbers if done < number)[:_MOST_MOMENTS]
    moments = {last or 0, *ahead, *(number + 1 for number in ahead)}
    return sorted(moment for moment in moments if done < moment <= (last or moment))


def _own_code(cls: type) -> set[Any]:
    """The names and constants in the methods of a user's class, by which pimm guesses what it does."""
    members = (member for base in cls.__mro__ if not is_builtin(base) for member in vars(base).values())
    codes, found = [member.__code__ for member in members if isinstance(member, types.FunctionType)], set()
    while codes:
        code = codes.pop()
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        found |= {*code.co_names, *code.co_consts}
    return found


def _numbers_in(hook: HookBase, cfg: Any) -> set[int]:
    """Those of its attributes, of its code, and of the config's keys that its code names."""
    words = _own_code(type(hook))
    named = [value for key, value in leaves(plain(cfg)) if key.rpartition(".")[2] in words]
    values = [*words, *named, *vars(hook).values(), *integers_of(hook).values()]
    values += [item for value in values if isinstance(value, list | tuple | set | frozenset | dict) for item in value]
    return {value for value in values if type(value) is int}
