"""Finds what a job starts from, checks that it fits the config, and puts it back piece by piece."""

import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pimm.checkpoint.files import read_file
from pimm.checkpoint.format import decode
from pimm.checkpoint.sharded import shard_like
from pimm.checkpoint.store import CheckpointStore, complete, state_file, verify_together
from pimm.checkpoint.weights import describe, find_checkpoint, load_weights, read_weights, rewrite_keys, strip_wrappers
from pimm.config.dump import flatten
from pimm.engines.calls import overrides
from pimm.engines.parallel import mesh_of
from pimm.utils import comm
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError

if TYPE_CHECKING:
    from pimm.engines.train import TrainerBase

logger = logging.getLogger("pimm")

_RATE_KEYS = ("optimizer", "scheduler", "param_dicts")


def load_initial_weights(trainer: "TrainerBase") -> None:
    """Load `cfg.weight`, through the rules that hooks have put in `trainer.weight_rules`."""
    cfg = trainer.cfg
    state = read_weights(cfg.weight, cfg.weight_ema, cfg.allow_pickle)
    for keywords, replacement, _ in trainer.weight_rules:
        if replacement is not None:
            state = rewrite_keys(state, keywords, replacement)
    report = load_weights(trainer.module, state, strict=any(strict for _, _, strict in trainer.weight_rules))
    for module in trainer.module.modules():
        if reset := getattr(module, "reset_run_state", None):  # What it saved belongs to the run of those weights.
            reset()
    level = logging.WARNING if report.missing or report.unexpected else logging.INFO
    logger.log(level, f"Weights from {cfg.weight}. {describe(report)}")


def find_resume(cfg: Any, started_from: str | None) -> "Resume | None":
    """The checkpoint that `cfg.resume` asks for. All ranks call this together.

    A `weight` that the run in `save_path` was `started_from` is its initial weights, and no checkpoint of it.
    """
    if not cfg.resume:
        return None
    if cfg.resume is True and cfg.weight is not None and str(cfg.weight) != started_from:
        path = find_checkpoint(cfg.weight)
        verify_together(path)
        return Resume(path, cfg.allow_pickle)
    own = cfg.save_path and CheckpointStore(Path(cfg.save_path).expanduser() / "model").newest_intact()
    if own:
        return Resume(own, cfg.allow_pickle)
    if cfg.resume is True:
        raise ConfigError(
            f"resume=True, and {cfg.save_path} holds no checkpoint. resume=auto starts afresh in that case."
        )
    return None


def hook_entries(trainer: "TrainerBase") -> dict[str, str]:
    """Each hook's entry in the config, as text."""
    pairs = zip(trainer.calls.hooks, trainer.cfg.hooks, strict=False)
    return {identity: repr(sorted(flatten({"hook": entry}).items())) for identity, entry in pairs}


