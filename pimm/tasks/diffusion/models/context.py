"""Context parallelism for a transformer of diffusers: follows its plan of where tokens are split and gathered.

A plan maps patterns of module names to what happens there. A dict splits the arguments that it names, or the outputs
that it numbers. Any other entry gathers the output. diffusers' own hooks need a GPU, and tokens that divide evenly.
"""

import inspect
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from pimm.parallel.context import TokenSplit
from pimm.tasks.diffusion.models.families.base import PipelineFamily
from pimm.utils.errors import ConfigError


def split_network(network: Any, family: PipelineFamily, split: TokenSplit) -> None:
    """Make `network` compute only this rank's tokens. Its input and its output stay whole."""
    if not family.self_attention:
        raise ConfigError(
            f"parallel.context={split.size}: pimm splits the tokens of Wan, Cosmos and Flux, and not those of a "
            f"{type(family.pipeline).__name__}. Remove it."
        )
    heads = network.config.num_attention_heads
    if heads < split.size:
        raise ConfigError(f"parallel.context={split.size} is more than the transformer's {heads} attention heads.")
    for pattern, entry in family.context_plan(network).items():
        for module in _modules_named(network, pattern):
            if not isinstance(entry, Mapping):
                module.register_forward_hook(partial(_gather_output, split, entry.gather_dim))
            elif any(rule.split_output for rule in entry.values()):
                module.register_forward_hook(partial(_split_outputs, split, entry))
            else:
                names = list(inspect.signature(module.forward).parameters)
                module.register_forward_pre_hook(partial(_split_inputs, split, entry, names), with_kwargs=True)
    for pattern in family.self_attention:
        for module in _modules_named(network, pattern):
            split.attend_across_ranks(module)


def _modules_named(network: nn.Module, pattern: str) -> list[nn.Module]:
    """A `*` stands for one part of a dotted name."""
    named = network.named_modules()
    return [module for name, module in named if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)]


def _share(split: TokenSplit, rule: Any, value: Any) -> Any:
    """This rank's part of `value`. A tensor of another rank than the rule expects has no tokens, and stays whole."""
    if rule is None or not isinstance(value, Tensor) or rule.expected_dims not in (None, value.ndim):
        return value
    return split.share(value, rule.split_dim)


def _split_inputs(
    split: TokenSplit,
    rules: Mapping[str, Any],
    names: list[str],
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(_share(split, rules.get(name), value) for name, value in zip(names, args, strict=False))
    return args, {name: _share(split, rules.get(name), value) for name, value in kwargs.items()}


def _split_outputs(
    split: TokenSplit, rules: Mapping[int, Any], module: nn.Module, args: Any, outputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    return tuple(_share(split, rules.get(number), output) for number, output in enumerate(outputs))


def _gather_output(split: TokenSplit, dim: int, module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return split.gather(output, dim)
