"""torch's optimizers by name, with parameter groups chosen by keyword."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pimm.utils.arguments import parameters
from pimm.utils.errors import ConfigError, suggest
from pimm.utils.registry import Registry

logger = logging.getLogger("pimm")

OPTIMIZERS = Registry("optimizers")
_HALF_TYPES = (torch.bfloat16, torch.float16)

# LBFGS is left out: it needs a closure that reruns the model, and a step here is one forward and one backward.
for _name in torch.optim.__all__:
    if _name not in ("LBFGS", "Optimizer") and isinstance(getattr(torch.optim, _name), type):
        OPTIMIZERS.register_module(_name, module=getattr(torch.optim, _name))


def build_optimizer(
    cfg: Any, model: torch.nn.Module, param_dicts: Sequence[Any] | None = None
) -> torch.optim.Optimizer:
    """Group 0 holds the parameters that no keyword matches. On CUDA, Adam and AdamW are fused."""
    if problems := OPTIMIZERS.problems(cfg, "optimizer", ["params"]):
        raise ConfigError("\n".join(problems))
    known, is_open = parameters(OPTIMIZERS.resolve(cfg["type"]))
    named = list(model.named_parameters())
    if not any(parameter.requires_grad for _, parameter in named):
        raise ConfigError("model: it has no parameter to train.")
    if coarse := [name for name, parameter in named if parameter.requires_grad and parameter.dtype in _HALF_TYPES]:
        logger.warning(
            f"{len(coarse)} parameters that train, such as {coarse[0]}, are held in half precision, which rounds small "
            "updates away. Hold them in float32, and set enable_amp=True to compute in half precision."
        )
    groups: list[dict[str, Any]] = [{"params": []}]
    rate = cfg.get("lr", known["lr"].default if "lr" in known else None)
    for index, entry in enumerate(param_dicts or ()):
        options = None if is_open else [name for name in known if name != "params"]
        groups.append({"params": [], **_group_options(entry, f"param_dicts[{index}]", rate, options)})
    keywords = [entry["keyword"] for entry in param_dicts or ()]
    for name, parameter in named:
        matches = (index for index, keyword in enumerate(keywords, 1) if _matches(keyword, name))
        groups[next(matches, 0)]["params"].append(parameter)
    for index, keyword in enumerate(keywords):
        if not groups[index + 1]["params"]:
            logger.warning(f"param_dicts[{index}]: the keyword {keyword!r} matches no parameter that is still free.")
    defaults: dict[str, Any] = {"params": groups}
    # The fused kernels of SGD and Adagrad fail under FSDP2, and SGD's when a parameter gets its first gradient late.
    is_adam = OPTIMIZERS.resolve(cfg["type"]) in (torch.optim.Adam, torch.optim.AdamW)
    if is_adam and not (cfg.get("foreach") or cfg.get("differentiable")) and _can_fuse(model):
        defaults["fused"] = True
    return OPTIMIZERS.build(cfg, defaults, where="optimizer")


def _matches(keyword: str, name: str) -> bool:
    # Pointcept matches on DDP's names when it has several ranks, so a keyword may begin with "module.".
    return keyword in name or (keyword.startswith("module.") and f"module.{name}".startswith(keyword))


def _can_fuse(model: torch.nn.Module) -> bool:
    on_cuda = all(own.is_cuda and own.is_floating_point() for own in model.parameters() if own.requires_grad)
    return on_cuda and not any(getattr(module, "sparse", False) is True for module in model.modules())


def _group_options(entry: Any, where: str, rate: Any, known: list[str] | None) -> dict[str, Any]:
    if not isinstance(entry, Mapping) or not isinstance(entry.get("keyword"), str):
        raise ConfigError(f"{where}: expected dict(keyword='...', lr=...), got {entry!r}.")
    options = {key: entry[key] for key in entry if key != "keyword"}
    for key, value in options.items():
        if known is not None and key not in (*known, "lr_scale"):
            raise ConfigError(f"{where}: the optimizer has no option {key!r}.{suggest(key, [*known, 'lr_scale'])}")
        if key in ("lr", "lr_scale", "weight_decay", "momentum") and not (
            isinstance(value, int | float) and value >= 0
        ):
            raise ConfigError(f"{where}: {key}={value!r} must be a number of at least 0.")
    if "lr_scale" in options:
        if "lr" in options:
            raise ConfigError(f"{where}: give lr or lr_scale, not both.")
        options["lr"] = rate * options.pop("lr_scale")
    return options
