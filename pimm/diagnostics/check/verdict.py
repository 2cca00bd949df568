"""Runs a config straight, straight again and resumed, and says what the differences mean.

Whatever differs between the two straight runs is a timing or a path. Whatever else differs in the resumed run is state
that the checkpoint lost.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pimm.checkpoint.weights import find_checkpoint
from pimm.config import Config
from pimm.config.check import config_problems, unwritten_problems
from pimm.config.load import load_config, read_config
from pimm.diagnostics.check.runs import ShortRun
from pimm.engines.build.preflight import component_problems
from pimm.engines.defaults import default_setup, pick_device
from pimm.engines.hooks.builder import build_hook
from pimm.engines.run.folder import nearest_existing
from pimm.engines.run.remote import run_dir_of
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.fs import as_path

logger = logging.getLogger("pimm")


def checked_config(path: str, options: Mapping[str, Any], trust_code: bool = False) -> Config:
    """The config, or a `ConfigError` with every mistake that shows without training."""
    cfg, problems = read_config(path, options, trust_code)
    problems += [*config_problems(cfg), *unwritten_problems(cfg), *component_problems(cfg, tests=True)]
    for index, entry in enumerate(cfg.hooks if isinstance(cfg.hooks, list | tuple) else ()):
        if isinstance(entry, Mapping) and not any(problem.startswith(f"hooks[{index}]") for problem in problems):
            try:
                build_hook(entry, index)
            except ConfigError as error:
                problems.append(str(error))
    if not problems:
        _check_folder(default_setup(cfg))
        return cfg
    lines = "\n".join(problems).splitlines()
    raise ConfigError(lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} mistakes in the config:", *lines]))


def _check_folder(cfg: Config) -> None:
    folder = run_dir_of(cfg)
    try:
        folder.claim()
    except ConfigError as error:  # Checking the config of a run that exists is a fair thing to do.
        logger.warning(f"Training would be refused: {error}")
    finally:
        folder.release()
    path = as_path(cfg.save_path or "exp").absolute()
    if isinstance(path, Path) and not comm.on_main(lambda: os.access(nearest_existing(path), os.W_OK)):
        raise ConfigError(f"save_path={str(path)!r} cannot be written to.")


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Also keeps each warning from being repeated by the second and third run."""
    folder = Path(comm.on_main(tempfile.mkdtemp, "", "pimm-check-"))
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        was_seen = message in seen
        seen.add(message)
        return not was_seen

    logger.addFilter(is_new)
    try:
        yield folder
    finally:
        logger.removeFilter(is_new)
        if comm.is_main_process():
            shutil.rmtree(folder, ignore_errors=True)


def try_config(path: str, options: Mapping[str, Any], trust_code: bool = False) -> tuple[ShortRun, list[str]]:
    """The straight run, and a sentence for each problem. All ranks call this together."""
    with _scratch_folder() as folder:
        cfg = checked_config(path, options, trust_code)
        quiet = dict.fromkeys(("resume", "overwrite", "test_only", "use_wandb", "enable_wandb"), False)

        def config(name: str, **changes: Any) -> Config:
            short = load_config(path, {**options, "save_path": str(folder / name)}, trust_code)
            short.update(quiet, seed=cfg.seed, save_checkpoints=True, **changes)
            return short

        straight = ShortRun(config("first"))
        again = ShortRun(config("second"), rehearses=True)
        saved = find_checkpoint(folder / "first" / "model" / f"step_{min(straight.saved_step, straight.steps)}.pth")
        resumed = ShortRun(config("first", resume=True, weight=str(saved)))
        is_exact = pick_device(cfg).type == "cpu" or cfg.deterministic
        problems = again.problems + list(_differences(straight, again, resumed, is_exact))
        return straight, list(dict.fromkeys(problem for of_rank in comm.all_gather(problems) for problem in of_rank))


def _lost_attributes(
    straight: ShortRun, again: ShortRun, resumed: ShortRun, has_diverged: bool
) -> dict[str, list[str]]:
    """By their owners, the attributes on which the straight runs agree and the resumed one differs."""
    lost: dict[str, list[str]] = {}
    for key in sorted(straight.at_checkpoint):
        is_lost = again.at_checkpoint.get(key) == straight.at_checkpoint[key] != resumed.at_checkpoint.get(key)
        stays_lost = again.at_end.get(key) == straight.at_end.get(key) != resumed.at_end.get(key)
        # One that has caught up by the end, and did no harm, is scratch space.
        if is_lost and (stays_lost or has_diverged):
            owner, name = key
            lost.setdefault(owner, []).append(name)
    return lost


def _differences(straight: ShortRun, again: ShortRun, resumed: ShortRun, is_exact: bool) -> Iterator[str]:
    if straight.batches != again.batches:
        yield (
            "data.train gives other batches in each run. Draw from the global generators of random, numpy or torch, "
            "which pimm seeds, and not from an unseeded one of its own."
        )
        return
    if any(straight.batches[step] != batch for step, batch in resumed.batches.items()):
        yield (
            "The state of data.train did not survive the resume: the batches after it differ. A dataset with an index "
            "must keep nothing from one sample to the next, and a stream's state_dict must hold all of its position."
        )
        return
    is_repeatable = straight.weights == again.weights
    if not is_repeatable and is_exact:
        yield "Two straight runs gave different weights: the model or a hook uses the clock or an unseeded generator."
    elif not is_repeatable:
        logger.warning(
            "Two straight runs gave different weights, as GPU kernels may. To compare, set deterministic=True."
        )
    has_diverged = is_repeatable and bool(resumed.batches) and straight.weights != resumed.weights
    lost = _lost_attributes(straight, again, resumed, has_diverged)
    for owner, names in lost.items():
        remedy = "Return it from state_dict, and set it in load_state_dict"
        if owner == "the model":
            remedy = "Make it a buffer"
        yield f"The state of {owner} did not survive the resume: {', '.join(names)}. {remedy}."
    if has_diverged and not lost:
        yield "The resumed run ends with other weights. Does the optimizer, the scheduler or a hook keep unsaved state?"
