"""Finds a model's blocks: the modules that FSDP2 gathers, or activation checkpointing recomputes, one at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from pimm.utils.errors import ConfigError, suggest


def find_blocks(model: nn.Module, names: Sequence[str] | None, key: str) -> list[nn.Module]:
    """The modules of the classes `names`, which the config's `key` gave. With None, the model's repeated layers."""
    if names is None:
        return list(model.shard_blocks() if hasattr(model, "shard_blocks") else _listed_layers(model))  # type: ignore[operator]
    present = {type(module).__name__ for module in model.modules()}
    for name in set(names) - present:
        raise ConfigError(f"{key}: the model has no module of class {name!r}.{suggest(str(name), present)}")
    return [module for module in model.modules() if type(module).__name__ in names and module is not model]


def _is_composite(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and any(True for _ in module.children())


def _listed_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The composite members of the outermost `ModuleList`s."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and _is_composite(child):
            yield child
        else:
            yield from _listed_layers(child)


def repeated_children(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost composite modules that have a sibling of their class, in whatever container they are."""
    counts = Counter(map(type, module.children()))
    for child in module.children():
        if counts[type(child)] > 1 and _is_composite(child):
            yield child
        else:
            yield from repeated_children(child)
