"""Where a job's time went, and the lines with which it ends."""

import os
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from pimm.engines.loop.hook_runner import HookCalls
from pimm.utils.fs import as_path, is_url
from pimm.utils.process import as_typed, own_command

_PARTS = {"loading": "data", "stepping": "step", "saving": "saving", "logging": "logging"}


def time_spent(calls: HookCalls, earlier: dict[str, Any]) -> dict[str, Any]:
    """Seconds per part and per hook, added to the `earlier` jobs'. An evaluator's time is validation."""
    timings = calls.timer.timings
    parts: Counter[str] = Counter(earlier.get("parts", {}))
    hooks: Counter[str] = Counter(earlier.get("hooks", {}))
    for label, part in _PARTS.items():
        parts.update({part: timings.get(label, [0, 0])[1]})  # type: ignore[dict-item]
    for call in (call for phase in calls.phases.values() for call in phase if call.label in timings):
        seconds: Any = timings[call.label][1]
        parts["validation" if call.hook.evaluates else "hooks"] += seconds
        hooks[call.identity] += seconds
    return {"parts": dict(parts.most_common()), "hooks": dict(hooks.most_common())}


def slowdown_by_data(timings: dict[str, list[float]]) -> float:
    """How many times longer steps take than they would with their data at hand. 1 until there is enough to go by."""
    loads, waited, longest = timings.get("loading", (0, 0, 0))
    waited -= longest  # That one started the workers.
    if loads < 10 or waited < (1 if waited > 0.005 * loads else 30):  # Workers would not help a quick toy.
        return 1.0
    return 1 + waited / sum(timings[label][1] for label in ("stepping", "logging"))


def time_lines(spent: dict[str, Any]) -> list[str]:
    total = sum(spent["parts"].values()) or 1

    def listed(seconds: dict[str, float], limit: int) -> str:
        return ", ".join(f"{name} {own:.2f} s ({own / total:.0%})" for name, own in list(seconds.items())[:limit])

    parts = spent["parts"] | {name: spent["parts"].get(name, 0) for name in ("validation", "saving")}
    return [
        f"Time: {listed(parts, 9)}",
        *([f"Costliest hooks: {listed(spent['hooks'], 3)}"] if spent["hooks"] else []),
    ]


def curves_command(folder: str) -> str:
    if is_url(folder):  # TensorBoard has its own ways to reach storage, and its own settings.
        return shlex.join([as_typed(sys.executable), "-m", "pimm", "report", folder])
    return tensorboard_command(folder)


def tensorboard_command(folder: str) -> str:
    beside = Path(sys.executable).with_name("tensorboard")
    return shlex.join([as_typed(str(beside)) if beside.exists() else "tensorboard", "--logdir", folder])


def resume_command(folder: str, overwrites: bool) -> str:
    """This job's command, changed to continue the run. A key given in it is left out."""
    words = shlex.split(os.environ["PIMM_COMMAND"]) if "PIMM_COMMAND" in os.environ else own_command()
    if not any(word.startswith("--config-file") for word in words):
        words = [as_typed(sys.executable), "-m", "pimm", "train", "--config-file", str(as_path(folder) / "config.py")]
    elif "TORCHELASTIC_RUN_ID" in os.environ and "PIMM_COMMAND" not in os.environ:
        words += ["--num-gpus", os.environ.get("LOCAL_WORLD_SIZE", "1")]
    if "PIMM_SLURM_RANKS" in os.environ:
        words = ["srun", f"--ntasks={os.environ['PIMM_SLURM_RANKS']}", *words]
    dropped = ("resume=", "overwrite=", "save_path=", "wandb_key=")
    kept = [word for word in words if not word.removeprefix("--options=").startswith(dropped)]
    ends = [*kept[1:], "--"]
    kept = [word for word, after in zip(kept, ends, strict=True) if word != "--options" or not after.startswith("--")]
    last_flag = next((word for word in reversed(kept) if word.startswith("--")), None)
    if last_flag != "--options":
        kept.append("--options")
    kept += [f"save_path={folder}", "resume=auto"]
    return shlex.join([*kept, "overwrite=False"] if overwrites else kept)


def counted_lines(tags: dict[str, int], skipped_steps: int, bad_samples: list[str]) -> list[str]:
    counts = tags | ({"skipped steps": skipped_steps} if skipped_steps else {})
    listed = ", ".join(f"{tag} {count}" for tag, count in counts.items())
    return [f"Counted: {listed}", *bad_samples] if counts else []
