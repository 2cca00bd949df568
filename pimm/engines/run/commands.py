"""The commands that a job suggests at its end."""

import os
import shlex
import sys

from pimm.utils.fs import as_path
from pimm.utils.process import as_typed, own_command

_JOB_OPTIONS = ("resume=", "overwrite=", "save_path=", "wandb_key=")


def pimm_command(*words: str) -> str:
    """A command of pimm's, as it can be typed here."""
    script = as_typed(os.path.join(os.path.dirname(sys.executable), "pimm"))
    if script == "pimm" or os.path.isfile(script):
        return shlex.join([script, *words])
    return shlex.join([as_typed(sys.executable), "-m", "pimm", *words])


def resume_command(folder: str, overwrites: bool) -> str:
    """This job's command, changed to continue the run. A secret given in it is left out."""
    words = _without_job_options(_job_command(folder))
    flags = [word for word in words if word.startswith("--")]
    if flags[-1:] != ["--options"]:
        words.append("--options")
    words += [f"save_path={folder}", "resume=auto"]
    if overwrites:
        words.append("overwrite=False")
    return shlex.join(words)


def _job_command(folder: str) -> list[str]:
    is_ours = "PIMM_COMMAND" in os.environ
    words = shlex.split(os.environ["PIMM_COMMAND"]) if is_ours else own_command()
    if not _names_config(words):
        words = shlex.split(pimm_command("train", "--config-file", str(as_path(folder) / "config.py")))
    elif "TORCHELASTIC_RUN_ID" in os.environ and not is_ours:
        words += ["--num-gpus", os.environ.get("LOCAL_WORLD_SIZE", "1")]
    if "PIMM_SLURM_RANKS" in os.environ:
        words = ["srun", f"--ntasks={os.environ['PIMM_SLURM_RANKS']}", *words]
    return words


def _names_config(words: list[str]) -> bool:
    is_pimm_train = "train" in words[1:] and words[words.index("train") - 1].endswith("pimm")
    return is_pimm_train or any(word.startswith("--config-file") for word in words)


def _without_job_options(words: list[str]) -> list[str]:
    """Also without an `--options` that is left empty."""
    kept = [word for word in words if not word.removeprefix("--options=").startswith(_JOB_OPTIONS)]
    followers = [*kept[1:], "--"]
    pairs = zip(kept, followers, strict=True)
    return [word for word, follower in pairs if word != "--options" or not follower.startswith("--")]
