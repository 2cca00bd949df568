"""Loads the weights that a run starts from."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from torch import nn

from pimm.checkpoint.weights import (
    LoadReport,
    describe,
    load_weights,
    needs_module_prefix,
    read_weights_for,
    rewrite_keys,
)
from pimm.config import Config
from pimm.config.run_record import is_run
from pimm.evaluation.choice import choose_weights
from pimm.utils.errors import ConfigError, some
from pimm.utils.fs import as_path

logger = logging.getLogger("pimm")

#: (keywords, replacement, strict), as `CheckpointLoader` takes them.
WeightRule = tuple[str, str | None, bool]

# Weights match almost nothing if they fill less than this share of the model's tensors, and as little of them is used.
_LEAST_SHARE = 0.2


@runtime_checkable
class HasRunState(Protocol):
    """A module whose state dict also holds where its training stood, such as a count of steps."""

    def reset_run_state(self) -> None: ...


@runtime_checkable
class AdoptsWeights(Protocol):
    """A model that can start from the weights of another kind of model, such as a pre-trained backbone's."""

    def adopt_weights(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """`state` under this model's keys, or unchanged if it has them already."""


def load_initial_weights(cfg: Config, module: nn.Module, rules: Sequence[WeightRule]) -> None:
    """Load `cfg.weight` through each rule. Of a run, it takes the result."""
    is_ema_set = cfg.weight_ema or "weight_ema" in cfg._cli_options
    takes_result = is_run(as_path(cfg.weight)) and not is_ema_set
    chosen = choose_weights(cfg.weight, ema=None if takes_result else cfg.weight_ema)
    rewrites = [(keywords, replacement) for keywords, replacement, _ in rules if replacement is not None]
    state: Mapping[str, Any] = read_weights_for(
        module, chosen.checkpoint, chosen.is_ema, cfg.allow_pickle, in_place=not rewrites
    )
    for keywords, replacement in rewrites:
        state = rewrite_keys(state, keywords, replacement)
    if not rewrites and isinstance(module, AdoptsWeights):
        state = module.adopt_weights(state)
    _check_match(cfg, module, state, is_rewritten=bool(rewrites))
    report = load_weights(module, state, strict=any(strict for _, _, strict in rules))
    for part in module.modules():
        if isinstance(part, HasRunState):  # What it saved belongs to the run of those weights.
            part.reset_run_state()
    logger.info(f"Weights from {chosen}. {describe(report)}")


def _check_match(cfg: Config, module: nn.Module, state: Mapping[str, Any], is_rewritten: bool) -> None:
    """Refuse weights of which few keys match, or of which a rewriting would match many more."""
    keys = list(module.state_dict())
    if not keys or not state or needs_module_prefix(state, keys):
        return
    known = {*keys, *dict(module.named_parameters())}
    loaded = [key for key in state if key in known]
    missing = [key for key in keys if key not in state]
    unexpected = [key for key in state if key not in known]
    saved_prefix, live_prefix, gain = _best_rewriting(unexpected, missing)
    matches_little = len(loaded) < _LEAST_SHARE * min(len(keys), len(state))
    if not matches_little and (is_rewritten or gain <= len(loaded)):
        return
    remedy = _rewriting_advice(saved_prefix, live_prefix, gain)
    counts = describe(LoadReport(loaded, missing, unexpected))
    amount = f"Only {some(loaded)}" if loaded else "No key"
    raise ConfigError(f"{amount} of weight={str(cfg.weight)!r} matches the model. {remedy}\n{counts}")


def _rewriting_advice(saved_prefix: str, live_prefix: str, gain: int) -> str:
    if not gain:
        return "CheckpointLoader's keywords and replacement can rewrite them."
    return (
        f"With the prefix {saved_prefix!r} read as {live_prefix!r}, {gain} more would: add "
        f"dict(type='CheckpointLoader', keywords='module.{saved_prefix}', replacement='module.{live_prefix}') "
        "to hooks."
    )


def _best_rewriting(unexpected: list[str], missing: list[str]) -> tuple[str, str, int]:
    """The prefix of the file's keys and that of the model's whose exchange matches most, and how many."""
    prefixes_of_ending: dict[str, list[str]] = {}
    for key in missing:
        for prefix, ending in _cuts(key):
            prefixes_of_ending.setdefault(ending, []).append(prefix)
    votes: Counter[tuple[str, str]] = Counter()
    for key in unexpected:
        for saved_prefix, ending in _cuts(key):
            votes.update((saved_prefix, live_prefix) for live_prefix in prefixes_of_ending.get(ending, ()))
    if not votes:
        return "", "", 0
    (saved_prefix, live_prefix), gain = votes.most_common(1)[0]
    return saved_prefix, live_prefix, gain


def _cuts(key: str) -> list[tuple[str, str]]:
    """The key as (prefix, ending), for prefixes of up to three names."""
    names = key.split(".")
    depths = range(min(3, len(names) - 1) + 1)
    return [("".join(f"{name}." for name in names[:depth]), ".".join(names[depth:])) for depth in depths]
