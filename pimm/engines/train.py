"""The trainer: it builds a run's parts from a config, and loops over them.

before_train
  before_epoch
    load -> before_step -> run_step -> after_step -> flush, save, stop?
  after_epoch -> flush, save, stop?
after_train
close

A step is one update of the weights. A round is what lies between `before_epoch` and `after_epoch`: one epoch, unless
`eval_epoch` makes it several. As in Pointcept, `trainer.epoch` and the names of the phases mean the round.

On a signal, all ranks save after the same step and exit. A validation that is due or under way is postponed: the
checkpoint names the hooks that are owed their call, and the next job begins with them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from operator import attrgetter
from time import perf_counter
from typing import Any

import torch
from torch import nn

from pimm.checkpoint.store import BEST
from pimm.config import Config
from pimm.datasets.loading.batches import Step
from pimm.datasets.loading.device import to_device
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.datasets.loading.feed import Feed
from pimm.engines.build import conflicts, data
from pimm.engines.build.held_out import check_held_out
from pimm.engines.build.hooks import configured_hooks, with_model_hook
from pimm.engines.build.setup import default_setup
from pimm.engines.hooks.builder import build_hooks
from pimm.engines.hooks.default import HookBase
from pimm.engines.loop import evaluating, usage
from pimm.engines.loop.best import BestMetric
from pimm.engines.loop.closing import closing_all
from pimm.engines.loop.comm_info import CommInfo
from pimm.engines.loop.hook_runner import HookRunner
from pimm.engines.loop.metrics import Metrics
from pimm.engines.loop.progress import Progress
from pimm.engines.loop.sync import SavePolicy, SyncSchedule
from pimm.engines.run import training_state
from pimm.engines.run.checkpointer import Checkpointer
from pimm.engines.run.initial_weights import WeightRule, load_initial_weights
from pimm.engines.run.resume import Resume
from pimm.engines.run.run import Run
from pimm.engines.run.summary import Summary
from pimm.engines.step.stepper import SKIPPED_TAG, Stepper, StepResult, Trainable
from pimm.models.builder import build_run_model
from pimm.optim.optimizers import build_optimizer
from pimm.optim.schedulers import ConstantRate, build_scheduler
from pimm.parallel import Parallel
from pimm.parallel.precision import needs_loss_scale
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath
from pimm.utils.logger import get_root_logger
from pimm.utils.records import recording
from pimm.utils.registry import Registry
from pimm.utils.seeding import derive_seed, preserved_rng, seed_all
from pimm.writers.writer import Writer

TRAINERS = Registry("trainers")


def _read_only(path: str) -> Any:
    return property(attrgetter(path))


@TRAINERS.register_module(["DefaultTrainer", "Trainer"])
class Trainer:
    """Trains `cfg.model` on `cfg.data.train`. A subclass may replace the `build_` methods and `run_step`."""

    global_step: int = _read_only("progress.global_step")
    samples_seen: int = _read_only("progress.samples_seen")
    epoch: int = _read_only("progress.round_index")
    max_epoch: int | None = _read_only("progress.max_epoch")
    max_iter: int | None = _read_only("progress.max_iter")
    total_steps: int | None = _read_only("progress.total_steps")
    stop_reason: str | None = _read_only("progress.stop_reason")
    step_skipped: bool = _read_only("step_result.is_skipped")
    metric_is_shared: bool = _read_only("best.is_shared")
    module: nn.Module = _read_only("parallel.module")
    device: torch.device = _read_only("parallel.device")
    is_distributed: bool = _read_only("parallel.is_distributed")
    is_sharded: bool = _read_only("parallel.is_sharded")

    # What a hook may replace. `model` may only be wrapped, since the weights that are saved are those of `module`.
    model: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: Any
    scaler: torch.amp.GradScaler | None

    # The parts that are built from the model and the data.
    parallel: Parallel
    feed: Feed
    metrics: Metrics
    stepper: Stepper
    custom_step: usage.CustomStep
    model_state: training_state.ModelState
    sync: SyncSchedule
    checkpointer: Checkpointer

    def __init__(self, cfg: Config | Mapping[str, Any]) -> None:
        """Every mistake that can be found while building is found before the run's folder is made."""
        self.cfg = default_setup(cfg)
        self.logger = get_root_logger()
        self.is_main = comm.is_main_process()
        self.progress = Progress(trains=not self.cfg.test_only)
        self.comm_info = CommInfo()
        self.best = BestMetric(self.comm_info)
        #: How to rewrite the keys of `weight`. Hooks add to it in `check_setup`.
        self.weight_rules: list[WeightRule] = []
        #: When to save, beside the end of the run. A hook sets it in `check_setup`.
        self.save_policy: SavePolicy | None = None

        # The current step: its batches as they were loaded, its result, its learning rate, and its times.
        self.step_data = Step([])
        self.step_result = StepResult()
        self.lr: Any = 0.0
        self.step_started = 0.0
        self.data_time = 0.0
        self._is_batch_edited = False

        self.hooks = configured_hooks(self.cfg, self._attach)
        self.run = Run(self.cfg, self.progress)
        self.timer = self.run.timer
        self.hook_runner = HookRunner(self.timer, self.comm_info)
        with ExitStack() as undo, recording(self.run.records):
            undo.callback(self.run.release)
            undo.callback(self.hook_runner.close)
            self.hook_runner.set_hooks(self.hooks, self.cfg.seed, data_rank=0)
            self.run.claim()
            self._build_parts()
            self._check_setup()
            self._load_weights_and_position()
            undo.pop_all()

    # The loop.

    def train(self) -> None:
        """Train to the end. After saving on a signal it raises `SystemExit`, with 128 plus the signal's number."""
        if self.run.was_finished_earlier():
            self.close()
            return
        with self._running():
            self.before_train()
            self.model_state.note_start()
            if self.run.resume is not None:
                self._resume(self.run.resume)
            while not self.progress.is_finished():
                self.run_epoch()
            self.end_training()
            self.after_train()
            self.flush_pending()

    def _resume(self, resume: Resume) -> None:
        """Hooks set up their open round again. Loading the state afterwards undoes whatever else they did in that."""
        if self.progress.is_inside_round():
            self.open_round()
        self.load_state_dict(resume.take_state())

    def run_epoch(self) -> None:
        if self.progress.steps_in_round == 0:
            self.open_round()
        if self.hook_runner.postponed.is_owed("after_step"):
            self.hook_runner.finish_postponed_step(self.global_step)
            self.sync_point()
        usage.check_loader_is_kept(self.train_loader, self._given_loader)
        usage.check_model_is_kept(self.model, self.module)
        with closing(data.steps_of(self.feed, self.progress, self.timer)) as steps:
            for step in steps:
                self.begin_step(step)
                if self.global_step + 1 in self.feed.batching.skipped:
                    self.skip_step()
                else:
                    self.before_step()
                    self.update()
                    self.after_step()
                self.metrics.logs.end_line(self.comm_info.take_line())
                self.sync_point()
        self.close_round()

    def open_round(self) -> None:
        self.progress.open_round()
        self.start_iter = self.progress.steps_in_round
        self.comm_info.update(epoch=self.epoch, iter=max(self.start_iter - 1, 0))
        if self.start_iter == 0:
            self.metrics.logs.open_row(self.global_step + 1)
        self.model.train()
        self.before_epoch()

    def begin_step(self, step: Step) -> None:
        self.step_started = self.timer.started
        self.step_data = step
        self.step_result = StepResult()
        self.lr = self.optimizer.param_groups[0]["lr"]
        self.metrics.begin_step(self.global_step + 1, step)
        self.comm_info.begin_step(self.progress.steps_in_round, step.micro_batches, self.stepper.accumulate.upload)
        self.data_time = self.timer.switch("stepping")

    def skip_step(self) -> None:
        """A step of `skip_steps` has no batch and no outputs. So of the hooks only those that evaluate are called."""
        self.step_data = Step([])
        self.step_result = self.stepper.count_skipped_step()
        self.comm_info.pop("model_output_dict", None)
        self.progress.count_step(0, is_skipped=True)
        self.log({SKIPPED_TAG: self.stepper.skipped_steps})
        self.hook_runner.after_step(self.global_step, only_evaluators=True)

    def update(self) -> None:
        """`run_step`, and the counting of it."""
        self.comm_info.pop("model_output_dict", None)  # The last step's outputs need not outlive it.
        self.comm_info.watch_batches()
        self.lr = self.optimizer.param_groups[0]["lr"]  # A hook may have changed it.
        self.stepper.prepare()
        self.run_step()
        if self.step_result.is_custom:
            self.custom_step.check(self.hook_runner, self.comm_info, len(self.step_data.micro_batches))
        self.progress.count_step(self.step_data.samples, self.step_result.is_skipped)

    def run_step(self) -> None:
        """Forward, backward and the optimizer's step, for all micro-batches. A subclass may replace it."""
        step = self.step_data.with_contents(self.comm_info.batches())
        may_reload = not (self._is_batch_edited or self.custom_step.may_edit_batches)
        reload = self.feed.reload if may_reload else None
        self.step_result = self.stepper(step, self._trainable(), self._on_gradients, reload)
        if self.step_result.is_skipped or self.step_result.is_split:
            self.log(self.stepper.tags())

    def _on_gradients(self, outputs: Mapping[str, Any]) -> None:
        self.comm_info["model_output_dict"] = outputs
        self.after_backward()

    def close_round(self) -> None:
        is_whole = self.progress.is_round_whole()
        if is_whole and self.progress.steps_in_round == 0:
            raise ConfigError(f"The training data gave no batch in round {self.epoch + 1}.")
        self._stop_if_signalled()  # Before any validation.
        self.after_epoch()
        self._stop_if_validation_was_postponed()
        self.progress.close_round(is_whole)
        self.log(self.metrics.counters.tags() | self.stepper.tags())
        if is_whole:
            self.start_iter = 0
            self.storage.reset_histories()
        if self.cfg.empty_cache_per_epoch:
            torch.cuda.empty_cache()
        self.sync_point(round_ended=True)

    def _stop_if_signalled(self) -> None:
        self.sync.sync_next_step()
        self.sync_point()

    def _stop_if_validation_was_postponed(self) -> None:
        if self.hook_runner.postponed.ends_job:
            self.sync_point()

    def sync_point(self, round_ended: bool = False) -> None:
        """Flush the logs, save and stop, if the ranks have agreed to do so here."""
        postponed = self.hook_runner.postponed
        if round_ended or postponed.ends_job or self.step_result.is_signalled:
            self.sync.sync_next_step()
        decision = self.sync.poll(self.global_step, self.checkpointer.policy)
        if decision.flush:
            self.flush_pending()
            self.run.note_progress(decision.data_slowdown)
        self.checkpointer.save_if_due(decision, round_ended, ends_job=postponed.ends_job)
        if decision.stop or postponed.ends_job:
            self.checkpointer.wait()
            raise self.run.stop(decision.stop, postponed.failure)

    def end_training(self) -> None:
        """Wait for pending checkpoints. Later signals exit at once, and a resume runs `after_train` again."""
        self.timer.switch("saving")
        self.wait_for_checkpoints()
        self.stepper.check_any_update()
        self.run.end_training()
        if self.cfg.test_only and (metrics := self.run_evaluators()):
            self.log(metrics)
            self.logger.info("Val: " + " ".join(f"{tag}: {value:.6g}" for tag, value in metrics.items()))

    # The phases. A subclass may extend them.

    def before_train(self) -> None:
        self.hook_runner.run("before_train", self.global_step)

    def before_epoch(self) -> None:
        self.hook_runner.run("before_epoch", self.global_step - self.progress.steps_in_round)

    def before_step(self) -> None:
        self._is_batch_edited = self.hook_runner.before_step(self.global_step + 1, len(self.step_data.micro_batches))

    def after_backward(self) -> None:
        self.custom_step.calls_after_backward = True
        # The optimizer may draw too, and must not notice the hooks.
        with preserved_rng() if self.hook_runner.draws_in("after_backward") else nullcontext():
            self.hook_runner.run("after_backward", self.global_step + 1)

    def after_step(self) -> None:
        self.hook_runner.after_step(self.global_step)

    def after_epoch(self) -> None:
        self.hook_runner.after_epoch(self.global_step)

    def after_train(self) -> None:
        self.hook_runner.run("after_train", self.global_step)

    # Saving and restoring.

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. Call `flush_pending` first."""
        return {
            "state_dict": self.module.state_dict(),
            **self.progress.state_dict(),
            "loader": self.feed.state_dict(),
            **training_state.optimization_state(self._trainable(), self.module),
            "attributes": training_state.attribute_states(vars(self), self.module),
            "model_state": self.model_state.state_dict(),
            "best_metric_value": self.best.value,
            "metric": self.best.state_dict(),
            "stepper": self.stepper.state_dict(),
            **self.metrics.state_dict(),
            "hooks": self.hook_runner.state_dict(),
            "postponed": self.hook_runner.postponed.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore all but the weights and the position. It undoes what the phases that ran again have done."""
        resume = self.run.resume
        assert resume is not None
        self.model_state.load_state_dict(state.get("model_state"))
        self.optimizer = training_state.load_optimization(state, self._trainable(), self.module, resume, self.progress)
        if not resume.is_ours:
            return
        training_state.load_attributes(state.get("attributes"), vars(self), self.module)
        self.best.value = state["best_metric_value"]
        self.best.load_state_dict(state["metric"])
        self.stepper.load_state_dict(state["stepper"])
        self.metrics.load_state_dict(state)
        self.hook_runner.load_state_dict(state["hooks"], resume.hook_predecessors, self.is_sharded)
        self.hook_runner.postponed.load_state_dict(state.get("postponed", {}))

    def _trainable(self) -> Trainable:
        return Trainable(self.model, self.optimizer, self.scheduler, self.scaler)

    # Building.

    def _build_parts(self) -> None:
        cfg = self.cfg
        self.parallel = Parallel(cfg)
        self.metrics = Metrics(cfg.data.get("max_bad_samples", 0), self.parallel.data)
        self.storage = self.metrics.storage
        seed_all(derive_seed(cfg.seed, "model"))
        self.model = self.parallel.build(self.build_model)

        seed_all(derive_seed(cfg.seed, "loaders"))
        self.feed, self.train_loader = data.feed_of(self.build_train_loader(), cfg, self.parallel, type(self))
        self._given_loader = self.train_loader
        self.progress.plan(cfg.max_iter, cfg.epoch // self.feed.batching.passes, self.feed.steps_per_epoch)
        self.comm_info["iter_per_epoch"] = self.feed.steps_per_epoch
        self.val_loader = self.build_val_loader()

        self.optimizer = self.build_optimizer()
        self.scheduler = self.build_scheduler() or ConstantRate(self.optimizer)
        scaler = self.build_scaler()
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.writer = self.build_writer()

        self.stepper = Stepper(cfg, self.parallel, self.progress, self.run.signals.received)
        self.stepper.has_default_collate = data.has_default_collate(self.feed)
        self.custom_step = usage.CustomStep(cfg, type(self), Trainer)
        self.model_state = training_state.ModelState(self.parallel, self.progress)
        self.sync = SyncSchedule(self.run.signals.received, self.run.data_slowdown)
        self.checkpointer = Checkpointer(
            cfg, self.parallel, self.progress, self.best, self.sync, self.state_dict, self.flush_pending
        )
        self.summary = Summary(self.parallel, self.feed, self.best, self.metrics, self.stepper, self.hook_runner)

    def _check_setup(self) -> None:
        self.run.note_hooks(self.hooks)
        self.hooks[:] = map(self._attach, with_model_hook(self.hooks, self.module))
        self._refresh_hook_runner()
        self.hook_runner.run("check_setup", 0)
        self.checkpointer.set_policy(self.save_policy)
        conflicts.check(self.cfg, self.module, self.optimizer, self.hooks)

    def _load_weights_and_position(self) -> None:
        self.run.describe(self.parallel, self.feed, self.optimizer, self.hooks)
        if self.run.resume is not None:
            self.best.value = self.run.load_position(self.parallel, self.feed)
        elif self.cfg.weight is not None:
            load_initial_weights(self.cfg, self.module, self.weight_rules)
        self.start_epoch = self.progress.rounds_done
        self.start_iter = self.progress.steps_in_round

    def build_model(self) -> nn.Module:
        return build_run_model(self.cfg)

    def build_train_dataset(self) -> Any:
        return data.dataset_of(self.cfg, "train", self.module)

    def build_train_loader(self) -> Feed | Iterable[Any]:
        return data.train_loader_of(self.cfg, self.build_train_dataset(), self.parallel, self.run.splits_streams)

    def build_val_loader(self) -> Any:
        if self.cfg.evaluate and self.cfg.data.get("val") is not None:
            return self.build_eval_loader("val", self.cfg.batch_size_val_per_gpu)
        return None

    def build_optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.cfg.optimizer, self.module, self.cfg.param_dicts)

    def build_scheduler(self) -> Any:
        conflicts.check_total_steps(self.cfg, self.total_steps)
        return build_scheduler(self.cfg.scheduler, self.optimizer, self.total_steps)

    def build_scaler(self) -> torch.amp.GradScaler | None:
        return torch.amp.GradScaler(self.device.type) if needs_loss_scale(self.cfg, self.module) else None

    def build_writer(self) -> Any:
        return Writer(self.metrics.logs) if self.is_main else None

    def _attach(self, hook: HookBase) -> HookBase:
        hook.trainer = self
        return hook

    @contextmanager
    def _running(self) -> Iterator[None]:
        """The run's folder is open. However the block ends, the hooks and the feed are closed before the folder."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self.run.open(self.summary, self.checkpointer))
            except BaseException:
                self.close()
                raise
            with closing_all(self._closers), self.storage:
                yield

    def _closers(self) -> Iterator[Callable[[], None]]:
        yield self.feed.close
        yield self.checkpointer.wait
        if not isinstance(self.writer, Writer) and hasattr(self.writer, "close"):  # A subclass's own.
            yield self.writer.close
        yield self.hook_runner.close

    def close(self) -> None:
        """Release what a trainer holds that is not going to train."""
        self.feed.close()
        self.hook_runner.close()
        self.run.release()

    # What hooks may use. docs/reference.md describes each.

    @property
    def best_metric_value(self) -> float:
        return self.best.value

    @best_metric_value.setter
    def best_metric_value(self, value: float) -> None:
        self.best.value = value

    @property
    def sample_ids(self) -> list[Any]:
        """The indices or keys of this rank's samples in the current step."""
        return self.step_data.ids()

    @property
    def ema(self) -> Any:
        """The hook that keeps averaged weights, or None."""
        return evaluating.find_average(self.hooks)

    def wants_ema(self, is_ema: bool | None) -> bool:
        """Resolves a hook's `is_ema`. None means the average if there is one."""
        return evaluating.wants_average(self.hooks, is_ema)

    def register_hooks(self, hooks: Iterable[Any]) -> None:
        """Append hooks, built or as `dict(type=...)`."""
        self.hooks += map(self._attach, build_hooks(hooks))
        self._refresh_hook_runner()

    def _refresh_hook_runner(self) -> None:
        self.hook_runner.set_hooks(self.hooks, self.cfg.seed, self.parallel.data_rank)
        self.run.watchdog.unwatched_labels = self.hook_runner.unwatched_labels()

    def log(self, values: Mapping[str, Any], weight: Any = 1) -> None:
        """Add numbers or one-element tensors to this step's row. A tag is averaged over the ranks, by `weight`."""
        self.metrics.logs.log(values, weight)

    def log_line(self, render: Callable[[str, dict[str, Any]], str]) -> None:
        """Have this step's line written. Another thread calls `render(iter_info, row)` once the row holds numbers."""
        self.metrics.logs.render = render

    def offset_steps(self, tags: list[str], offset: int) -> None:
        """Add `offset` to the step at which TensorBoard shows these tags."""
        self.metrics.logs.offsets.update(dict.fromkeys(tags, offset))

    def report_metric(self, name: str, value: float, higher_is_better: bool | None = None) -> None:
        """Offer the metric that chooses `model_best.pth`. All ranks call this together, with the same value."""
        self.best.report(name, value, higher_is_better)

    def best_checkpoint(self) -> AnyPath | None:
        """Where the best checkpoint so far lies, on disk or in object storage. None if none was saved."""
        return self.run.folder.store.named(BEST)

    def request_stop(self, reason: str) -> None:
        """End training normally: the round closes, and `after_train` runs. All ranks call this together."""
        self.progress.stop_reason = reason

    def add_update_check(self, allows: Callable[[StepResult], bool]) -> None:
        """Before each update, call `allows(result)`. False skips the update, and must be all ranks' answer."""
        self.stepper.update_checks.append(allows)

    def flush_pending(self) -> None:
        """Bring everything that was put off up to date, or raise what it hid. All ranks call this together."""
        self.stepper.check()
        self.metrics.flush(self.feed.events)
        self.checkpointer.check()

    def wait_for_checkpoints(self) -> None:
        """Return once every save is on disk. All ranks call this together."""
        self.checkpointer.wait()
        comm.synchronize()

    def to_device(self, batch: Any) -> Any:
        return to_device(batch, self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        """The precision that the config asks for in training."""
        return self.parallel.autocast()

    def build_eval_loader(self, name: str, batch_size: int, max_samples: int | None = None) -> EvalLoader:
        """A loader of `cfg.data[name]`. `batch_size` is per rank."""
        dataset = data.dataset_of(self.cfg, name, self.module)
        check_held_out(self.cfg, name, dataset, self.feed.read_only_dataset)
        return data.eval_loader_of(self.cfg, dataset, batch_size, max_samples, self.parallel.data)

    def run_evaluators(self) -> dict[str, float]:
        """The metrics of each evaluator that is on, by tag. All ranks call this together."""
        return evaluating.run_evaluators(self.hooks) if self.cfg.evaluate else {}

    @contextmanager
    def evaluating(self, ema: bool = False, amp: bool | None = None) -> Iterator[nn.Module]:
        """The module in eval mode, with no gradients and, with `ema`, averaged weights. All ranks enter together.

        Autocast follows `eval_amp`, else `amp`, else `enable_amp`.
        """
        started = perf_counter()
        average = self.ema if self.wants_ema(ema) else None
        if self.cfg.eval_amp is not None:
            amp = self.cfg.eval_amp
        self.flush_pending()
        interruptible = self.hook_runner.validating(self.run.signals.received)
        with interruptible, evaluating.in_eval_mode(self.parallel, average, amp) as module:
            yield module
        self.step_started += perf_counter() - started  # Validation is no part of the step's time.


DefaultTrainer = TrainerBase = Trainer  # Pointcept's names.


def build_trainer(cfg: Config) -> Trainer:
    """The trainer that `cfg.train` names."""
    if problems := TRAINERS.problems(cfg.train, "train", ["cfg"]):
        raise ConfigError("\n".join(problems))
    arguments = {key: value for key, value in cfg.train.items() if key != "type"}
    return TRAINERS.resolve(cfg.train["type"])(cfg=cfg, **arguments)
