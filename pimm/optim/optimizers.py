"""torch's optimizers by name, with parameter groups chosen by keyword."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pimm.optim.combined import CombinedOptimizer
from pimm.utils.arguments import parameters
from pimm.utils.errors import ConfigError, some, suggest
from pimm.utils.registry import Registry

logger = logging.getLogger("pimm")

OPTIMIZERS = Registry("optimizers")
_HALF_TYPES = (torch.bfloat16, torch.float16)
_NON_NEGATIVE_OPTIONS = ("lr", "lr_scale", "weight_decay", "momentum")

Entry = Mapping[str, Any]
Named = dict[str, nn.Parameter]

for _name in torch.optim.__all__:
    if _name not in ("LBFGS", "Optimizer") and isinstance(getattr(torch.optim, _name), type):
        OPTIMIZERS.register_module(_name, module=getattr(torch.optim, _name))


def optimizer_problems(cfg: Entry | Sequence[Entry]) -> Iterator[str]:
    """What is wrong with the config's `optimizer`, as far as that shows without the model."""
    entries = _entries(cfg)
    for where, entry in entries.items():
        if entry.get("type") in ("LBFGS", "torch.optim.LBFGS", torch.optim.LBFGS):
            yield f"{where}: LBFGS reruns the model within a step. It needs a trainer with a run_step of its own."
        else:
            yield from OPTIMIZERS.problems(_arguments(entry), where, ["params"])
    takers_of_rest = [where for where, entry in entries.items() if entry.get("keyword") is None]
    if len(takers_of_rest) > 1:
        yield f"{' and '.join(takers_of_rest)} each take all other parameters. Give all but one a keyword."


def build_optimizer(
    cfg: Entry | Sequence[Entry], model: nn.Module, param_dicts: Sequence[Entry] | None = None
) -> Optimizer:
    """The optimizer of `cfg`, or one that combines those of a list. On CUDA, Adam and AdamW are fused.

    Each optimizer has a group of the parameters that no keyword of `param_dicts` matches, and then one for each entry.
    """
    if problems := list(optimizer_problems(cfg)):
        raise ConfigError("\n".join(problems))
    named = dict(model.named_parameters())
    _check_parameters(named)
    param_dicts = list(param_dicts or ())
    group_of = _assign_groups(named, param_dicts)
    entries = _entries(cfg)
    shares = _share_out(named, entries)
    members = [
        _build(entries[where], where, share, param_dicts, group_of, _can_fuse(model)) for where, share in shares.items()
    ]
    return members[0] if len(members) == 1 else CombinedOptimizer(members)


def groups_that_set(
    option: str, param_dicts: Sequence[Entry] | None, optimizer: Optimizer, model: nn.Module
) -> set[int]:
    """The places of the optimizer's groups whose entry in `param_dicts` sets `option`."""
    entries = list(param_dicts or ())
    named = dict(model.named_parameters())
    setting = set()
    for name, number in _assign_groups(named, entries).items():
        if number and option in entries[number - 1]:
            setting.add(named[name])
    return {place for place, group in enumerate(optimizer.param_groups) if setting.intersection(group["params"])}


def _entries(cfg: Entry | Sequence[Entry]) -> dict[str, Entry]:
    """Each entry by its place in the config."""
    if isinstance(cfg, Mapping):
        return {"optimizer": cfg}
    return {f"optimizer[{index}]": entry for index, entry in enumerate(cfg)}


def _arguments(entry: Entry) -> dict[str, Any]:
    return {key: entry[key] for key in entry if key != "keyword"}


def _check_parameters(named: Named) -> None:
    trained = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    if not trained:
        raise ConfigError("model: it has no parameter to train.")
    if coarse := [name for name, parameter in trained.items() if parameter.dtype in _HALF_TYPES]:
        logger.warning(
            f"{len(coarse)} parameters that train, such as {coarse[0]}, are held in half precision, which rounds small "
            "updates away. Hold them in float32, and set enable_amp=True to compute in half precision."
        )


def _assign_groups(named: Named, param_dicts: Sequence[Entry]) -> dict[str, int]:
    """The number, from 1, of the first entry of `param_dicts` that matches each name. 0 where none does."""
    group_of = dict.fromkeys(named, 0)
    for index, entry in enumerate(param_dicts):
        if not isinstance(entry, Mapping) or not isinstance(entry.get("keyword"), str):
            raise ConfigError(f"param_dicts[{index}]: expected dict(keyword='...', lr=...), got {entry!r}.")
        free = [name for name, group in group_of.items() if group == 0]
        matched = _matching(entry["keyword"], free, f"param_dicts[{index}]")
        group_of.update(dict.fromkeys(matched, index + 1))
    return group_of


