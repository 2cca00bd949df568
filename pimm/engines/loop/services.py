"""What a trainer offers its hooks. The loop itself is in `train.py`."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter
from time import perf_counter
from typing import Any

import torch

from pimm.checkpoint.store import BEST
from pimm.config import Config
from pimm.datasets.loading.batches import Step
from pimm.datasets.loading.device import to_device
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.datasets.loading.feed import Feed
from pimm.engines.build import data
from pimm.engines.build.optimization import Optimization
from pimm.engines.build.usage import Usage
from pimm.engines.hooks.default import HookBase
from pimm.engines.loop.best import BestMetric
from pimm.engines.loop.comm_info import CommInfo
from pimm.engines.loop.counters import DataCounters
from pimm.engines.loop.progress import StepResult, TrainState
from pimm.engines.loop.sync import SyncSchedule
from pimm.engines.run.checkpointer import Checkpointer
from pimm.engines.run.folder import RunDir
from pimm.engines.step.buffers import BufferBackup
from pimm.engines.step.stepper import Stepper
from pimm.parallel import Parallel
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.events import EventStorage
from pimm.utils.fs import AnyPath
from pimm.writers.buffer import LogBuffer


def _owned_by(part: str, name: str) -> Any:
    """An attribute of the trainer that lives in one of its parts."""
    return property(attrgetter(f"{part}.{name}"), lambda self, value: setattr(getattr(self, part), name, value))


class TrainerServices:
    """docs/hook-reference.md describes each of these."""

    cfg: Config
    logger: logging.Logger
    hooks: list[HookBase]
    comm_info: CommInfo
    storage: EventStorage
    train_loader: Any
    writer: Any
    #: (keywords, replacement, strict) for loading `weight`. Hooks add to it in `check_setup`.
    weight_rules: list[tuple[str, str | None, bool]]
    start_epoch = start_iter = 0

    # The current step: its batches as they were loaded, its result, its rate, and its times.
    step_data: Step
    step_result: StepResult
    lr: Any = 0.0
    step_started = data_time = 0.0

    # The parts.
    state: TrainState
    parallel: Parallel
    optimization: Optimization
    feed: Feed
    stepper: Stepper
    sync: SyncSchedule
    checkpointer: Checkpointer
    run_dir: RunDir
    best: BestMetric
    counters: DataCounters
    logs: LogBuffer
    usage: Usage

    global_step = _owned_by("state", "global_step")
    samples_seen = _owned_by("state", "samples_seen")
    epoch = _owned_by("state", "round_index")
    max_epoch = _owned_by("state", "max_epoch")
    max_iter = _owned_by("state", "max_iter")
    total_steps = _owned_by("state", "total_steps")
    best_metric_value = _owned_by("state", "best_metric_value")
    stop_reason = _owned_by("state", "stop_reason")
    device = _owned_by("parallel", "device")
    is_main = _owned_by("parallel", "is_main")
    is_distributed = _owned_by("parallel", "is_distributed")
    is_sharded = _owned_by("parallel", "is_sharded")
    model = _owned_by("parallel", "model")
    module = _owned_by("parallel", "module")
    optimizer = _owned_by("optimization", "optimizer")
    scheduler = _owned_by("optimization", "scheduler")
    scaler = _owned_by("optimization", "scaler")
    save_policy = _owned_by("sync", "policy")
    metric_is_shared = _owned_by("best", "is_shared")
    step_skipped = _owned_by("step_result", "is_skipped")

    @property
    def val_loader(self) -> Any:
        self.usage.reads_val_loader = True
        return self._val_loader

    @val_loader.setter
    def val_loader(self, loader: Any) -> None:
        self._val_loader = loader

    @property
    def sample_ids(self) -> list[Any]:
        """The indices or keys of this rank's samples in the current step."""
        return [sample for batch in self.step_data.micro_batches for sample in batch.ids]

    @property
    def ema(self) -> Any:
        """The hook that keeps averaged weights, or None."""
        return next((hook for hook in self.hooks if hasattr(hook, "ema_scope")), None)

    def wants_ema(self, is_ema: bool | None) -> bool:
        """Resolves a hook's `is_ema`. None means the average if there is one."""
        if is_ema and self.ema is None:
            raise ConfigError("is_ema=True, but no hook keeps an average. Add dict(type='ModelEMA') to hooks.")
        return self.ema is not None if is_ema is None else is_ema

    def run_evaluators(self) -> dict[str, float]:
        """The figures of each evaluator that is on and has a `validate`, by tag. All ranks call this together."""
        on = [hook for hook in self.hooks if self.cfg.evaluate and hook.evaluates and getattr(hook, "every_n", 1)]
        return {tag: value for hook in on for tag, value in getattr(hook, "validate", dict)().items()}

    def log(self, values: Mapping[str, Any], weight: Any = 1) -> None:
        """Add numbers or one-element tensors to this step's row. A tag is averaged over the ranks, by `weight`."""
        self.logs.log(values, weight)

    def log_line(self, render: Callable[[str, dict[str, Any]], str]) -> None:
        """Have this step's line written. Another thread calls `render(iter_info, row)` once the row holds numbers."""
        self.logs.render = render

    def offset_steps(self, tags: list[str], offset: int) -> None:
        """Add `offset` to the step at which TensorBoard shows these tags."""
        self.logs.offsets.update(dict.fromkeys(tags, offset))

    def best_checkpoint(self) -> AnyPath | None:
        """Where the best checkpoint so far lies, on disk or in object storage. None if none was saved."""
        return self.run_dir.store.named(BEST)

    def report_metric(self, name: str, value: float, higher_is_better: bool = True) -> None:
        """Offer the figure that chooses `model_best.pth`. All ranks call this together, with the same value."""
        self.best.report(name, value, higher_is_better)

    def request_stop(self, reason: str) -> None:
        """End training normally: the round closes, and `after_train` runs. All ranks call this together."""
        self.stop_reason = reason

    def add_update_check(self, allows: Callable[[StepResult], bool]) -> None:
        """Before each update, call `allows(result)`. False skips the update, and must be all ranks' answer."""
        self.stepper.update_checks.append(allows)

    def flush_pending(self) -> None:
        """Bring everything that was put off up to date, or raise what it hid. All ranks call this together."""
        self.stepper.check()
        self.storage.materialize()
        self.logs.flush()
        self.counters.add(self.feed.events)
        self.feed.events.clear()
        self.counters.reduce_across_ranks()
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

    @contextmanager
    def evaluating(self, ema: bool = False, amp: bool | None = None) -> Iterator[torch.nn.Module]:
        """The module in eval mode, with no gradients and, with `ema`, averaged weights. All ranks enter together.

        Autocast follows `eval_amp`, else `amp`, else `enable_amp`.
        """
        ema, start = self.wants_ema(ema), perf_counter()
        self.flush_pending()
        with ExitStack() as stack:
            for part in self.module.modules():
                stack.callback(setattr, part, "training", part.training)
            if ema:
                stack.enter_context(self.ema.ema_scope())
            stack.callback(self.parallel.reshard)
            self.parallel.broadcast_buffers()
            buffers = BufferBackup(self.module)  # Some models change theirs even in eval mode.
            buffers.save()
            stack.callback(buffers.restore)
            stack.enter_context(torch.no_grad())
            stack.enter_context(self.parallel.autocast(amp if self.cfg.eval_amp is None else self.cfg.eval_amp))
            self.module.eval()
            yield self.module
        self.step_started += perf_counter() - start  # Validation is no part of the step's time.

    def build_eval_loader(self, name: str, batch_size: int, max_samples: int | None = None) -> EvalLoader:
        """A loader of `cfg.data[name]`. `batch_size` is per rank."""
        dataset = data.dataset_of(self.cfg, name, self.module)
        return data.eval_loader_of(self.cfg, dataset, batch_size, max_samples, self.parallel.data)
