"""Profiles one step."""

from pathlib import Path
from typing import Any

import torch

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.utils import comm
from pimm.utils.errors import ConfigError, suggest

_COLUMNS = ["count"] + [
    f"{scope}{device}_{measure}"
    for scope in ("", "self_")
    for device in ("cpu", "cuda", "device")
    for measure in ("time_total", "memory_usage")
]


@HOOKS.register_module()
class RuntimeProfiler(HookBase):
    """Runs torch's profiler over one of the run's own steps, on rank 0, and writes `profile_trace.json`.

    Args:
        forward: Logs a table of the forward pass.
        backward: Logs a table of the backward pass.
        interrupt: Ends the run normally after that step.
        warm_up: The steps before it.
        sort_by: A column of the profiler, such as "self_cpu_time_total". None is the total time.
        row_limit: The rows of each table.
    """

    draws_random = False
    shared_state = True
    needs_after_backward = False

    def __init__(
        self,
        forward: bool = True,
        backward: bool = True,
        interrupt: bool = False,
        warm_up: int = 2,
        sort_by: str | None = None,
        row_limit: int = 30,
    ) -> None:
        if not (forward or backward):
            raise ConfigError("forward and backward are both False, which leaves nothing to profile.")
        if warm_up < 0:
            raise ConfigError(f"warm_up={warm_up} must be at least 0.")
        if sort_by is not None and sort_by not in _COLUMNS:
            hint = suggest(sort_by, _COLUMNS) or f" It takes: {', '.join(_COLUMNS)}."
            raise ConfigError(f"sort_by={sort_by!r} is not a column of the profiler.{hint}")
        self.passes = [name for name, wanted in (("Forward", forward), ("Backward", backward)) if wanted]
        self.interrupt = interrupt
        self.warm_up = warm_up
        self.sort_by = sort_by
        self.row_limit = row_limit
        self._profiler: Any = None

    def check_setup(self) -> None:
        if (total := self.trainer.total_steps) is not None and total <= self.warm_up:
            raise ConfigError(f"warm_up={self.warm_up} leaves none of the run's {total} steps to profile. Lower it.")

    def before_train(self) -> None:
        self._due = self.trainer.global_step + self.warm_up

    def before_step(self) -> None:
        if self.trainer.global_step == self._due and comm.is_main_process():
            self._profiler = torch.profiler.profile(record_shapes=True, profile_memory=True, acc_events=True)
            self._profiler.start()

    def after_backward(self) -> None:
        if (profiler := self._profiler) is not None:
            self.close()
            self._report(profiler)

    def after_step(self) -> None:
        self.after_backward()  # A skipped step, or a subclass's `run_step`, may not have called it.
        if self.interrupt and self.trainer.global_step == self._due + 1:
            self.trainer.request_stop("RuntimeProfiler has its profile, and interrupt=True")

    def close(self) -> None:
        profiler = self._profiler
        self._profiler = None
        if profiler is not None:
            profiler.stop()

    def _report(self, profiler: Any) -> None:
        from torch.autograd.profiler_util import EventList

        on_cuda = self.trainer.device.type == "cuda"
        sort_by = self.sort_by or ("device_time_total" if on_cuda else "cpu_time_total")
        host_events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CPU]
        for name in self.passes:
            chosen = [event for event in host_events if _is_backward(event) == (name == "Backward")]
            events = EventList(chosen, use_device="cuda" if on_cuda else None, profile_memory=True)
            events._tree_built = True  # The events know their parents already.
            table = events.key_averages().table(sort_by=sort_by, row_limit=self.row_limit)
            for line in [f"{name} pass of step {self._due + 1}:", *table.splitlines()]:
                self.trainer.logger.info(line)
        path = Path(self.trainer.cfg.save_path) / "profile_trace.json"
        profiler.export_chrome_trace(str(path))
        self.trainer.logger.info(f"The trace is in {path}. Perfetto and chrome://tracing open it.")

    def state_dict(self) -> dict[str, Any]:
        return {"due": self._due}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._due = state["due"]


def _is_backward(event: Any) -> bool:
    while event is not None and not event.name.startswith("autograd::engine"):
        event = event.cpu_parent
    return event is not None