def _match_hooks(then: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    """Whose state each hook takes. An unchanged entry outranks the ordinal, which moves when a sibling does."""
    matches = {identity: identity for identity in now if then.get(identity) == now[identity]}
    for identity in (identity for identity in now if identity not in matches):
        equal = (old for old in then if then[old] == now[identity] and old not in matches.values())
        if (old := next(equal, None)) is not None:
            matches[identity] = old
    return matches


class Resume:
    """One checkpoint on its way back. The trainer calls the methods in the order in which they stand here."""

    def __init__(self, path: Path, allow_pickle: bool) -> None:
        self.path = path
        self.state = read_file(state_file(path), allow_pickle)
        if not isinstance(self.state, dict) or not all(
            key in self.state for key in ("state_dict", "optimizer", "epoch")
        ):
            raise ConfigError(
                f"{path} holds weights alone, so there is nothing to resume. To start from them, set resume=auto."
            )
        self.is_ours = "format_version" in self.state
        self.facts: dict[str, Any] = decode(self.state.get("run", {}))
        self._rebuilds_schedule = not self.is_ours

    def check(self, facts: dict[str, Any]) -> None:
        """Refuse the changes that would make the position meaningless, and list the others."""
        if not self.is_ours:
            logger.warning(
                f"{self.path} is not pimm's. The run goes on from the start of its round {self.state['epoch'] + 1}."
            )
            return
        then, now = self.facts["signature"], facts["signature"]
        if refused := [
            f"{key} was {then.get(key)!r} and is now {now.get(key)!r}"
            for key in then | now
            if then.get(key) != now.get(key)
        ]:
            rounds = "To train longer, raise eval_epoch in proportion to epoch. " * ("eval_epoch" in "".join(refused))
            raise ConfigError(
                f"Cannot resume from {self.path}: {'; '.join(refused)}. {rounds}"
                f"Change it back, or start a new run from these weights with weight={self.path} resume=False."
            )
        then, now = self.facts["config"], facts["config"]
        changed = [key for key in then | now if then.get(key) != now.get(key)]
        for key in changed:
            logger.info(
                f"Changed since the checkpoint: {key}: {then.get(key, '(absent)')} -> {now.get(key, '(absent)')}"
            )
        self._rebuilds_schedule = any(key.partition(".")[0] in _RATE_KEYS for key in changed)
        for key in ("threads", "world_size", "torch", "device"):
            if self.facts[key] != facts[key]:
                logger.warning(
                    f"Changed since the checkpoint: {key}: {self.facts[key]} -> {facts[key]}. "
                    "The result will agree with an unbroken run's to float tolerance, not bit for bit."
                )

    def restore_position(self, trainer: "TrainerBase") -> None:
        """The weights, and where the run stands."""
        if self.is_ours:
            self.state = complete(self.path, self.state, mesh_of(trainer.module))
        state = self.state
        try:
            load_weights(
                trainer.module, state["state_dict"] if self.is_ours else strip_wrappers(state["state_dict"]), True
            )
        except ConfigError as error:
            raise ConfigError(f"Cannot resume from {self.path}. {error}") from None
        del state["state_dict"]
        trainer.epoch = trainer.start_epoch = trainer.rounds_done = int(state["epoch"])
        trainer.best_metric_value = float(state.get("best_metric_value", trainer.best_metric_value))
        if not self.is_ours:
            trainer.global_step = trainer.updates = trainer.epoch * len(trainer.feed)
            return
        trainer.global_step, trainer.updates, trainer.samples_seen = (
            state[k] for k in ("global_step", "updates", "samples_seen")
        )
        trainer.start_iter = trainer.steps_in_round = state["iter"]
        trainer.round_is_closed = state["round_is_closed"]
        if self.facts["length"] == trainer.job.length:
            trainer.stop_reason = state["stop_reason"]
        trainer.comm_info.update(state["metric"])
        trainer.stepper.load_state_dict(state["stepper"])
        trainer.counters.load_state_dict(state["counters"])
        trainer.feed.load_state_dict(self._own()["loader"])

    def _own(self) -> dict[str, Any]:
        """This rank's part. On another number of ranks, all take rank 0's."""
        others, rank = self.state["ranks"], comm.get_rank()
        return others[rank - 1] if rank and len(others) + 1 == comm.get_world_size() else self.state

    def restore_optimizer(self, trainer: "TrainerBase") -> None:
        """After `before_train`, in which hooks may have regrouped the parameters."""
        optimizer, saved = trainer.optimizer, self.state.pop("optimizer")
        sizes = [
            [len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise ConfigError(
                f"Cannot resume from {self.path}: its parameter groups have sizes {sizes[0]}, not {sizes[1]}. "
                "Restore param_dicts. A hook that has added a group must add it again in before_train."
            )
        for theirs, ours in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            for index, parameter in zip(theirs["params"], ours["params"], strict=True):
                own = saved["state"].get(index, {})
                shard_like(own, dict.fromkeys(own, parameter))
            kept = ours.keys() if self._rebuilds_schedule else ours.keys() & {"fused", "foreach", "capturable"}
            theirs.update({key: ours[key] for key in kept if key != "params"})
        optimizer.load_state_dict(saved)
        if self._rebuilds_schedule:
            self._move_schedule(trainer)
        else:
            trainer.scheduler.load_state_dict(self.state["scheduler"])
        if trainer.scaler is not None and self.state.get("scaler"):
            trainer.scaler.load_state_dict(self.state["scaler"])
        self._options = [{key: own[key] for key in own if key != "params"} for own in optimizer.param_groups]

    def _move_schedule(self, trainer: "TrainerBase") -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`lr_scheduler.step\(\)`")
            for _ in range(min(trainer.updates, trainer.total_steps or trainer.updates)):
                trainer.scheduler.step()
        logger.info(
            f"The schedule is rebuilt from the config, for {trainer.total_steps} steps, and moved to step "
            f"{trainer.global_step}. The rate is now {float(trainer.optimizer.param_groups[0]['lr']):.3g}."
        )

    def restore_hooks(self, trainer: "TrainerBase") -> None:
        """Last, so that it undoes what running `before_train` and `before_epoch` again did to hooks, rates and logs."""
        if not self.is_ours:
            return
        state, own = self.state, self._own()
        same_ranks = len(state["ranks"]) + 1 == comm.get_world_size()
        trainer.storage.load_state_dict(own["storage"] if same_ranks else self._pooled_storage())
        trainer.logs.load_state_dict(state["open_row"])
        saved = state["hooks"] | own["hooks"]
        matches = _match_hooks(self.facts["hooks"], trainer.job.facts["hooks"])
        for group, options in zip(trainer.optimizer.param_groups, self._options, strict=False):
            group.update(options)
        for identity, hook in trainer.calls.hooks.items():
            if (source := matches.get(identity, None if identity in matches.values() else identity)) in saved:
                hook_state = saved.pop(source)
                try:
                    hook.load_state_dict(
                        shard_like(hook_state, hook.state_dict()) if trainer.is_sharded else hook_state
                    )
                except Exception as error:
                    error.add_note(f"Raised by the hook {identity} in load_state_dict, at step {trainer.global_step}.")
                    raise
            elif overrides(hook, "state_dict"):
                logger.info(f"The checkpoint has no state for the hook {identity}, which starts afresh.")
        self._report_hooks(trainer, list(saved), same_ranks)

    def _report_hooks(self, trainer: "TrainerBase", orphans: list[str], same_ranks: bool) -> None:
        if orphans:
            logger.warning(f"The checkpoint's state of {', '.join(orphans)} is dropped: no such hook is in the list.")
        if not same_ranks and (varied := sorted({name for other in self.state["ranks"] for name in other["hooks"]})):
            logger.warning(f"The state of {', '.join(varied)} differed between ranks. Every rank now has rank 0's.")
        hooks = trainer.calls.hooks.items()
        if bare := [name for name, hook in hooks if not is_builtin(type(hook)) and not overrides(hook, "state_dict")]:
            logger.info(f"These hooks have no state_dict, so whatever they remember starts afresh: {', '.join(bare)}.")

    def _pooled_storage(self) -> dict[str, Any]:
        """The mean of the old ranks' sums, which keeps the mean over all ranks whatever their new number."""
        pooled: dict[str, list[Any]] = {}
        for storage in (self.state["storage"], *(other["storage"] for other in self.state["ranks"])):
            for name, (last, total, count) in storage.items():
                entry = pooled.setdefault(name, [last, 0, 0])
                entry[1:] = entry[1] + total, entry[2] + count
        old_ranks = len(self.state["ranks"]) + 1
        return {name: [last, total / old_ranks, count / old_ranks] for name, (last, total, count) in pooled.items()}
