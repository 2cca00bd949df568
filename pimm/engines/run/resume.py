"""Finds what a job starts from, and checks that it fits the config."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pimm.checkpoint.files import read_file
from pimm.checkpoint.format import decode
from pimm.checkpoint.remote_store import open_store
from pimm.checkpoint.sharded import Target
from pimm.checkpoint.store import complete, state_file, verify_together
from pimm.checkpoint.versions import SIGNATURE_NAMES, upgrade
from pimm.checkpoint.weights import (
    describe,
    find_checkpoint,
    load_weights,
    read_weights_for,
    rewrite_keys,
    strip_wrappers,
)
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, as_path

logger = logging.getLogger("pimm")

_RATE_KEYS = ("optimizer", "scheduler", "param_dicts")


def load_initial_weights(cfg: Any, module: nn.Module, rules: Sequence[tuple[str, str | None, bool]]) -> None:
    """Load `cfg.weight`, through each rule (keywords, replacement, strict)."""
    renames = any(replacement is not None for _, replacement, _ in rules)
    state = read_weights_for(module, cfg.weight, cfg.weight_ema, cfg.allow_pickle, in_place=not renames)
    for keywords, replacement, _ in rules:
        if replacement is not None:
            state = rewrite_keys(state, keywords, replacement)
    report = load_weights(module, state, strict=any(strict for _, _, strict in rules))
    for part in module.modules():
        if reset := getattr(part, "reset_run_state", None):  # What it saved belongs to the run of those weights.
            reset()
    level = logging.WARNING if report.missing or report.unexpected else logging.INFO
    logger.log(level, f"Weights from {cfg.weight}. {describe(report)}")


def find_resume(cfg: Any, record: dict[str, Any], location: str | None = None) -> "Resume | None":
    """The checkpoint that `cfg.resume` asks for. `record` is that of the run in `save_path`. All ranks call this.

    A `weight` that the run started from is its initial weights, and no checkpoint of it. `location` is the run's URL,
    where `save_path` is only its local folder.
    """
    if not cfg.resume:
        return None
    mmap = cfg.parallel.get("init") == "meta"  # So that a rank reads only its own part of a single file.
    if cfg.resume is True and cfg.weight is not None and str(cfg.weight) != record.get("weight"):
        path = find_checkpoint(cfg.weight)
        verify_together(path)
        return Resume(path, cfg.allow_pickle, mmap)
    store = cfg.save_path and open_store(as_path(location or cfg.save_path) / "model")
    if own := store and store.newest_intact(record, cfg.weight):
        return Resume(own, cfg.allow_pickle, mmap)
    if cfg.resume is True:
        raise ConfigError(
            f"resume=True, and {location or cfg.save_path} holds no checkpoint. resume=auto starts afresh in that case."
        )
    return None


class Resume:
    """One checkpoint, pimm's or Pointcept's, on its way back. `facts` are those of the run that wrote it."""

    def __init__(self, path: AnyPath, allow_pickle: bool, mmap: bool = False) -> None:
        self.path = path
        content = read_file(state_file(path), allow_pickle, mmap and path.is_file())
        if not isinstance(content, dict) or not {"state_dict", "optimizer", "epoch"} <= content.keys():
            raise ConfigError(
                f"{path} holds weights alone, so there is nothing to resume. To start from them, set resume=auto."
            )
        self.is_ours = "format_version" in content
        self.content = upgrade(content) if self.is_ours else content
        self.facts: dict[str, Any] = decode(self.content.get("run", {})) if self.is_ours else {}
        self.rebuilds_schedule = not self.is_ours

    def check(self, facts: dict[str, Any]) -> None:
        """Refuse the changes that would make the position meaningless, and list the others."""
        if not self.is_ours:
            first = self.content["epoch"] + 1
            return logger.warning(f"{self.path} is not pimm's. The run goes on from the start of its round {first}.")
        then, now = self.facts["signature"], facts["signature"]
        if refused := [key for key in then | now if then.get(key) != now.get(key)]:
            changes = (
                f"{SIGNATURE_NAMES.get(key, key)} was {then.get(key)!r} and is now {now.get(key)!r}" for key in refused
            )
            rounds = (
                "To train longer, raise eval_epoch in proportion to epoch. " if "passes_per_round" in refused else ""
            )
            raise ConfigError(
                f"Cannot resume from {self.path}: {'; '.join(changes)}. {rounds}"
                f"Change it back, or start a new run from these weights with weight={self.path} resume=False."
            )
        then, now = self.facts["config"], facts["config"]
        changed = [key for key in then | now if then.get(key) != now.get(key)]
        for key in changed:
            logger.info(
                f"Changed since the checkpoint: {key}: {then.get(key, '(absent)')} -> {now.get(key, '(absent)')}"
            )
        self.rebuilds_schedule = any(key.partition(".")[0] in _RATE_KEYS for key in changed)
        for key in ("threads", "world_size", "torch", "device"):
            if self.facts[key] != facts[key]:
                logger.warning(
                    f"Changed since the checkpoint: {key}: {self.facts[key]} -> {facts[key]}. "
                    "The result will agree with an unbroken run's to float tolerance, not bit for bit."
                )
        if self.facts["length"] != facts["length"]:  # A run that was stopped early may be made longer.
            del self.content["stop_reason"]

    def read(self, module: nn.Module, steps_per_round: int | None) -> None:
        """Complete `content`, as `Checkpointer.restore` takes it. All ranks call this together."""
        saved = self.content
        if self.is_ours:
            self.content = saved = complete(self.path, saved, Target.of(module, saved["state_dict"]))
        elif steps_per_round is None:
            raise ConfigError(f"Cannot resume from {self.path}: it counts rounds, and this data has no length.")
        else:
            steps = int(saved["epoch"]) * steps_per_round
            self.content = {key: saved[key] for key in ("optimizer", "scaler", "best_metric_value") if key in saved}
            self.content.update(state_dict=strip_wrappers(saved["state_dict"]), epoch=int(saved["epoch"]))
            self.content.update(global_step=steps, updates=steps)
        self._weight_names = list(self.content["state_dict"])
        self._widen_optimizer_state(module)

    def match_parameters(self, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Pointcept's optimizer numbers the parameters in its model's order, in which a head precedes its backbone."""
        if self.is_ours:
            return
        places = {name: place for place, name in enumerate(self._weight_names)}
        place_of = {parameter: places.get(name, 0) for name, parameter in module.named_parameters()}
        for theirs, ours in zip(self.content["optimizer"]["param_groups"], optimizer.param_groups, strict=False):
            if len(theirs["params"]) == len(ours["params"]):  # Loading refuses the rest.
                in_their_order = sorted(ours["params"], key=lambda parameter: place_of.get(parameter, 0))
                numbers = dict(zip(in_their_order, theirs["params"], strict=True))
                theirs["params"] = [numbers[parameter] for parameter in ours["params"]]

    def _widen_optimizer_state(self, module: nn.Module) -> None:
        """Where weights were stored in 16 bits and now train in float32, their optimizer's state follows them."""
        weights = self.content["state_dict"]
        trained = {name: own.dtype for name, own in module.named_parameters() if own.requires_grad and name in weights}
        narrow = {weights[name].dtype for name, dtype in trained.items() if dtype is torch.float32} - {torch.float32}
        for own in self.content["optimizer"]["state"].values() if narrow else ():
            own.update({key: value.float() for key, value in own.items() if getattr(value, "dtype", None) in narrow})
