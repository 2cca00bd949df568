"""Calls the hooks of a phase: each seeded on its own, timed, and named if it fails. It also holds their states."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from pimm.engines.hooks.builder import identities
from pimm.engines.hooks.default import PHASES, HookBase
from pimm.parallel.dtensors import shard_like
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import CheckpointError, ConfigError, add_note
from pimm.utils.seeding import derive_seed, seed_all, seed_at
from pimm.utils.watchdog import PhaseTimer

logger = logging.getLogger("pimm")

STEP_PHASES = ("before_step", "after_backward", "after_step")


class Call(NamedTuple):
    hook: HookBase
    identity: str
    method: Callable[..., Any]
    label: str
    seed: int | None


def overrides(hook: HookBase, method: str) -> bool:
    return getattr(getattr(hook, method), "__func__", None) is not getattr(HookBase, method)


def _may_draw(hook: HookBase) -> bool:
    return vars(hook).get("draws_random", vars(type(hook)).get("draws_random", True))


class HookCalls:
    """A phase that a hook does not override costs nothing."""

    def __init__(self, timer: PhaseTimer) -> None:
        self.timer = timer
        #: For `load_state_dict`: a hook's identity, and the one that it had in the checkpoint.
        self.predecessors: dict[str, str] = {}
        #: For `load_state_dict`: whether whole tensors must be cut as the hooks' own are.
        self.is_sharded = False
        self.set_hooks([], 0, 0)

    def set_hooks(self, hooks: Sequence[HookBase], seed: int, data_rank: int) -> None:
        self.hooks = dict(zip(identities(hooks), hooks, strict=True))

        def call(identity: str, hook: HookBase, phase: str) -> Call:
            rank = 0 if phase == "modify_config" else data_rank  # All ranks must arrive at one config.
            own_seed = derive_seed(seed, "hook", identity, phase, rank) if _may_draw(hook) else None
            return Call(hook, identity, getattr(hook, phase), f"{identity}.{phase}", own_seed)

        self.phases = {
            phase: [call(identity, hook, phase) for identity, hook in self.hooks.items() if overrides(hook, phase)]
            for phase in (*PHASES, "rehearse")
        }

    def draws_in(self, phase: str) -> bool:
        return any(call.seed is not None for call in self.phases[phase])

    def run(self, phase: str, step: int, *args: Any, then: str | None = None, only_evaluators: bool = False) -> None:
        """`step` is the one under way or, between steps, the last one done. `then` labels the time that follows."""
        if not (self.phases[phase] or then):
            return
        timer = self.timer
        outer = then or timer.current[0]
        for hook, identity, method, label, seed in self.phases[phase]:
            if only_evaluators and not hook.evaluates:
                continue
            timer.switch(label)
            if seed is not None:
                seed_all(seed_at(seed, step))
            try:
                method(*args)
            except Exception as error:
                if isinstance(error, ConfigError) and phase in ("modify_config", "check_setup"):
                    raise ConfigError(f"hooks[{list(self.hooks).index(identity)}] ({identity}): {error}") from error
                add_note(error, f"Raised by the hook {identity} in {phase}, at step {step}.")
                raise
        timer.switch(outer)

    def close(self, step: int) -> Exception | None:
        """Close every hook, whatever the others do. Returns the first error, and logs the rest."""
        first = None
        for call in self.phases["close"]:
            try:
                call.method()
            except Exception as error:
                add_note(error, f"Raised by the hook {call.identity} in close, at step {step}.")
                if first is not None:
                    logger.error(f"{call.label} failed too.", exc_info=error)
                first = first or error
        return first

    def unwatched_labels(self) -> set[str]:
        """The calls that may rightly take long, which the watchdog leaves alone."""
        calls = ((phase, call) for phase, own in self.phases.items() for call in own)
        return {call.label for phase, call in calls if phase not in STEP_PHASES or call.hook.evaluates}

    def state_dict(self) -> dict[str, Any]:
        """The state of each hook that has one, by its identity."""
        states = {}
        for identity, hook in self.hooks.items():
            if overrides(hook, "state_dict"):
                with _blamed(identity, "state_dict"):
                    states[identity] = hook.state_dict()
                if not isinstance(states[identity], dict):
                    raise CheckpointError(f"{identity}.state_dict must return a dict, not {states[identity]!r}.")
        return states

    def load_state_dict(self, states: dict[str, Any]) -> None:
        states, taken = dict(states), self.predecessors.values()
        for identity, hook in self.hooks.items():
            if (source := self.predecessors.get(identity, None if identity in taken else identity)) in states:
                with _blamed(identity, "load_state_dict"):
                    state = states.pop(source)
                    hook.load_state_dict(shard_like(state, hook.state_dict()) if self.is_sharded else state)
            elif overrides(hook, "state_dict"):
                logger.info(f"The checkpoint has no state for the hook {identity}, which starts afresh.")
        if states:
            logger.warning(f"The checkpoint's state of {', '.join(states)} is dropped: no such hook is in the list.")
        hooks = self.hooks.items()
        if bare := [name for name, hook in hooks if not is_builtin(type(hook)) and not overrides(hook, "state_dict")]:
            logger.info(f"These hooks have no state_dict, so whatever they remember starts afresh: {', '.join(bare)}.")


@contextmanager
def _blamed(identity: str, method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        add_note(error, f"Raised by the hook {identity} in {method}.")
        raise
