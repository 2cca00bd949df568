"""What a trainer offers its hooks. The loop itself is in `train.py`."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from pimm.config import Config
from pimm.datasets.batches import MicroBatch
from pimm.datasets.evaluation import EvalLoader
from pimm.datasets.feed import Feed
from pimm.engines import data, parallel
from pimm.engines.device import to_device
from pimm.engines.hooks.default import HookBase
from pimm.engines.saving import SavePolicy
from pimm.engines.step import BufferBackup
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.events import EventStorage
from pimm.writers.buffer import LogBuffer

if TYPE_CHECKING:
    from pimm.engines.job import Job
    from pimm.engines.meetings import Meetings


class TrainerServices:
    cfg: Config
    logger: logging.Logger
    device: torch.device
    hooks: list[HookBase]
    #: What a step calls: `module` inside the wrappers of DDP and `torch.compile`.
    model: Any
    #: The user's own module. Under FSDP2 it is sharded in place.
    module: torch.nn.Module
    is_sharded: bool
    optimizer: torch.optim.Optimizer
    scheduler: Any
    #: None except under fp16.
    scaler: Any
    train_loader: Any
    val_loader: Any
    #: None off rank 0.
    writer: Any
    #: None where only reading the data to its end tells.
    total_steps: int | None
    max_epoch: int | None
    feed: Feed
    logs: LogBuffer
    job: "Job"
    meetings: "Meetings"

    def __init__(self) -> None:
        self.storage = EventStorage()
        self.comm_info: dict[str, Any] = {"iter_info": ""}
        self.epoch = self.start_epoch = self.start_iter = 0
        #: Finished steps, those among them that changed the weights, and their samples over all ranks.
        self.global_step = self.updates = self.samples_seen = 0
        self.best_metric_value = -math.inf
        self.metric_is_shared = False
        self.stop_reason: str | None = None
        #: Hooks set these in `check_setup`: when to save, and (keywords, replacement, strict) for loading `weight`.
        self.save_policy: SavePolicy | None = None
        self.weight_rules: list[tuple[str, str | None, bool]] = []

        # About the current step.
        self.step_skipped = False
        self.lr: Any = 0.0
        self.step_started = self.data_time = 0.0
        #: Each micro-batch's outputs and its number of samples, which is 0 for a filler.
        self.micro_outputs: list[Any] = []
        self.micro_samples: list[int] = []
        #: The step's samples over all ranks.
        self.step_samples = 0
        #: This rank's weight in the step's figures, and in the round's means, which leave a faulty step out.
        self.step_share: Any = 1
        self.mean_share: Any = 1
        self._micro_batches: Sequence[MicroBatch] = ()

    @property
    def sample_ids(self) -> list[Any]:
        """The indices or keys of this rank's samples in the current step."""
        return [sample for batch in self._micro_batches for sample in batch.ids]

    @property
    def ema(self) -> Any:
        """The hook that keeps averaged weights, or None."""
        return next((hook for hook in self.hooks if hasattr(hook, "ema_scope")), None)

    def log(self, values: Mapping[str, Any]) -> None:
        """Add numbers or one-element tensors to this step's row. A tag is averaged over the ranks that log it."""
        self.logs.log(values)

    def report_metric(self, name: str, value: float, higher_is_better: bool = True) -> None:
        """Offer the figure that chooses `model_best.pth`. All ranks call this together, with the same value."""
        self.metric_is_shared = True
        self.comm_info.update(
            current_metric_name=name,
            current_metric_value=float(value),
            current_metric_higher_is_better=higher_is_better,
        )

    def request_stop(self, reason: str) -> None:
        """End training normally: the round closes, and `after_train` runs. All ranks call this together."""
        self.stop_reason = reason

    def wait_for_checkpoints(self) -> None:
        """Return once every save is on disk. All ranks call this together."""
        self.job.wait()
        comm.synchronize()

    def to_device(self, batch: Any) -> Any:
        return to_device(batch, self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        """The precision that the config asks for."""
        return (
            torch.autocast(self.device.type, getattr(torch, self.cfg.amp_dtype))
            if self.cfg.enable_amp
            else nullcontext()
        )

    @contextmanager
    def evaluating(self, ema: bool = False) -> Iterator[torch.nn.Module]:
        """The module in eval mode, with no gradients and, with `ema`, averaged weights. All ranks enter together."""
        if ema and self.ema is None:
            raise ConfigError("There are no averaged weights. Add dict(type='ModelEMA') to hooks.")
        start = perf_counter()
        self.meetings.settle()
        with ExitStack() as stack:
            for part in self.module.modules():
                stack.callback(setattr, part, "training", part.training)
            if ema:
                stack.enter_context(self.ema.ema_scope())
            if self.is_sharded:
                stack.callback(parallel.reshard, self.module)
            parallel.broadcast_buffers(self.module)
            buffers = BufferBackup(self.module)  # Some models change theirs even in eval mode.
            buffers.save()
            stack.callback(buffers.restore)
            stack.enter_context(torch.no_grad())
            stack.enter_context(self.autocast())
            self.module.eval()
            yield self.module
        self.step_started += perf_counter() - start  # Validation is no part of the step's time.

    def build_eval_loader(self, name: str, batch_size: int, max_samples: int | None = None) -> EvalLoader:
        """A loader of `cfg.data[name]`. `batch_size` is per rank."""
        return data.eval_loader_of(self.cfg, data.dataset_of(self.cfg, name, self.module), batch_size, max_samples)
