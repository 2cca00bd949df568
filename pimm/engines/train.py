"""The training loop.

    before_train
      before_epoch
        load -> before_step -> run_step -> after_step -> log, save, stop?
      after_epoch -> log, save, stop?
    after_train
    close

`assembly.py` builds the parts, `step.py` is the update, `meetings.py` is "log, save, stop?", and `job.py` opens and
closes the run's folder.
"""

from collections.abc import Iterable
from contextlib import closing, nullcontext
from typing import Any

import torch

from pimm.datasets.batches import Step
from pimm.engines import data
from pimm.engines.assembly import assemble
from pimm.engines.calls import HookCalls
from pimm.engines.counters import DataCounters
from pimm.engines.device import Uploader
from pimm.engines.hooks.builder import build_hooks
from pimm.engines.services import TrainerServices
from pimm.engines.step import Stepper
from pimm.models.builder import MODELS
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.logger import get_root_logger
from pimm.utils.optimizer import build_optimizer
from pimm.utils.registry import Registry
from pimm.utils.scheduler import build_scheduler
from pimm.utils.seeding import derive_seed, preserved_rng, seed_all, seed_at
from pimm.utils.watchdog import Lane, OperationWatchdog
from pimm.writers.writer import Writer

TRAINERS = Registry("trainers")


class TrainerBase(TrainerServices):
    """The loop, with its hooks, logs and checkpoints. A subclass builds the parts and defines `run_step`."""

    calls: HookCalls
    stepper: Stepper
    counters: DataCounters
    upload: Uploader
    watchdog: OperationWatchdog
    lane: Lane
    max_iter: int | None
    is_main: bool
    is_distributed: bool

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self.logger = get_root_logger()
        self.rounds_done = self.steps_in_round = 0
        self.round_is_closed = True
        assemble(self, cfg)
        self._model_seed = derive_seed(self.cfg.seed, "model", comm.get_rank(), 0)

    def train(self) -> None:
        """Train to the end. After saving on a signal it raises `SystemExit`, with 128 plus the signal's number."""
        if self.job.was_finished:
            return self.job.leave_finished()
        with self.job.running():
            self.before_train()
            self.job.restore_optimizer()
            while not self.cfg.test_only and not (self.round_is_closed and self.is_done()):
                self.run_epoch()
            self.job.end_training()
            self.after_train()

    def run_epoch(self) -> None:
        self._begin_round()
        self.before_epoch()
        self.job.restore_hooks()
        if self.train_loader is not self.feed and self.train_loader is not getattr(self.feed, "loader", None):
            raise RuntimeError("trainer.train_loader was replaced, which has no effect. Override build_train_loader.")
        with closing(self.feed.steps(self.epoch, self.steps_in_round)) as steps:
            while not self.is_done():
                self.lane.switch("loading")
                self.step_started = self.lane.current[1]
                if (step := next(steps, None)) is None:
                    break
                self._begin_step(step)
                self.before_step()
                self.lr = self.optimizer.param_groups[0]["lr"]
                seed_all(seed_at(self._model_seed, self.global_step))
                self.run_step()
                self._count_step()
                self.after_step()
                self._end_step()
            else:
                if self.steps_in_round != self.feed.steps_per_epoch:
                    return self._end_round(is_whole=False)
        self._end_round(is_whole=True)

    def is_done(self) -> bool:
        if self.max_iter is not None and self.global_step >= self.max_iter:
            return True
        return self.stop_reason is not None or (self.max_iter is None and self.rounds_done >= (self.max_epoch or 0))

    # The phases. A subclass may extend them.

    def before_train(self) -> None:
        self.calls.run("before_train", self.global_step)

    def before_epoch(self) -> None:
        self.calls.run("before_epoch", self.global_step - self.steps_in_round)

    def before_step(self) -> None:
        if self.calls.phases["before_step"]:
            self.calls.run("before_step", self.global_step + 1)

    def after_backward(self) -> None:
        if calls := self.calls.phases["after_backward"]:
            # The optimizer may draw too, and must not notice the hooks.
            with preserved_rng() if any(call.seed is not None for call in calls) else nullcontext():
                self.calls.run("after_backward", self.global_step + 1)

    def after_step(self) -> None:
        self.calls.run("after_step", self.global_step, then="logging")

    def after_epoch(self) -> None:
        self.calls.run("after_epoch", self.global_step)

    def after_train(self) -> None:
        self.calls.run("after_train", self.global_step)

    def register_hooks(self, hooks: Iterable[Any]) -> None:
        """Append hooks, built or as `dict(type=...)`."""
        for hook in build_hooks(hooks):
            hook.trainer = self  # type: ignore[assignment]
            self.hooks.append(hook)
        self.calls = HookCalls(self.hooks, self.cfg.seed, self.lane)
        self.watchdog.patient = self.calls.patient_labels()

    # Bookkeeping.

    def _begin_round(self) -> None:
        self.epoch, self.start_iter, self.round_is_closed = self.rounds_done, self.steps_in_round, False
        self.comm_info.update(epoch=self.epoch, iter=max(self.start_iter - 1, 0))
        if not self.start_iter:
            self.logs.open_row(self.global_step + 1)
        self.model.train()

    def _begin_step(self, step: Step) -> None:
        self._micro_batches, self.step_samples, self.micro_samples, batches = step.micro_batches, step.samples, [], []
        for part in step.micro_batches:
            self.micro_samples.append(part.samples)
            batches.append(self.upload(part.data))
        self.data_time = self.lane.switch("stepping")
        self.logs.open_row(self.global_step + 1)
        if step.events:
            self.counters.add(step.events)
        if step.figures:
            self.logs.row.update(step.figures)
        info = self.comm_info
        info["iter"], info["input_dict"], info["micro_batches"] = self.steps_in_round, batches[0], batches
        self._first_batch = batches[0]
        self.step_skipped = False

    def _count_step(self) -> None:
        self.global_step += 1
        self.steps_in_round += 1
        self.updates += not self.step_skipped
        self.samples_seen += self.step_samples

    def _end_step(self) -> None:
        self.logs.end_line(self.comm_info["iter_info"])
        self.comm_info["iter_info"] = ""
        self.meetings.after_step()

    def _end_round(self, is_whole: bool) -> None:
        """A round that `max_iter` or a hook cut short keeps its position, so that a longer run can go on inside it."""
        if self.steps_in_round == 0 and is_whole:
            raise ConfigError(f"The training data gave no batch in round {self.epoch + 1}.")
        self.lane.switch("logging")
        self.after_epoch()
        self.round_is_closed = True
        if is_whole:
            self.rounds_done, self.steps_in_round, self.start_iter = self.rounds_done + 1, 0, 0
            self.storage.reset_histories()
        if self.cfg.empty_cache_per_epoch:
            torch.cuda.empty_cache()
        self.meetings.after_epoch()

    # What a subclass defines.

    def run_step(self) -> None:
        raise NotImplementedError

    def build_model(self) -> torch.nn.Module:
        raise NotImplementedError

    def build_train_loader(self) -> Any:
        raise NotImplementedError

    def build_val_loader(self) -> Any:
        return None

    def build_optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.cfg.optimizer, self.module, self.cfg.param_dicts)

    def build_scheduler(self) -> Any:
        return build_scheduler(self.cfg.scheduler, self.optimizer, self.total_steps)

    def build_scaler(self) -> Any:
        return (
            torch.amp.GradScaler(self.device.type) if self.cfg.enable_amp and self.cfg.amp_dtype == "float16" else None
        )

    def build_writer(self) -> Any:
        return Writer(self.logs) if self.is_main else None


