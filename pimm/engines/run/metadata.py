"""The facts about a run that `run.json` and each checkpoint hold, and what a resume takes from them."""

import secrets
from typing import Any

import torch

from pimm.config import Config
from pimm.config.dump import flatten
from pimm.datasets.loading.skips import StepSet
from pimm.datasets.packing.packer import TOLERANCE
from pimm.parallel import Parallel
from pimm.utils import comm


def inherit(cfg: Any, known: dict[str, Any]) -> None:
    """Fill in what the config left open from the `known` facts of the run that it continues."""
    if "seed" in cfg._drawn and "seed" in known:
        cfg.seed = known["seed"]
    tolerance = known.get("signature", {}).get("packing_tolerance", TOLERANCE)
    if tolerance != TOLERANCE and cfg.data.get("packing") is not None:
        cfg.data.packing.setdefault("tolerance", tolerance)
    if cfg.use_wandb and cfg.wandb_run_id is None:
        cfg.wandb_run_id = known.get("wandb_run_id") or comm.broadcast(secrets.token_hex(4))


def config_to_write(cfg: Any, resumed: dict[str, Any] | None) -> Config:
    """A copy of `cfg` for the run's folder. `resumed` are the facts in the checkpoint that this job starts from."""
    written = Config(cfg)
    written._import_dirs.extend(cfg._import_dirs)
    if resumed is not None and cfg.resume is True:  # `weight` named the checkpoint, not the run's initial weights.
        written.weight = resumed.get("weight")
    return written


def describe(cfg: Any, parallel: Parallel, signature: dict[str, Any], hooks: list[str]) -> dict[str, Any]:
    """The facts of a new run. `hooks` are their identities. All ranks call this together."""
    entries = zip(hooks, cfg.hooks, strict=False)
    return {
        "run_id": comm.broadcast(secrets.token_hex(8)),
        "seed": cfg.seed,
        "wandb_run_id": cfg.wandb_run_id,
        "weight": cfg.weight and str(cfg.weight),
        "length": [cfg.epoch, cfg.max_iter],
        "skip_steps": [[own[0], own[-1]] for own in StepSet(cfg.skip_steps).ranges],
        "world_size": comm.get_world_size(),
        "data_ranks": parallel.data_size,
        "threads": torch.get_num_threads(),
        "device": parallel.device.type,
        "torch": str(torch.__version__),
        "signature": signature,
        "config": flatten(cfg),
        "hooks": {identity: repr(sorted(flatten({"hook": entry}).items())) for identity, entry in entries},
    }


def match_hooks(then: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    """Whose state each hook takes. An unchanged entry outranks the ordinal, which moves when a sibling does."""
    matches = {identity: identity for identity in now if then.get(identity) == now[identity]}
    for identity in (identity for identity in now if identity not in matches):
        equal = (old for old in then if then[old] == now[identity] and old not in matches.values())
        if (old := next(equal, None)) is not None:
            matches[identity] = old
    return matches
