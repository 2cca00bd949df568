"""Logs what the job uses of its machine."""

import torch

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.utils.errors import ConfigError

_GIB = 2**30


@HOOKS.register_module()
class ResourceUtilizationLogger(HookBase):
    """Logs the CPU and memory use of the process and its machine, and the GPU's memory.

    Args:
        log_frequency: The steps between two measurements.
        prefix: The first part of the tags.
    """

    draws_random = False

    def __init__(self, log_frequency: int = 10, prefix: str = "resources") -> None:
        if log_frequency < 1:
            raise ConfigError(f"log_frequency={log_frequency} must be at least 1.")
        self.log_frequency = log_frequency
        self.prefix = prefix

    def before_train(self) -> None:
        import psutil

        self._psutil = psutil
        self._process = psutil.Process()
        self._measure()  # CPU use is counted from the call before.

    def after_step(self) -> None:
        if self.trainer.global_step % self.log_frequency == 0:
            self.rehearse()

    def rehearse(self) -> None:
        self.trainer.log({f"{self.prefix}/{name}": value for name, value in self._measure().items()})

    def _measure(self) -> dict[str, float]:
        values = {
            "process_cpu_percent": self._process.cpu_percent(),
            "process_memory_gib": self._process.memory_info().rss / _GIB,
            "cpu_percent": self._psutil.cpu_percent(),
            "memory_percent": self._psutil.virtual_memory().percent,
        }
        if (device := self.trainer.device).type == "cuda":
            values["gpu_allocated_gib"] = torch.cuda.memory_allocated(device) / _GIB
            values["gpu_peak_gib"] = torch.cuda.max_memory_allocated(device) / _GIB
            values["gpu_reserved_gib"] = torch.cuda.memory_reserved(device) / _GIB
        return values
