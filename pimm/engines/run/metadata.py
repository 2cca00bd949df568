"""What `run.json` and each checkpoint say about a run, and what a resume takes from that."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pimm.config import Config
from pimm.config.config import plain
from pimm.config.dump import flatten
from pimm.config.paths import with_absolute_paths
from pimm.datasets.loading.skips import StepSet
from pimm.datasets.packing.packer import TOLERANCE
from pimm.parallel import Parallel
from pimm.utils import comm
from pimm.utils.fs import PathLike, absolute
from pimm.utils.redaction import redact

logger = logging.getLogger("pimm")

Metadata = dict[str, Any]


def inherit(cfg: Config, known: Mapping[str, Any]) -> None:
    """Fill in what the config left open from the `known` metadata of the run that it continues."""
    if "seed" in cfg._drawn and "seed" in known:
        cfg.seed = known["seed"]
    signature = known.get("signature", {})
    tolerance = signature.get("packing_tolerance", TOLERANCE)
    if tolerance != TOLERANCE and cfg.data.get("packing") is not None:
        cfg.data.packing.setdefault("tolerance", tolerance)
    if cfg.use_wandb and cfg.wandb_run_id is None:
        cfg.wandb_run_id = known.get("wandb_run_id") or comm.broadcast(secrets.token_hex(4))


def keep_length_of_rounds(cfg: Config, saved: Mapping[str, Any]) -> None:
    """Where `epoch` has changed and `eval_epoch` has not, the run gets more or fewer rounds of the same length."""
    passes = saved.get("signature", {}).get("passes_per_round")
    if cfg.eval_epoch is None or passes is None or cfg.epoch % passes:
        return
    as_given = (saved.get("given_eval_epoch"), saved["length"][0] // passes)
    if cfg.eval_epoch in as_given and max(cfg.epoch // cfg.eval_epoch, 1) != passes:
        cfg.eval_epoch = cfg.epoch // passes
        logger.info(f"A round stays at {passes} passes over the data, so eval_epoch becomes {cfg.eval_epoch}.")


def started_from(record: Mapping[str, Any], weight: PathLike | None) -> bool:
    """Whether `weight` names the initial weights of the run with this record."""
    if weight is None:
        return False
    return record.get("weight") in (str(weight), redact(absolute(weight)))


def config_to_store(cfg: Config, resumed: Mapping[str, Any] | None) -> Config:
    """A copy of `cfg` for the run's folder. `resumed` is the metadata of the checkpoint that this job starts from."""
    stored = Config(with_absolute_paths(plain(cfg)))
    stored._import_dirs.extend(cfg._import_dirs)
    if resumed is not None and cfg.resume is True:  # `weight` named the checkpoint, not the run's initial weights.
        stored.weight = resumed.get("weight")
    return stored


def describe(stored: Config, parallel: Parallel, hooks: Sequence[str]) -> Metadata:
    """The metadata of a new run. `hooks` are the identities of the config's. All ranks call this together."""
    entries = zip(hooks, stored.hooks, strict=True)
    return {
        "run_id": comm.broadcast(secrets.token_hex(8)),
        "seed": stored.seed,
        "wandb_run_id": stored.wandb_run_id,
        "weight": None if stored.weight is None else redact(absolute(stored.weight)),
        "length": [stored.epoch, stored.max_iter],
        "skip_steps": [[steps[0], steps[-1]] for steps in StepSet(stored.skip_steps).ranges],
        "world_size": comm.get_world_size(),
        "data_ranks": parallel.data_size,
        "threads": torch.get_num_threads(),
        "device": parallel.device.type,
        "torch": str(torch.__version__),
        "config": flatten(stored),
        "hooks": {identity: repr(sorted(flatten({"hook": entry}).items())) for identity, entry in entries},
    }


def match_hooks(saved: Mapping[str, str], current: Mapping[str, str]) -> dict[str, str]:
    """Whose state each hook takes. An unchanged entry outranks the ordinal, which moves when a sibling does."""
    matches = {identity: identity for identity, entry in current.items() if saved.get(identity) == entry}
    for identity, entry in current.items():
        unclaimed = [old for old in saved if saved[old] == entry and old not in matches.values()]
        if identity not in matches and unclaimed:
            matches[identity] = unclaimed[0]
    return matches
