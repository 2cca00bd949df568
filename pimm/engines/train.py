"""The training loop.

    before_train
      before_epoch
        load -> before_step -> run_step -> after_step -> flush, save, stop?
      after_epoch -> flush, save, stop?
    after_train
    close

`base.py` builds the parts, `services.py` is what hooks see, `step.py` is the update, and `sync.py` decides when to
flush, save and stop.
"""

import signal
from collections.abc import Sequence
from contextlib import closing, nullcontext
from functools import cached_property
from typing import Any

import torch

from pimm.checkpoint.store import BEST
from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.datasets.loading.budget import with_equal_passes
from pimm.engines.build import data
from pimm.engines.loop.base import TrainerParts
from pimm.engines.loop.progress import StepResult
from pimm.engines.loop.signals import Stopped
from pimm.engines.loop.sync import Decision, SavePolicy
from pimm.engines.step.stepper import SKIPPED_TAG
from pimm.models.builder import build_run_model
from pimm.utils.errors import ConfigError, NoUpdateError
from pimm.utils.registry import Registry
from pimm.utils.seeding import derive_seed, preserved_rng, seed_all, seed_at

TRAINERS = Registry("trainers", ["pimm.engines.trainers"])

_DATA_SLOWDOWN_TO_WARN = 1.6


