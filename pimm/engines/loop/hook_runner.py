"""Calls the hooks of a phase: each seeded on its own, timed, and named if it fails. It also holds their states."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from pimm.engines.hooks.builder import identities
from pimm.engines.hooks.default import PHASES, STEP_PHASES, HookBase, overrides
from pimm.engines.loop.comm_info import CommInfo, MetricPending
from pimm.engines.loop.postponing import Postponed, PostponedHooks
from pimm.evaluation.loop import Interruption, interruptible
from pimm.parallel.dtensors import shard_like
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import CheckpointError, ConfigError, add_note
from pimm.utils.seeding import derive_seed, draws_random, has_drawn_since, seed_all, seed_at
from pimm.utils.watchdog import PhaseTimer

logger = logging.getLogger("pimm")


class Call(NamedTuple):
    """One hook's method for one phase. `seed` is None for a hook that draws nothing."""

    hook: HookBase
    identity: str
    phase: str
    method: Callable[..., Any]
    label: str
    seed: int | None


class HookRunner:
    """The hooks by their identities. A phase that a hook does not override costs nothing.

    In the methods, `step` is the step under way or, between steps, the last one done.
    """

    def __init__(self, timer: PhaseTimer, info: CommInfo) -> None:
        self._timer = timer
        self.timings = timer.timings
        self._info = info
        self.postponed = PostponedHooks(info)
        #: The call under way.
        self.current: Call | None = None
        self.set_hooks([], 0, 0)

    def set_hooks(self, hooks: Sequence[HookBase], seed: int, data_rank: int) -> None:
        self.hooks = dict(zip(identities(hooks), hooks, strict=True))
        self.phases: dict[str, list[Call]] = {}
        for phase in (*PHASES, "rehearse"):
            rank = 0 if phase == "modify_config" else data_rank  # All ranks must arrive at one config.
            self.phases[phase] = [
                _call_of(hook, identity, phase, seed, rank)
                for identity, hook in self.hooks.items()
                if overrides(hook, phase)
            ]

    def draws_in(self, phase: str) -> bool:
        return any(call.seed is not None for call in self.phases[phase])

    def run(self, phase: str, step: int, *args: Any) -> None:
        """Call every hook of the phase."""
        outer = self._timer.label
        for call in self.phases[phase]:
            self.call(call, step, *args)
        if self.phases[phase]:
            self._timer.switch(outer)

    def call(self, call: Call, step: int, *args: Any) -> None:
        self._timer.switch(call.label)
        if call.seed is not None:
            seed_all(seed_at(call.seed, step))
        self.current = call
        try:
            call.method(*args)
        except Exception as error:
            if isinstance(error, ConfigError) and call.phase in ("modify_config", "check_setup"):
                place = list(self.hooks).index(call.identity)
                raise ConfigError(f"hooks[{place}] ({call.identity}): {error}") from error
            add_note(error, f"Raised by the hook {call.identity} in {call.phase}, at step {step}.")
            raise
        finally:
            self.current = None

    def before_step(self, step: int, micro_batches: int) -> bool:
        """Call every hook's `before_step`. Returns whether one has edited the batch."""
        is_edited = False
        for call in self.phases["before_step"]:
            self._info.watch_batches()
            if micro_batches > 1:
                is_edited |= self._call_for_micro_batches(call, step)
            else:
                self.call(call, step)
                is_edited |= self._info.were_batches_edited()
        if self.phases["before_step"]:
            self._timer.switch("stepping")
        return is_edited

    def _call_for_micro_batches(self, call: Call, step: int) -> bool:
        """A hook that works on `input_dict`, which is only the first micro-batch, is called for the others too.

        That is one which edits it, or which has read it and drawn a random number, and so may edit another.
        """
        attributes = _attributes_of(call.hook)
        self.call(call, step)
        is_edited = self._info.were_batches_edited()
        if self._info.batch_reads != {"input_dict"}:
            return is_edited
        is_repeatable = _attributes_of(call.hook) == attributes
        if is_edited and not is_repeatable:
            raise ConfigError(
                f"{call.identity} edits comm_info['input_dict'], which is only the first of a step's micro-batches. It "
                "also changes its own attributes, so it cannot be called for each. "
                "Loop over comm_info['micro_batches'] in it."
            )
        if not is_edited and not (is_repeatable and _has_drawn(call, step)):
            return False

        def call_again(number: int) -> None:
            self.call(call._replace(seed=call.seed and derive_seed(call.seed, number)), step)

        self._info.call_for_later_batches(call_again)
        return True

    def after_step(self, step: int, only_evaluators: bool = False) -> None:
        """A validation that a signal or a failure ends is put off, and the other hooks still get this step."""
        calls = self.phases["after_step"]
        if only_evaluators:
            calls = [call for call in calls if call.hook.evaluates]
        self._after_step(calls, step)

    def finish_postponed_step(self, step: int) -> None:
        """Call the `after_step` of the hooks that the job before had put off."""
        identities = self.postponed.take("after_step")
        self._after_step([call for call in self.phases["after_step"] if call.identity in identities], step)

    def _after_step(self, calls: list[Call], step: int) -> None:
        for call in calls:
            try:
                self.call(call, step)
            except (Postponed, MetricPending, Exception) as reason:
                self.postponed.put_off([call], reason, step)
        self._info.is_metric_pending = False
        self._timer.switch("logging")

    def after_epoch(self, step: int) -> None:
        """A validation that a signal or a failure ends is put off, with all the hooks after it."""
        calls = self.phases["after_epoch"]
        if identities := self.postponed.take("after_epoch"):
            calls = [call for call in calls if call.identity in identities]
        for place, call in enumerate(calls):
            try:
                self.call(call, step)
            except (Postponed, Exception) as reason:
                self.postponed.put_off(calls[place:], reason, step)
                break
        self._info.is_metric_pending = False
        self._timer.switch("logging")

    def validating(self, signal: Callable[[], int]) -> AbstractContextManager[None]:
        """Goes around a validation. If the call under way can be made again later, a `signal` breaks it off."""
        if self.current is None:
            return nullcontext()
        self.postponed.seen_validating.add(self.current.identity)
        if not self.postponed.may_postpone(self.current):
            return nullcontext()
        return interruptible(Interruption(signal, Postponed))

    def close(self) -> None:
        """Close every hook, whatever the others do. Raises the first error, and logs the rest."""
        first = None
        for call in self.phases["close"]:
            try:
                call.method()
            except Exception as error:
                add_note(error, f"Raised by the hook {call.identity} in close.")
                if first is not None:
                    logger.error(f"{call.label} failed too.", exc_info=error)
                first = first or error
        if first is not None:
            raise first

    def calls(self) -> Iterator[Call]:
        return (call for calls in self.phases.values() for call in calls)

    def unwatched_labels(self) -> set[str]:
        """The calls that may rightly take long, which the watchdog leaves alone."""
        return {call.label for call in self.calls() if call.phase not in STEP_PHASES or call.hook.evaluates}

    def shared_identities(self) -> list[str]:
        """The hooks whose state is the same on all ranks."""
        return [identity for identity, hook in self.hooks.items() if hook.shared_state]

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

    def load_state_dict(self, states: dict[str, Any], predecessors: dict[str, str], is_sharded: bool) -> None:
        """`predecessors` gives the identity that a hook had in the checkpoint, where that is known."""
        unclaimed = dict(states)
        stateless = []
        for identity, hook in self.hooks.items():
            source = predecessors.get(identity)
            if source is None and identity not in predecessors.values():
                source = identity
            if source in unclaimed:
                with _blamed(identity, "load_state_dict"):
                    state = unclaimed.pop(source)
                    hook.load_state_dict(shard_like(state, hook.state_dict()) if is_sharded else state)
            elif overrides(hook, "state_dict"):
                logger.info(f"The checkpoint has no state for the hook {identity}, which starts afresh.")
            elif not is_builtin(type(hook)):
                stateless.append(identity)
        if unclaimed:
            logger.info(f"The checkpoint's state of {', '.join(unclaimed)} is dropped: no such hook is in the list.")
        if stateless:
            names = ", ".join(stateless)
            logger.info(f"These hooks have no state_dict, so whatever they remember starts afresh: {names}.")


def _call_of(hook: HookBase, identity: str, phase: str, seed: int, rank: int) -> Call:
    call_seed = derive_seed(seed, "hook", identity, phase, rank) if draws_random(hook) else None
    return Call(hook, identity, phase, getattr(hook, phase), f"{identity}.{phase}", call_seed)


def _has_drawn(call: Call, step: int) -> bool:
    return call.seed is not None and has_drawn_since(seed_at(call.seed, step))


def _attributes_of(hook: HookBase) -> list[tuple[str, Any]]:
    """Enough of a hook's attributes to tell that it counts or collects something."""
    attributes = []
    for name, value in vars(hook).items():
        if isinstance(value, int | float | str):
            attributes.append((name, value))
        elif isinstance(value, list | dict | set):
            attributes.append((name, len(value)))
    return attributes


@contextmanager
def _blamed(identity: str, method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        add_note(error, f"Raised by the hook {identity} in {method}.")
        raise
