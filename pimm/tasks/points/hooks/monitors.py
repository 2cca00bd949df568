"""Hooks that show whether self-distillation is collapsing, to a few prototypes or to one feature."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.tasks.points.models.point import Point
from pimm.tasks.points.models.sonata.model import Sonata
from pimm.tasks.points.models.sonata.prototypes import PrototypeHead, chunks
from pimm.utils.errors import ConfigError


class _Monitor(HookBase):
    """Adds up a tensor over the outputs of some modules, in every `log_frequency`-th step, and then over the ranks."""

    def __init__(self, log_frequency: int, prefix: str) -> None:
        if log_frequency < 1:
            raise ConfigError(f"log_frequency={log_frequency} must be at least 1.")
        self.log_frequency = log_frequency
        self.prefix = prefix
        self._sums: dict[str, Tensor] = {}
        self._handles: list[torch.utils.hooks.RemovableHandle] = []

    def _watched(self, model: Sonata) -> Iterator[tuple[str, nn.Module]]:
        raise NotImplementedError

    def _measure(self, module: nn.Module, output: Tensor | Point) -> Tensor:
        raise NotImplementedError

    def _metrics(self, sums: Tensor) -> dict[str, float]:
        raise NotImplementedError

    def check_setup(self) -> None:
        if not isinstance(self.trainer.module, Sonata):
            raise ConfigError("it needs a Sonata model, with a student and a teacher.")

    def before_train(self) -> None:
        self.close()
        assert isinstance(self.trainer.module, Sonata)
        for name, module in self._watched(self.trainer.module):
            self._handles.append(module.register_forward_hook(partial(self._note, name)))

    @torch.no_grad()
    def _note(self, name: str, module: nn.Module, inputs: object, output: Tensor | Point) -> None:
        if module.training and (self.trainer.global_step + 1) % self.log_frequency == 0:
            self._sums[name] = self._measure(module, output) + self._sums.get(name, 0)

    def after_step(self) -> None:
        for name in sorted(self._sums):
            metrics = self._metrics(self.trainer.parallel.data.sum(self._sums.pop(name)).cpu())
            self.trainer.log({f"{self.prefix}/{name}/{key}": value for key, value in metrics.items()})

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()


@HOOKS.register_module()
class PrototypeUsageLogger(_Monitor):
    """Counts the points that are nearest to each prototype, and logs under `prefix`, for each head.

    The metrics are `used_count`, `unused_percent`, `tokens_per_prototype` and `assignment_entropy`, in nats.
    """

    draws_random = False

    def __init__(self, log_frequency: int = 10, prefix: str = "prototypes") -> None:
        super().__init__(log_frequency, prefix)

    def _watched(self, model: Sonata) -> Iterator[tuple[str, nn.Module]]:
        for name, module in model.named_modules():
            if isinstance(module, PrototypeHead):
                yield name.replace(".", "/"), module

    def _measure(self, module: nn.Module, output: Tensor | Point) -> Tensor:
        assert isinstance(module, PrototypeHead) and isinstance(output, Tensor)
        prototypes = module.prototypes()
        nearest = torch.cat([(output[rows] @ prototypes.T).argmax(dim=1) for rows in chunks(len(output), prototypes)])
        return nearest.new_zeros(len(prototypes)).index_add_(0, nearest, torch.ones_like(nearest))

    def _metrics(self, sums: Tensor) -> dict[str, float]:
        used = int(sums.count_nonzero())
        return {
            "used_count": used,
            "unused_percent": 100 * (1 - used / len(sums)),
            "tokens_per_prototype": int(sums.sum()) / used,
            "assignment_entropy": float(torch.special.entr(sums.double() / sums.sum()).sum()),
        }


@HOOKS.register_module()
class FeatureStdMonitor(_Monitor):
    """Logs the spread of the backbones' output under `prefix`, for the student and the teacher.

    The metrics are `global_std`, `batch_std` (the mean of each point's), and `channel_mean_std`, `channel_min_std`
    and `channel_max_std`. `track_channels` adds `channel_<number>_std`. `monitor_student` and `monitor_teacher`
    choose the backbones.
    """

    draws_random = False

    def __init__(
        self,
        log_frequency: int = 10,
        prefix: str = "feature_std",
        monitor_student: bool = True,
        monitor_teacher: bool = True,
        track_channels: bool = False,
    ) -> None:
        super().__init__(log_frequency, prefix)
        self.monitor_student = monitor_student
        self.monitor_teacher = monitor_teacher
        self.track_channels = track_channels

    def _watched(self, model: Sonata) -> Iterator[tuple[str, nn.Module]]:
        if self.monitor_student:
            yield "student", model.student["backbone"]
        if self.monitor_teacher:
            yield "teacher", model.teacher["backbone"]

    def _measure(self, module: nn.Module, output: Tensor | Point) -> Tensor:
        """(4, C): the count, the sum, the sum of squares, and the sum of the points' deviations."""
        features = (output if isinstance(output, Tensor) else output.feat).double()
        sums = features.sum(dim=0)
        deviations = features.std(dim=1).sum().expand_as(sums)
        return torch.stack([torch.full_like(sums, len(features)), sums, features.square().sum(dim=0), deviations])

    def _metrics(self, sums: Tensor) -> dict[str, float]:
        _, means, squares, deviations = sums / sums[0]
        channels = (squares - means.square()).clamp(min=0).sqrt()
        metrics = {
            "global_std": float((squares.mean() - means.mean().square()).clamp(min=0).sqrt()),
            "batch_std": float(deviations[0]),
            "channel_mean_std": float(channels.mean()),
            "channel_min_std": float(channels.min()),
            "channel_max_std": float(channels.max()),
        }
        if self.track_channels:
            metrics |= {f"channel_{number}_std": value for number, value in enumerate(channels.tolist())}
        return metrics
