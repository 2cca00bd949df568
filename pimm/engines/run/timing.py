"""Where a job's time went."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from pimm.engines.loop.hook_runner import HookRunner
from pimm.engines.loop.progress import Progress
from pimm.writers.console import Position

#: [count, total seconds, longest] by label.
Timings = Mapping[str, list[float]]

_PARTS = {"loading": "data", "stepping": "step", "saving": "saving", "logging": "logging"}


def position_of(progress: Progress) -> Position:
    label = f"Epoch {progress.round_index + 1}/{progress.max_epoch or '?'}"
    return Position(label, progress.global_step, progress.total_steps)


def time_spent(hook_runner: HookRunner, earlier: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Seconds per part and per hook, added to the `earlier` jobs'. An evaluator's time is validation."""
    seconds = defaultdict(float, {label: timing[1] for label, timing in hook_runner.timings.items()})
    parts = defaultdict(float, earlier.get("parts", {}))
    hooks = defaultdict(float, earlier.get("hooks", {}))
    for label, part in _PARTS.items():
        parts[part] += seconds[label]
    for call in hook_runner.calls():
        if call.label in seconds:
            parts["validation" if call.hook.evaluates else "hooks"] += seconds[call.label]
            hooks[call.identity] += seconds[call.label]
    return {"parts": _longest_first(parts), "hooks": _longest_first(hooks)}


def _longest_first(seconds: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))


def slowdown_by_data(timings: Timings) -> float:
    """How many times longer steps take than they would with their data at hand. 1 until there is enough to go by."""
    loads, waited, longest = timings.get("loading", (0, 0, 0))
    waited -= longest  # That one started the workers.
    is_quick_toy = waited <= 0.005 * loads  # Workers would not help it.
    if loads < 10 or waited < (30 if is_quick_toy else 1):
        return 1.0
    return 1 + waited / sum(timings[label][1] for label in ("stepping", "logging"))


def time_lines(spent: Mapping[str, dict[str, float]]) -> list[str]:
    total = sum(spent["parts"].values()) or 1

    def listed(seconds: dict[str, float]) -> list[str]:
        return [f"{name} {value:.2f} s ({value / total:.0%})" for name, value in seconds.items()]

    parts = spent["parts"] | {name: spent["parts"].get(name, 0) for name in ("validation", "saving")}
    lines = [f"Time: {', '.join(listed(parts))}"]
    if spent["hooks"]:
        lines.append(f"Costliest hooks: {', '.join(listed(spent['hooks'])[:3])}")
    return lines
