"""Refuses a setting that another one would overrule, where that shows only once the run's parts are built."""

import logging
from collections.abc import Iterator, Mapping, Sequence

from torch import nn
from torch.optim import Optimizer

from pimm.config import Config
from pimm.engines.hooks.default import HookBase
from pimm.utils import comm
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")


def check(cfg: Config, module: nn.Module, optimizer: Optimizer, hooks: Sequence[HookBase]) -> None:
    """Raise a `ConfigError` with every conflict, and note what is merely unused."""
    problems = [*_rival_choosers(hooks), *_other_ignored_labels(cfg, module), *_idle_parallel_keys(cfg)]
    if cfg.weight_ema and cfg.weight is None:  # Not among the config's checks: `pimm test` finds its own weights.
        problems.append("weight_ema=True needs weight, the checkpoint that holds the average.")
    if problems:
        raise ConfigError("\n".join(dict.fromkeys(problems)))
    _note_one_cycle(cfg, optimizer)
    _note_single_rank(cfg)
    _note_unused_validation_data(cfg, hooks)


def check_total_steps(cfg: Config, total_steps: int | None) -> None:
    """The run's length always gives the schedule's."""
    if "scheduler.total_steps" in cfg._cli_options and total_steps not in (None, cfg.scheduler["total_steps"]):
        raise ConfigError(
            f"scheduler.total_steps={cfg.scheduler['total_steps']} has no effect, since the schedule spans the run's "
            f"{total_steps} steps. Set max_iter or epoch."
        )


def _rival_choosers(hooks: Sequence[HookBase]) -> Iterator[str]:
    names = [f"hooks[{index}] ({type(hook).__name__})" for index, hook in enumerate(hooks) if hook.select_best is True]
    if len(names) > 1:
        yield f"{' and '.join(names)} each choose model_best.pth. Set select_best=False on all but one."


def _other_ignored_labels(cfg: Config, module: nn.Module) -> Iterator[str]:
    if "ignore_index" not in cfg.data and "num_classes" not in cfg.data:
        return
    ignored = cfg.data.get("ignore_index", -1)
    for loss in _losses_in(module):
        label = getattr(loss, "ignore_index", None)
        if not isinstance(label, int) or not isinstance(ignored, int) or label == ignored:
            continue
        if max(label, ignored) >= 0:  # A negative label that a loss does not expect is an error there.
            yield (
                f"{type(loss).__name__} has ignore_index={label}, and data.ignore_index is {ignored}. "
                "So the loss and the evaluators leave out different labels. Give both the same."
            )


def _losses_in(model: nn.Module) -> Iterator[object]:
    for module in model.modules():
        yield module
        criteria = getattr(module, "criteria", None)  # Pointcept's losses are no submodules.
        yield from getattr(criteria, "criteria", ())


def _idle_parallel_keys(cfg: Config) -> Iterator[str]:
    parallel = cfg.parallel
    splits_layers = parallel.get("tensor", 1) > 1
    shards = parallel.get("strategy") == "fsdp2"
    remedy = "Set parallel.strategy='fsdp2', or remove it."
    for key in ("wrap", "init"):
        if parallel.get(key) is not None and not (shards or splits_layers):
            yield f"parallel.{key} has no effect under DDP. {remedy}"
    if parallel.get("replicate", 1) > 1 and not shards:
        yield f"parallel.replicate has no effect under DDP. {remedy}"
    if parallel.get("plan") is not None and not splits_layers:
        yield "parallel.plan has no effect unless parallel.tensor is above 1."


def _note_one_cycle(cfg: Config, optimizer: Optimizer) -> None:
    """Pointcept's configs give both an optimizer's settings and the cycle's, so that is no mistake."""
    group = optimizer.param_groups[0]
    given = cfg.optimizer.get("lr") if isinstance(cfg.optimizer, Mapping) else None
    if "max_lr" in group and given not in (None, group["max_lr"]):
        logger.info(f"The learning rate peaks at scheduler.max_lr={group['max_lr']}, and not at optimizer.lr={given}.")
    if "max_momentum" in group:
        logger.info(
            f"The scheduler cycles the momentum between {group['base_momentum']} and {group['max_momentum']}. "
            "To keep the optimizer's, set scheduler.cycle_momentum=False."
        )


def _note_single_rank(cfg: Config) -> None:
    parallel = cfg.parallel
    is_spread = parallel.get("init") or any(parallel.get(key, 1) > 1 for key in ("tensor", "replicate", "context"))
    if is_spread and comm.get_world_size() == 1:
        logger.info("One rank holds the whole model, so the keys of parallel change nothing.")


def _note_unused_validation_data(cfg: Config, hooks: Sequence[HookBase]) -> None:
    """A hook of the user's may read `val_loader` without saying so."""
    may_validate = any(hook.evaluates or not is_builtin(type(hook)) for hook in hooks)
    if cfg.evaluate and cfg.data.get("val") and not may_validate and not cfg.test_only:
        logger.warning("data.val is set, and no hook evaluates it. Add an evaluator, or set evaluate=False.")