class TrainerBase(TrainerParts):
    """The loop, with its hooks, logs and checkpoints. A subclass defines the `build_` methods and `run_step`."""

    _saved_position: tuple[int, int, bool] | None = None
    _has_advised = _has_reserved = False

    def train(self) -> None:
        """Train to the end. After saving on a signal it raises `SystemExit`, with 128 plus the signal's number."""
        if self._was_finished():
            self.logger.info(f"The run in {self.run_dir.location} is finished. To train on, raise epoch or max_iter.")
            return self.close()
        with self._running():
            self.before_train()
            self._restore_optimizer()
            while not self.cfg.test_only and not (self.state.round_is_closed and self.is_done()):
                self.run_epoch()
            self._end_training()
            if self.cfg.test_only and (figures := self.run_evaluators()):
                self.log(figures)
                self.logger.info("Val: " + " ".join(f"{tag}: {value:.6g}" for tag, value in figures.items()))
            self.after_train()

    def run_epoch(self) -> None:
        self._begin_round()
        self.before_epoch()
        self._restore_hooks()
        with closing(self._steps()) as steps:
            while not self.is_done() and self._load_step(steps):
                if self.global_step + 1 in self.feed.batching.skipped:
                    self._pass_over()
                else:
                    self._begin_step()
                    self.before_step()
                    self._prepare_update()
                    self.run_step()
                    self._count_step()
                    self.after_step()
                self._end_step()
                self._act(self.sync.poll(self.global_step), self._best_after_step())
        is_whole = not self.is_done() or self.state.steps_in_round == self.feed.steps_per_epoch
        self._end_steps(is_whole)
        self.after_epoch()
        self._end_round(is_whole)
        self.sync.sync_next_step()
        decision = self.sync.poll(self.global_step)
        self._act(decision._replace(save=decision.save or self.save_policy is not None), self._names_after_round())

    def _act(self, decision: Decision, names: Sequence[str]) -> None:
        """Flush, save and stop. A checkpoint that has further `names` is always saved."""
        if decision.flush:
            self._flush(decision.data_slowdown)
        if decision.save or names:
            self._save(names)
        if decision.stop:
            self.checkpointer.wait()
            name = signal.Signals(decision.stop).name
            self.logger.info(f"Stopped by {name} after step {self.global_step}, which is saved.")
            raise Stopped(decision.stop)

    def is_done(self) -> bool:
        return self.state.is_done()

    # The phases. A subclass may extend them.

    def before_train(self) -> None:
        self.calls.run("before_train", self.global_step)

    def before_epoch(self) -> None:
        self.calls.run("before_epoch", self.global_step - self.state.steps_in_round)

    def before_step(self) -> None:
        self.calls.run("before_step", self.global_step + 1)

    def run_step(self) -> None:
        raise NotImplementedError

    def after_backward(self) -> None:
        self.usage.calls_after_backward = True
        # The optimizer may draw too, and must not notice the hooks.
        with preserved_rng() if self.calls.draws_in("after_backward") else nullcontext():
            self.calls.run("after_backward", self.global_step + 1)

    def after_step(self) -> None:
        self.calls.run("after_step", self.global_step, then="logging")

    def after_epoch(self) -> None:
        self.calls.run("after_epoch", self.global_step)

    def after_train(self) -> None:
        self.calls.run("after_train", self.global_step)

    # Between the phases.

    def _begin_round(self) -> None:
        state = self.state
        state.round_index, state.round_is_closed, self.start_iter = state.rounds_done, False, state.steps_in_round
        self.comm_info.update(epoch=self.epoch, iter=max(self.start_iter - 1, 0))
        if not self.start_iter:
            self.logs.open_row(self.global_step + 1)
        self.model.train()

    def _steps(self) -> Any:
        if self.train_loader is not self._given_loader:
            raise RuntimeError("trainer.train_loader was replaced, which has no effect. Override build_train_loader.")
        steps = self.feed.steps(self.epoch, self.state.steps_in_round)
        return steps if self.cfg.micro_batch_budget is None else with_equal_passes(steps)

    def _load_step(self, steps: Any) -> bool:
        """Take the next step's batches. False at the end of the round."""
        self.timer.switch("loading")
        self.step_started = self.timer.current[1]
        step: Step | None = next(steps, None)
        if step is None:
            return False
        self.step_data, self.step_result = step, StepResult()
        self.comm_info["iter"] = self.state.steps_in_round
        self.logs.open_row(self.global_step + 1)
        if step.events:
            self.counters.add(step.events)
        if step.figures:
            self.log(step.figures)
        return True

    def _begin_step(self) -> None:
        self.comm_info.begin_step(self.step_data.micro_batches, self.stepper.accumulate.upload)
        self.data_time = self.timer.switch("stepping")

    def _pass_over(self) -> None:
        """A step of `skip_steps` has no batch and no outputs. So of the hooks only those that evaluate are called."""
        self.step_data, self.step_result = Step([]), self.stepper.pass_over()
        self.comm_info.pop("model_output_dict", None)
        self.state.count_step(0, is_skipped=True)
        self.log({SKIPPED_TAG: self.stepper.skipped})
        self.calls.run("after_step", self.global_step, then="logging", only_evaluators=True)

    @cached_property
    def _model_seed(self) -> int:
        return derive_seed(self.cfg.seed, "model", self.parallel.data_rank, 0)

    def _prepare_update(self) -> None:
        self.comm_info.pop("model_output_dict", None)  # The last step's outputs need not outlive it.
        self.lr = self.optimizer.param_groups[0]["lr"]
        self.parallel.begin_step()
        seed_all(seed_at(self._model_seed, self.global_step))

    def _count_step(self) -> None:
        self.usage.check_step(self.comm_info.reads, len(self.step_data.micro_batches), self.calls)
        self.state.count_step(self.step_data.samples, self.step_result.is_skipped)

    def _end_step(self) -> None:
        self.logs.end_line(self.comm_info["iter_info"])
        self.comm_info["iter_info"] = ""
        if not (self._has_reserved or self.step_result.is_skipped or self.save_policy is None):
            self._has_reserved = True
            self.checkpointer.reserve()
        if self.step_result.is_signalled:
            self.sync.sync_next_step()

    def _end_steps(self, is_whole: bool) -> None:
        if self.state.steps_in_round == 0 and is_whole:
            raise ConfigError(f"The training data gave no batch in round {self.epoch + 1}.")
        self.timer.switch("logging")
        self.flush_pending()

    def _end_round(self, is_whole: bool) -> None:
        self.state.close_round(is_whole)
        self.log(self.counters.tags() | ({SKIPPED_TAG: self.stepper.skipped} if self.stepper.skipped else {}))
        if is_whole:
            self.start_iter = 0
            self.storage.reset_histories()
        if self.cfg.empty_cache_per_epoch:
            torch.cuda.empty_cache()
        self.usage.check_results(self.hooks, self.save_policy is not None, self.run_dir.path)

    def _end_training(self) -> None:
        """Wait for pending checkpoints. Later signals exit at once, and a resume runs `after_train` again."""
        self._restore_hooks()
        self.timer.switch("saving")
        self.wait_for_checkpoints()
        never_updated = not self.state.updates or self.stepper.skipped == self.global_step
        if self.global_step and never_updated and not self.cfg.test_only:
            raise NoUpdateError(
                f"None of the {self.global_step} steps updated the weights. Each was skipped, for a loss_count of 0, "
                "a value that is not finite, an fp16 overflow or skip_steps. Check the labels and the loss."
            )
        if self.parallel.is_distributed:  # The other ranks may be anywhere, so there is no closing together.
            self.signals.uninstall()
        else:
            self.signals.stop_at_once()

    # Flushing and saving.

    def _flush(self, data_slowdown: float) -> None:
        self.flush_pending()
        self.run_log.record_if_due(self.calls)
        if data_slowdown >= _DATA_SLOWDOWN_TO_WARN and self.parallel.is_main and not self._has_advised:
            self._has_advised, share = True, 1 - 1 / data_slowdown
            self.logger.warning(f"{share:.0%} of the time goes on waiting for data. {self.feed.remedy(data_slowdown)}")

    def _has_improved(self) -> bool:
        if (value := self.best.judge(self.best_metric_value)) is not None:
            self.best_metric_value = value
        return value is not None and self.save_policy is not None

    def _best_after_step(self) -> Sequence[str]:
        if not (self.best.is_new() and self._has_improved()):
            return ()
        if self.best.is_shared or self.parallel.is_sharded or not self.parallel.is_distributed:
            return [BEST]
        self.checkpointer.save_weights([BEST], self.save_policy.keep_last)  # The other ranks may not know of it.
        return ()

    def _names_after_round(self) -> Sequence[str]:
        is_new, self.best_metric_value = self.best.share(self.best_metric_value)
        names = [BEST] if is_new and self._has_improved() else []
        every, rounds = self.save_policy and self.save_policy.save_freq, self.state.rounds_done
        return [*names, f"epoch_{rounds}"] if every and not self.state.steps_in_round and rounds % every == 0 else names

    def _save(self, names: Sequence[str]) -> None:
        position = (self.global_step, self.state.rounds_done, self.state.round_is_closed)
        if position == self._saved_position and not names:
            return
        outer = self.timer.current[0]
        self.timer.switch("saving")
        self.flush_pending()
        self.parallel.check_replicas()
        self.checkpointer.shared_hooks = [name for name, hook in self.calls.hooks.items() if hook.shared_state]
        self.checkpointer.save(self.facts, names, (self.save_policy or SavePolicy()).keep_last, self.logs.mark())
        self._saved_position = position
        self.sync.note_save()
        self.timer.switch(outer)