@TRAINERS.register_module(["DefaultTrainer", "Trainer"])
class Trainer(TrainerBase):
    """Trains `cfg.model` on `cfg.data.train`."""

    def run_step(self) -> None:
        batches = self.comm_info["micro_batches"]
        if self.comm_info["input_dict"] is not self._first_batch:  # A hook has replaced it.
            batches[0] = self.comm_info["input_dict"]
        if self.calls.phases["before_step"]:
            batches = self.to_device(batches)
        self.stepper(batches)

    def build_model(self) -> torch.nn.Module:
        model = MODELS.build(self.cfg.model, where="model")
        if not isinstance(model, torch.nn.Module):
            raise ConfigError(f"model: expected a torch.nn.Module, and got a {type(model).__name__}.")
        return model

    def build_train_loader(self) -> Any:
        return data.train_loader_of(self.cfg, data.dataset_of(self.cfg, "train", self.module), self.device)

    def build_val_loader(self) -> Any:
        if self.cfg.evaluate and self.cfg.data.get("val") is not None:
            return self.build_eval_loader("val", self.cfg.batch_size_val_per_gpu)
        return None


DefaultTrainer = Trainer


def build_trainer(cfg: Any) -> Trainer:
    """The trainer that `cfg.train` names."""
    if problems := TRAINERS.problems(cfg.train, "train", ["cfg"]):
        raise ConfigError("\n".join(problems))
    return TRAINERS.resolve(cfg.train["type"])(cfg=cfg, **{key: cfg.train[key] for key in cfg.train if key != "type"})
