"""What a job says of itself: its opening lines, its entries in `run.json`, and its closing lines."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.nn.parameter import is_lazy

from pimm.checkpoint.store import BEST, LAST
from pimm.config import Config
from pimm.datasets.loading.feed import Feed
from pimm.engines.loop.best import BestMetric
from pimm.engines.loop.hook_runner import HookRunner
from pimm.engines.loop.metrics import Metrics
from pimm.engines.loop.progress import Progress
from pimm.engines.run import timing
from pimm.engines.run.commands import pimm_command, resume_command
from pimm.engines.run.folder import RunDir
from pimm.engines.step.stepper import Stepper
from pimm.evaluation.choice import ChosenWeights
from pimm.evaluation.predictor import has_loaded_predictor
from pimm.evaluation.trained import TrainedModel
from pimm.parallel import Parallel
from pimm.utils import comm
from pimm.utils.redaction import redact
from pimm.utils.registry import type_name

_LONGEST_ERROR = 2000


@dataclass
class Summary:
    """A view of the parts whose state tells how a job went."""

    parallel: Parallel
    feed: Feed
    best: BestMetric
    metrics: Metrics
    stepper: Stepper
    hook_runner: HookRunner

    def opening_lines(self, cfg: Config, progress: Progress, location: str) -> list[str]:
        module = self.parallel.module
        parameters = [parameter for parameter in module.parameters() if not is_lazy(parameter)]
        size = sum(parameter.numel() for parameter in parameters)
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        place = self.parallel.device.type
        if self.parallel.is_distributed:
            place += f" on {comm.get_world_size()} ranks"
        plan = [f"{progress.total_steps or '?'} steps in {progress.max_epoch or '?'} rounds", *_optimization_of(cfg)]
        return [
            f"Run folder: {location}  (seed {cfg.seed}, {place})",
            f"Model: {type(module).__name__}, {size:,} parameters, of which {trained:,} train",
            f"Data: {self.feed.describe()}",
            f"Plan: {', '.join(plan)}",
        ]

    def record(
        self,
        status: str,
        error: BaseException | None,
        progress: Progress,
        earlier: Mapping[str, Any],
        metadata: Mapping[str, Any],
    ) -> dict[str, Any]:
        """The entries of `run.json` that change as the run goes on. `earlier` is what the job before left there."""
        best = None
        if math.isfinite(self.best.value):
            best = {"name": self.best.name, "value": float(self.best.value), "step": self.best.step}
            best["higher_is_better"] = self.best.higher_is_better
        return {
            "status": status,
            "error": None if error is None else redact(f"{type(error).__name__}: {error}")[:_LONGEST_ERROR],
            "step": progress.global_step,
            "total_steps": progress.total_steps,
            "stop_reason": progress.stop_reason,
            "best": best,
            "result": {**metadata["result"], "weights": self.result(progress, earlier)},
            "counted": self._counts(),
            "bad_samples": [redact(sample) for sample in self.metrics.counters.bad_samples],
            "time": timing.time_spent(self.hook_runner, earlier.get("time", {})),
        }

    def result(self, progress: Progress, earlier: Mapping[str, Any]) -> str:
        """The best weights, unless training has gone on without anything to judge it."""
        if not math.isfinite(self.best.value):
            return "last"
        if self.best.has_judged or any(hook.select_best is True for hook in self.hook_runner.hooks.values()):
            return "best"
        if progress.global_step == earlier.get("step"):
            return earlier.get("result", {}).get("weights", "best")
        return "last"

    def _counts(self) -> dict[str, int]:
        return self.metrics.counters.tags() | self.stepper.tags()

    def closing_lines(self, status: str, cfg: Config, progress: Progress, folder: RunDir) -> list[str]:
        location = folder.location
        if status == "failed":
            return [f"Failed after step {progress.global_step}. The log is in {location}."]
        lines = timing.time_lines(folder.record["time"])
        if counts := self._counts():
            lines.append("Counted: " + ", ".join(f"{tag} {count}" for tag, count in counts.items()))
            lines += self.metrics.counters.bad_samples
        lines += folder.last_lines()
        if status == "stopped":
            return [*lines, f"To resume: {resume_command(location, cfg.overwrite)}"]
        lines += [self._outcome(progress), f"Run folder: {location}", *self._weight_lines(cfg, folder)]
        return [*lines, f"To see the curves: {pimm_command('report', location)}"]

    def _outcome(self, progress: Progress) -> str:
        text = f"Finished after {progress.global_step} steps"
        if progress.stop_reason:
            text += f" ({progress.stop_reason})"
        if self.best.latest is not None:
            name = self.best.name or "metric"
            text += f". Validation {name}: {self.best.latest:.4f} when last run, {self.best.value:.4f} at best"
        return f"{text}."

    def _weight_lines(self, cfg: Config, folder: RunDir) -> list[str]:
        result = folder.record["result"]
        best = folder.store.named(BEST) if result["weights"] == "best" else None
        checkpoint = best or folder.store.named(LAST)
        if checkpoint is None:
            return []
        chosen = ChosenWeights(checkpoint, result["ema"], "last")
        if best is not None:
            chosen = ChosenWeights(best, result["ema"], "best", self.best.step)
        trained = TrainedModel(cfg, folder.record["records"], chosen)
        if has_loaded_predictor(trained):
            command = pimm_command("predict", folder.location, "INPUT", "--output", "DIR")
        else:
            command = pimm_command("export", folder.location, "weights.safetensors")
            command += f"  (or fine-tune it, with weight={folder.location})"
        return [f"Result: {chosen}", f"To use it: {command}"]


def _optimization_of(cfg: Config) -> list[str]:
    entries = cfg.optimizer if isinstance(cfg.optimizer, list | tuple) else [cfg.optimizer]
    parts = [type_name(entry) for entry in (*entries, cfg.scheduler or {}) if "type" in entry]
    rate = (cfg.scheduler or {}).get("max_lr", entries[0].get("lr"))
    if rate is not None:
        parts.append(f"learning rate {rate}")
    if cfg.enable_amp:
        parts.append(f"mixed precision in {cfg.amp_dtype}")
    return parts
