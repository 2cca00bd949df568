"""Calls the hooks of a phase: each seeded on its own, timed, and named if it fails."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pimm.engines.hooks.builder import identities
from pimm.engines.hooks.default import PHASES, HookBase
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import derive_seed, seed_all, seed_at
from pimm.utils.watchdog import Lane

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

    def __init__(self, hooks: Sequence[HookBase], seed: int, lane: Lane) -> None:
        self.hooks = dict(zip(identities(hooks), hooks, strict=True))
        self.lane = lane
        self.phases = {
            phase: [
                Call(hook, identity, getattr(hook, phase), f"{identity}.{phase}", self._seed(seed, identity, phase))
                for identity, hook in self.hooks.items()
                if overrides(hook, phase)
            ]
            for phase in (*PHASES, "rehearse")
        }

    def _seed(self, seed: int, identity: str, phase: str) -> int | None:
        rank = 0 if phase == "modify_config" else comm.get_rank()  # All ranks must arrive at one config.
        return derive_seed(seed, "hook", identity, phase, rank) if _may_draw(self.hooks[identity]) else None

    def run(self, phase: str, step: int, *args: Any, then: str | None = None) -> None:
        """`step` is the one under way or, between steps, the last one done. `then` labels the time that follows."""
        lane = self.lane
        outer = then or lane.current[0]
        for _, identity, method, label, seed in self.phases[phase]:
            lane.switch(label)
            if seed is not None:
                seed_all(seed_at(seed, step))
            try:
                method(*args)
            except Exception as error:
                if isinstance(error, ConfigError) and phase in ("modify_config", "check_setup"):
                    raise ConfigError(f"hooks[{list(self.hooks).index(identity)}] ({identity}): {error}") from error
                error.add_note(f"Raised by the hook {identity} in {phase}, at step {step}.")
                raise
        lane.switch(outer)

    def close(self, step: int) -> Exception | None:
        """Close every hook, whatever the others do. Returns the first error, and logs the rest."""
        first = None
        for call in self.phases["close"]:
            try:
                call.method()
            except Exception as error:
                error.add_note(f"Raised by the hook {call.identity} in close, at step {step}.")
                if first is not None:
                    logger.error(f"{call.label} failed too.", exc_info=error)
                first = first or error
        return first

    def patient_labels(self) -> set[str]:
        """The calls that may rightly take long, which the watchdog leaves alone."""
        calls = ((phase, call) for phase, own in self.phases.items() for call in own)
        return {call.label for phase, call in calls if phase not in STEP_PHASES or call.hook.evaluates}
