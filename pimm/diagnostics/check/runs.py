"""One short run of a config, and what it showed."""

import itertools
import os
from collections.abc import Generator, Iterator
from contextlib import closing, redirect_stdout, suppress
from typing import Any

from pimm.config import Config
from pimm.datasets.loading.batches import Step
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.diagnostics.check.datasets import dataset_problems
from pimm.diagnostics.check.digests import fingerprint, memory_of
from pimm.diagnostics.check.rehearsal import integers_of, rehearse
from pimm.engines.hooks.default import HookBase
from pimm.engines.loop.signals import Stopped
from pimm.engines.loop.sync import SavePolicy
from pimm.engines.train import Trainer, build_trainer
from pimm.utils.errors import NoUpdateError

_STEPS = 6
_STEPS_IN_ROUND = 3
_EVAL_BATCHES = 2


class _Rehearsed(Stopped):
    """Ends a run whose hooks have been told that it is further than it is."""


class _FewBatches:
    """The start of a validation loader that a trainer's subclass built."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._loader, _EVAL_BATCHES)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return min(len(self._loader), _EVAL_BATCHES)


class ShortRun(HookBase):
    """Six steps in two rounds, on the real run's schedule, with a checkpoint in the second. It is a hook too."""

    name = "pimm check"
    draws_random = False

    def __init__(self, cfg: Config, rehearses: bool = False) -> None:
        self.batches: dict[int, int] = {}
        #: What hooks and model remembered just after the checkpoint, and at the end.
        self.at_checkpoint: dict[tuple[str, str], int] = {}
        self.at_end: dict[tuple[str, str], int] = {}
        self.problems: list[str] = []
        self.weights = 0
        self._rehearses = rehearses
        EvalLoader.most_batches = _EVAL_BATCHES
        try:
            with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
                trainer = build_trainer(cfg)
                self.phases = {
                    phase: [call.identity for call in calls] for phase, calls in trainer.hook_runner.phases.items()
                }
                self._shorten(trainer)
                with suppress(_Rehearsed, NoUpdateError):  # A few steps may all overflow in fp16.
                    trainer.train()
        finally:
            EvalLoader.most_batches = None
        self.data = trainer.feed.describe()
        self.size = sum(parameter.numel() for parameter in trainer.module.parameters())
        self.total_steps = trainer.total_steps
        self.steps = trainer.global_step
        del self.trainer  # Three models need not fit in memory at once.

    def _shorten(self, trainer: Trainer) -> None:
        steps = min(_STEPS, trainer.total_steps or _STEPS)
        trainer.progress.max_iter = steps
        self.saved_step = max(steps - 2, 1)
        policy = trainer.save_policy or SavePolicy()
        trainer.checkpointer.set_policy(policy._replace(every_n_steps=self.saved_step, keep_last=_STEPS))
        if not isinstance(trainer.val_loader, EvalLoader | None):
            trainer.val_loader = _FewBatches(trainer.val_loader)
        all_steps = trainer.feed.steps

        def short_first_round(round_index: int, start: int) -> Generator[Step, None, None]:
            with closing(all_steps(round_index, start)) as loaded:
                yield from itertools.islice(loaded, _STEPS_IN_ROUND - start if round_index == 0 else None)

        if (trainer.max_epoch or 1) > 1 and steps == _STEPS:
            trainer.feed.steps = short_first_round  # type: ignore[method-assign]
        trainer.hooks.insert(0, self)
        self.trainer = trainer
        trainer.register_hooks([])

    def before_train(self) -> None:
        self._integers = {identity: integers_of(hook) for identity, hook in self.trainer.hook_runner.hooks.items()}

    def before_step(self) -> None:
        trainer = self.trainer
        self.batches[trainer.global_step + 1] = fingerprint(trainer.comm_info["micro_batches"])
        if trainer.global_step == self.saved_step:
            self.at_checkpoint = memory_of(self.trainer)

    def after_epoch(self) -> None:
        if not self.trainer.progress.has_steps_left():
            self.at_end = memory_of(self.trainer)
            self.weights = fingerprint(self.trainer.module)
            if self._rehearses:
                self.problems = [*dataset_problems(self.trainer), *rehearse(self.trainer, self._integers)]
                raise _Rehearsed(0)
