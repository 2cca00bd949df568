"""Finds the checkpoint that a job continues, checks that it fits the config, and reads it."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from pimm.checkpoint.files import read_file
from pimm.checkpoint.format import decode
from pimm.checkpoint.remote_store import open_store
from pimm.checkpoint.sharded import Target
from pimm.checkpoint.store import complete, state_file, verify_together
from pimm.checkpoint.versions import SIGNATURE_NAMES, upgrade
from pimm.checkpoint.weights import find_checkpoint, load_weights, strip_wrappers
from pimm.config import Config
from pimm.engines.run.checkpointer import state_of_rank
from pimm.engines.run.metadata import Metadata, match_hooks, started_from
from pimm.parallel import DataRanks
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, as_path

logger = logging.getLogger("pimm")

State = dict[str, Any]

_SCHEDULE_KEYS = {"optimizer", "scheduler", "param_dicts"}
# With another value of one of these, sums are taken in another order.
_ROUNDING_KEYS = ("threads", "world_size", "torch", "device")


def find_resume(cfg: Config, record: Mapping[str, Any], location: str | None) -> "Resume | None":
    """The checkpoint that `cfg.resume` asks for. All ranks call this together.

    `record` is that of the run at `location`. A `weight` that this run started from is no checkpoint of it.
    """
    if not cfg.resume:
        return None
    mmap = cfg.parallel.get("init") == "meta"  # So that a rank reads only its own part of a single file.
    if cfg.resume is True and cfg.weight is not None and not started_from(record, cfg.weight):
        path = find_checkpoint(cfg.weight)
        verify_together(path)
        return Resume(path, cfg.allow_pickle, mmap)
    if location is not None:
        newest = open_store(as_path(location) / "model").newest_intact(record, cfg.weight)
        if newest is not None:
            return Resume(newest, cfg.allow_pickle, mmap)
    if cfg.resume is True:
        raise ConfigError(f"resume=True, and {location} holds no checkpoint. resume=auto starts afresh in that case.")
    return None


class Resume:
    """One checkpoint, pimm's or Pointcept's, on its way back. `metadata` is that of the run that wrote it."""

    def __init__(self, path: AnyPath, allow_pickle: bool, mmap: bool = False) -> None:
        self.path = path
        content = read_file(state_file(path), allow_pickle, mmap and path.is_file())
        if not isinstance(content, dict) or not {"state_dict", "optimizer", "epoch"} <= content.keys():
            raise ConfigError(
                f"{path} holds weights alone, so there is nothing to resume. To start from them, set resume=auto."
            )
        self.is_ours = "format_version" in content
        self.state: State = upgrade(content) if self.is_ours else content
        self.metadata: Metadata = decode(self.state["run"]) if self.is_ours else {}
        self.log_offsets: State = self.state.get("log_marks", {})
        #: Whether the config's learning rates and schedule take the place of the saved ones.
        self.rebuilds_schedule = not self.is_ours
        #: Whether the config groups the parameters otherwise than it did.
        self.has_new_groups = False
        #: The identity that each hook had in the checkpoint, where that is known.
        self.hook_predecessors: dict[str, str] = {}
        self._weight_names: list[str] = []

    def way_on(self) -> str:
        """The remedy for a resume that is refused."""
        return (
            "Change it back, or resume with the run's own config: pimm train RUN --options resume=True. "
            f"To start a new run from these weights, set weight={self.path} with another save_path."
        )

    def compare(self, current: Metadata) -> None:
        """Refuse the changes that would make the position meaningless, and list the others."""
        if not self.is_ours:
            first = self.state["epoch"] + 1
            logger.info(f"{self.path} is not pimm's. The run goes on from the start of its round {first}.")
            return
        saved = self.metadata
        self._check_signature(saved["signature"], current["signature"])
        changed = _changed_keys(saved["config"], current["config"])
        for key in changed:
            values = [config.get(key, "(absent)") for config in (saved["config"], current["config"])]
            logger.info(f"Changed since the checkpoint: {key}: {values[0]} -> {values[1]}")
        for key in _ROUNDING_KEYS:
            if saved[key] != current[key]:
                logger.warning(
                    f"Changed since the checkpoint: {key}: {saved[key]} -> {current[key]}. "
                    "The result will agree with an unbroken run's to float tolerance, not bit for bit."
                )
        self.rebuilds_schedule = any(key.partition(".")[0] in _SCHEDULE_KEYS for key in changed)
        self.has_new_groups = any(key.endswith(".keyword") or key == "param_dicts" for key in changed)
        self.hook_predecessors = match_hooks(saved["hooks"], current["hooks"])
        if saved["length"] != current["length"]:  # A run that was stopped early may be made longer.
            del self.state["stop_reason"]

    def _check_signature(self, saved: State, current: State) -> None:
        refused = _changed_keys(saved, current)
        if not refused:
            return
        changes = [
            f"{SIGNATURE_NAMES.get(key, key)} was {saved.get(key)!r} and is now {current.get(key)!r}" for key in refused
        ]
        hint = "To train longer, raise eval_epoch in proportion to epoch. " if "passes_per_round" in refused else ""
        raise ConfigError(f"Cannot resume from {self.path}: {'; '.join(changes)}. {hint}{self.way_on()}")

    def read(self, module: nn.Module, ranks: DataRanks, steps_per_round: int | None) -> None:
        """Complete `state` for this rank, and load the weights from it. All ranks call this together."""
        if self.is_ours:
            content = complete(self.path, self.state, Target.of(module, self.state["state_dict"]))
            self.state = state_of_rank(content, ranks)
        else:
            self.state = self._from_pointcept(steps_per_round)
        weights = self.state.pop("state_dict")
        self._weight_names = list(weights)
        _widen_optimizer_state(self.state["optimizer"], weights, module)
        try:
            load_weights(module, weights, strict=True)
        except ConfigError as error:
            raise ConfigError(f"Cannot resume. {error}") from None

    def take_state(self) -> State:
        """All that is not yet restored. Its memory is then no longer held here."""
        state = self.state
        self.state = {}
        return state

    def _from_pointcept(self, steps_per_round: int | None) -> State:
        if steps_per_round is None:
            raise ConfigError(f"Cannot resume from {self.path}: it counts rounds, and this data has no length.")
        saved = self.state
        rounds = int(saved["epoch"])
        state = {key: saved[key] for key in ("optimizer", "scaler", "best_metric_value") if key in saved}
        steps = rounds * steps_per_round
        weights = strip_wrappers(saved["state_dict"])
        return state | {"state_dict": weights, "epoch": rounds, "global_step": steps, "updates": steps}

    def renumber_parameters(self, saved: State, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Pointcept's optimizer numbers the parameters in its model's order, in which a head precedes its backbone."""
        places = {name: place for place, name in enumerate(self._weight_names)}
        place_of = {parameter: places.get(name, 0) for name, parameter in module.named_parameters()}
        for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=False):
            if len(saved_group["params"]) == len(group["params"]):  # Loading refuses the rest.
                in_saved_order = sorted(group["params"], key=lambda parameter: place_of.get(parameter, 0))
                numbers = dict(zip(in_saved_order, saved_group["params"], strict=True))
                saved_group["params"] = [numbers[parameter] for parameter in group["params"]]


def _changed_keys(saved: State, current: State) -> list[str]:
    return [key for key in saved | current if saved.get(key) != current.get(key)]


def _widen_optimizer_state(saved: State, weights: State, module: nn.Module) -> None:
    """Where weights were stored in 16 bits and now train in float32, their optimizer's state follows them."""
    narrow = set()
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and parameter.dtype is torch.float32 and name in weights:
            narrow.add(weights[name].dtype)
    narrow.discard(torch.float32)
    for state in saved["state"].values():
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.dtype in narrow:
                state[key] = value.float()
