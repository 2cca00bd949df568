"""Finds the settings that a trainer's subclass passes by, from what its code is seen to do."""

import inspect
from contextlib import suppress
from functools import cache

from torch import nn

from pimm.config import Config
from pimm.engines.loop.comm_info import CommInfo
from pimm.engines.loop.hook_runner import HookRunner
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError


def check_custom_loader(cfg: Config, trainer_class: type) -> None:
    """For a trainer that builds its training loader without ours."""
    name = trainer_class.__name__
    if cfg.micro_batch_budget is not None:
        raise ConfigError(
            f"micro_batch_budget={cfg.micro_batch_budget} cuts between samples, and the loader that {name} "
            "builds gives whole batches. Use gradient_accumulation_steps."
        )
    stages = {f"data.{key}": cfg.data.get(key) for key in ("collate", "packing", "replay")}
    for key, value in (stages | {"mix_prob": cfg.mix_prob}).items():
        if value and not _may_read(trainer_class, key):
            raise ConfigError(f"{key} has no effect on the loader that {name} builds. Apply it there, or remove it.")


def check_loader_is_kept(loader: object, given: object) -> None:
    if loader is not given:
        raise RuntimeError("trainer.train_loader was replaced, which has no effect. Override build_train_loader.")


def check_model_is_kept(model: object, module: nn.Module) -> None:
    if isinstance(model, nn.Module) and module not in model.modules():
        raise ConfigError(
            "trainer.model was replaced by another module, whose weights no checkpoint would hold. "
            "Change trainer.module in place, or override build_model."
        )


class CustomStep:
    """Watches the `run_step` of a subclass of the trainer `base`."""

    def __init__(self, cfg: Config, trainer_class: type, base: type) -> None:
        self._cfg = cfg
        self._class = trainer_class
        self.calls_after_backward = False
        self.may_edit_batches = any(
            getattr(trainer_class, method) is not getattr(base, method) for method in ("before_step", "run_step")
        )

    def check(self, hook_runner: HookRunner, info: CommInfo, micro_batches: int) -> None:
        """After a step whose `run_step` did without ours."""
        cfg = self._cfg
        name = f"{self._class.__name__}.run_step"
        waiting = [call for call in hook_runner.phases["after_backward"] if call.hook.needs_after_backward]
        if waiting and not self.calls_after_backward:
            raise ConfigError(f"{name} does not call self.after_backward(), so {waiting[0].label} never runs. Call it.")
        if micro_batches > 1 and "micro_batches" not in info.batch_reads:
            key = "gradient_accumulation_steps" if cfg.micro_batch_budget is None else "micro_batch_budget"
            raise ConfigError(
                f"{key}={cfg[key]}: {name} is called once for all of a step's batches, and reads only the first. "
                "Loop over comm_info['micro_batches'] in it."
            )
        if cfg.clip_grad is not None and not _may_read(self._class, "clip_grad"):
            raise ConfigError(f"clip_grad={cfg.clip_grad} has no effect, since {name} does not clip. Clip there.")


@cache
def _may_read(trainer_class: type, key: str) -> bool:
    """Whether the key's name occurs in the user's classes. Without their source, as in a notebook, it may."""
    for base in trainer_class.__mro__[:-1]:
        if not is_builtin(base):
            source = None
            with suppress(OSError, TypeError):
                source = inspect.getsource(base)
            if source is None or key.rpartition(".")[2] in source:
                return True
    return False
