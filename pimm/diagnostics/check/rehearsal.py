"""Makes hooks do now what they would first do hours into the run."""

import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pimm.config import Config
from pimm.config.config import leaves, plain
from pimm.engines.hooks.default import STEP_PHASES, HookBase, overrides
from pimm.engines.train import Trainer
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import format_error

_MOST_MOMENTS = 8


def integers_of(hook: HookBase) -> dict[str, int]:
    """The attributes of the hook, or of its class, that are whole numbers."""
    attributes = {**vars(type(hook)), **vars(hook)}
    return {name: value for name, value in attributes.items() if type(value) is int}


def rehearse(trainer: Trainer, at_start: Mapping[str, Mapping[str, int]]) -> list[str]:
    """Call each hook as if the run were further on, and return a report of each that fails. The run is spoilt after.

    A hook with a `rehearse` method knows what to do. Any other of the user's is called as if the run had come to its
    end, and to each number that the hook holds or names, since one of those is its interval. `at_start` has each hook's
    `integers_of` from before the first step: those that have since kept pace with the run are counters, and move too.
    """
    problems = []
    counters = dict(vars(trainer.progress))
    info = dict(trainer.comm_info)
    for identity, hook in trainer.hook_runner.hooks.items():
        for moment, method in _calls_of(trainer, hook, at_start[identity]):
            try:
                method()
            except Exception as error:
                problems.append(f"The hook {identity} will fail in {moment}:\n{format_error(error)}")
                break
        vars(trainer.progress).update(counters)
        trainer.comm_info.update(info)
    return problems


def _calls_of(
    trainer: Trainer, hook: HookBase, at_start: Mapping[str, int]
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each call to try, and the moment that it stands for. The trainer is set to that moment meanwhile."""
    if overrides(hook, "rehearse"):
        yield "its periodic work", hook.rehearse
    elif not is_builtin(type(hook)):
        moved = {name: value for name, value in integers_of(hook).items() if at_start.get(name) != value}
        numbers = _numbers_in(hook, trainer.cfg)
        rounds = trainer.epoch + 1
        yield from _later_steps(trainer, hook, numbers, moved)
        yield from _later_rounds(trainer, hook, numbers, moved, rounds)


def _later_steps(
    trainer: Trainer, hook: HookBase, numbers: set[int], moved: dict[str, int]
) -> Iterator[tuple[str, Callable[[], None]]]:
    progress = trainer.progress
    done = progress.global_step
    step_counters = [name for name, value in moved.items() if value == done]
    for step in _moments(numbers, done, progress.total_steps):
        progress.round_index, place = divmod(step - 1, progress.steps_per_round or step)
        trainer.comm_info.update(epoch=progress.round_index, iter=place)
        vars(hook).update(dict.fromkeys(step_counters, step - 1))
        for phase in STEP_PHASES:
            if overrides(hook, phase):
                progress.global_step = step if phase == "after_step" else step - 1
                yield f"{phase}, at step {step}", getattr(hook, phase)


def _later_rounds(
    trainer: Trainer, hook: HookBase, numbers: set[int], moved: dict[str, int], rounds: int
) -> Iterator[tuple[str, Callable[[], None]]]:
    round_counters = [name for name, value in moved.items() if value in (rounds - 1, rounds)]
    for number in _moments(numbers, rounds, trainer.max_epoch or 1):
        trainer.progress.round_index = trainer.comm_info["epoch"] = number - 1
        vars(hook).update(dict.fromkeys(round_counters, number - 1))
        for phase in ("after_epoch", "before_epoch"):
            if overrides(hook, phase):
                yield f"{phase}, in round {number}", getattr(hook, phase)


def _moments(numbers: set[int], done: int, last: int | None) -> list[int]:
    """Each number and the next, since some hooks count from 0 and some from 1. And the last."""
    ahead = sorted(number for number in numbers if done < number)[:_MOST_MOMENTS]
    moments = {last or 0, *ahead, *(number + 1 for number in ahead)}
    return sorted(moment for moment in moments if done < moment <= (last or moment))


def _words_in(cls: type) -> set[Any]:
    """The names and constants in the methods of a user's class, by which pimm guesses what it does."""
    members = (member for base in cls.__mro__ if not is_builtin(base) for member in vars(base).values())
    codes = [member.__code__ for member in members if isinstance(member, types.FunctionType)]
    found = set()
    while codes:
        code = codes.pop()
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        found |= {*code.co_names, *code.co_consts}
    return found


def _numbers_in(hook: HookBase, cfg: Config) -> set[int]:
    """Those of its attributes, of its code, and of the config's keys that its code names."""
    words = _words_in(type(hook))
    named = [value for key, value in leaves(plain(cfg)) if key.rpartition(".")[2] in words]
    values = [*words, *named, *vars(hook).values(), *integers_of(hook).values()]
    values += [item for value in values if isinstance(value, list | tuple | set | frozenset | dict) for item in value]
    return {value for value in values if type(value) is int}
