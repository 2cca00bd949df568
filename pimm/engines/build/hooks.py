"""Builds a config's hooks, and lets each edit the config."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from pimm.config import Config
from pimm.config.config import plain
from pimm.engines.build.setup import default_setup
from pimm.engines.hooks.adopted import is_foreign_hook
from pimm.engines.hooks.builder import build_hook
from pimm.engines.hooks.default import HookBase
from pimm.engines.hooks.model_hook import ModelHook
from pimm.engines.loop.comm_info import CommInfo
from pimm.engines.loop.hook_runner import HookRunner
from pimm.utils.errors import ConfigError
from pimm.utils.watchdog import PhaseTimer

_MOST_CALLS = 1000


class _Built(NamedTuple):
    entry: str
    hook: HookBase


def configured_hooks(cfg: Config, attach: Callable[[HookBase], Any]) -> list[HookBase]:
    """The hooks of `cfg`, after each one's `modify_config`, also of those that another hook adds or changes.

    `attach` is called with each new hook.
    """
    seed = cfg.seed
    used_wandb = cfg.use_wandb
    runner = HookRunner(PhaseTimer({}), CommInfo())
    built: list[_Built] = []
    called: list[HookBase] = []
    try:
        for _ in range(_MOST_CALLS):
            built = _matched_to_entries(built, cfg.hooks, attach)
            runner.set_hooks([hook for _, hook in built], seed, data_rank=0)
            waiting = [call for call in runner.phases["modify_config"] if not any(call.hook is h for h in called)]
            if not waiting:
                break
            called.append(waiting[0].hook)
            runner.call(waiting[0], 0, cfg)
        else:
            raise ConfigError(f"hooks: {waiting[0].identity}.modify_config adds or changes hooks without end.")
        if cfg.seed != seed:
            cfg._drawn.discard("seed")
        if used_wandb != cfg.use_wandb or used_wandb != cfg.enable_wandb:
            cfg.use_wandb = cfg.enable_wandb = not used_wandb
        default_setup(cfg)
    except Exception:
        runner.close()
        raise
    return [hook for _, hook in built]


def _matched_to_entries(built: list[_Built], entries: list[Any], attach: Callable[[HookBase], Any]) -> list[_Built]:
    """A hook for each entry. One whose entry is unchanged is kept, and those left over are closed."""
    spare = list(built)
    matched = []
    for index, entry in enumerate(entries):
        text = repr(plain(entry))
        place = next((place for place, candidate in enumerate(spare) if candidate.entry == text), None)
        if place is None:
            matched.append(_Built(text, attach(build_hook(entry, index))))
        else:
            matched.append(spare.pop(place))
    for _, hook in spare:
        hook.close()
    return matched


def with_model_hook(hooks: list[HookBase], model: nn.Module) -> list[HookBase]:
    """`hooks`, after a `ModelHook` if the model has phases and no hook passes them on."""
    has_phases = isinstance(model, HookBase) or is_foreign_hook(model)
    is_listed = any(base.__name__ == "ModelHook" for hook in hooks for base in type(hook).__mro__)
    return [ModelHook(), *hooks] if has_phases and not is_listed else list(hooks)