def _share_out(named: Named, entries: dict[str, Entry]) -> dict[str, Named]:
    """Each optimizer's parameters. The one without a keyword comes first, and has those that no other took."""
    rest = dict(named)
    shares: dict[str, Named] = {}
    for where in sorted(entries, key=lambda where: entries[where].get("keyword") is None):
        entry = entries[where]
        usable = [name for name, parameter in rest.items() if _can_update(entry, parameter)]
        if entry.get("keyword") is None:
            shares = {where: {name: rest.pop(name) for name in usable}, **shares}
        else:
            shares[where] = {name: rest.pop(name) for name in _matching(entry["keyword"], usable, where)}
    if orphans := [name for name, parameter in rest.items() if parameter.requires_grad]:
        raise ConfigError(
            f"optimizer: nothing would update {some(orphans)}. Muon takes only matrices, and a keyword only the names "
            "that contain it. Write a list, such as [dict(type='Muon', keyword='blocks'), dict(type='AdamW')]."
        )
    return shares


def _can_update(entry: Entry, parameter: nn.Parameter) -> bool:
    takes_only_matrices = OPTIMIZERS.resolve(entry["type"]) is getattr(torch.optim, "Muon", None)
    return parameter.ndim == 2 or not takes_only_matrices


def _matching(keywords: str | Sequence[str], names: Sequence[str], where: str) -> list[str]:
    """The names that contain one of the keywords. Each keyword must match some."""
    matched: set[str] = set()
    for keyword in [keywords] if isinstance(keywords, str) else keywords:
        hits = {name for name in names if _matches(keyword, name)}
        if not hits:
            hint = suggest(keyword, {part for name in names for part in name.split(".")})
            raise ConfigError(f"{where}: the keyword {keyword!r} matches no parameter that is still free.{hint}")
        matched |= hits
    return [name for name in names if name in matched]


def _matches(keyword: str, name: str) -> bool:
    # Pointcept matches on DDP's names when it has several ranks, so a keyword may begin with "module.".
    return keyword in name or (keyword.startswith("module.") and f"module.{name}".startswith(keyword))


def _build(
    entry: Entry, where: str, share: Named, param_dicts: Sequence[Entry], group_of: dict[str, int], can_fuse: bool
) -> Optimizer:
    kind = OPTIMIZERS.resolve(entry["type"])
    known, is_open = parameters(kind)
    options = None if is_open else [name for name in known if name != "params"]
    rate = entry.get("lr", known["lr"].default if "lr" in known else None)
    groups: list[dict[str, Any]] = []
    for number in range(len(param_dicts) + 1):
        members = [parameter for name, parameter in share.items() if group_of[name] == number]
        if number == 0:
            groups.append({"params": members})
        elif members:
            group_options = _group_options(param_dicts[number - 1], f"param_dicts[{number - 1}]", rate, options)
            groups.append({"params": members, **group_options})
    defaults: dict[str, Any] = {"params": groups}
    # The fused kernels of SGD and Adagrad fail under FSDP2, and SGD's when a parameter gets its first gradient late.
    is_adam = kind in (torch.optim.Adam, torch.optim.AdamW)
    if is_adam and can_fuse and not (entry.get("foreach") or entry.get("differentiable")):
        defaults["fused"] = True
    return OPTIMIZERS.build(_arguments(entry), defaults, where=where)


def _can_fuse(model: nn.Module) -> bool:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    on_cuda = all(parameter.is_cuda and parameter.is_floating_point() for parameter in trained)
    return on_cuda and not any(getattr(module, "sparse", False) is True for module in model.modules())


def _group_options(entry: Entry, where: str, rate: Any, known: list[str] | None) -> dict[str, Any]:
    options = _arguments(entry)
    for key, value in options.items():
        if known is not None and key not in (*known, "lr_scale"):
            raise ConfigError(f"{where}: the optimizer has no option {key!r}.{suggest(key, [*known, 'lr_scale'])}")
        if key in _NON_NEGATIVE_OPTIONS and not (isinstance(value, int | float) and value >= 0):
            raise ConfigError(f"{where}: {key}={value!r} must be a number of at least 0.")
    if "lr_scale" in options:
        if "lr" in options:
            raise ConfigError(f"{where}: give lr or lr_scale, not both.")
        options["lr"] = rate * options.pop("lr_scale")
    return options