@TRAINERS.register_module(["DefaultTrainer", "Trainer"])
class Trainer(TrainerBase):
    """Trains `cfg.model` on `cfg.data.train`."""

    def run_step(self) -> None:
        loaded = self.step_data.micro_batches
        pairs = zip(self.comm_info.batches(), loaded, strict=False)  # A hook may have dropped some.
        batches = [MicroBatch(data, own.ids, own.samples) for data, own in pairs]
        self.step_result = self.stepper(batches, self._after_backward, self.step_data.weight, self.step_data.id_rank)
        if self.step_result.is_skipped:
            self.log({SKIPPED_TAG: self.stepper.skipped})

    def _after_backward(self, outputs: dict[str, Any]) -> None:
        self.comm_info["model_output_dict"] = outputs
        self.after_backward()

    def build_model(self) -> torch.nn.Module:
        model = build_run_model(self.cfg)
        if not isinstance(model, torch.nn.Module):
            raise ConfigError(f"model: expected a torch.nn.Module, and got a {type(model).__name__}.")
        return model

    def build_train_dataset(self) -> Any:
        return data.dataset_of(self.cfg, "train", self.module)

    def build_train_loader(self) -> Any:
        return data.train_loader_of(self.cfg, self.build_train_dataset(), self.parallel)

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
