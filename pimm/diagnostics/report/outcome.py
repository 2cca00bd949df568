"""The report's first sections: each run's result, why it failed, what it left out, and how the configs differ."""

import re
from collections.abc import Mapping, Sequence

from pimm.diagnostics.report.curves import Curve, Point
from pimm.diagnostics.report.markup import Content, Markup, element, number_text
from pimm.diagnostics.report.runs import Run
from pimm.diagnostics.report.tables import Row, duration_text, label, note, table, table_by_run, tags_of
from pimm.evaluation.direction import sounds_like_an_error
from pimm.utils.process import inspect_command

_HELD_OUT = re.compile(r"(e?val|valid|validation|test)(?![a-z])", re.I)
_SPIKES_LISTED = 20


def overview(runs: Sequence[Run]) -> Content:
    rows = [
        [
            label(index, run),
            element("span", run.status, class_="status", data_status=run.status),
            _steps(run),
            _result(run),
            _time(run),
            _device(run),
        ]
        for index, run in enumerate(runs)
    ]
    notes = [note(label(index, run), f": {text}") for index, run in enumerate(runs) for text in run.notes]
    return [table(["Run", "Status", "Steps", "Result", "Time", "Device"], rows), notes]


def _steps(run: Run) -> Content:
    cell: list[Content] = [f"{run.step:,}"]
    total = run.entry("total_steps", kind=int)
    if total and total != run.step:
        cell.append(element("small", f"of {total:,}"))
    if reason := run.entry("stop_reason", kind=str):
        cell.append(element("small", reason, class_="below"))
    return cell


def _result(run: Run) -> Content:
    """The metric that chose the best checkpoint, and the weights that every command takes."""
    cell: list[Content] = []
    weights = run.entry("result", "weights", kind=str)
    best = run.entry("best", "value", kind=int | float)
    if best is not None and weights != "last":
        cell += [element("b", number_text(best)), element("small", run.entry("best", "name", kind=str))]
    if weights is not None and run.step:
        kind = "averaged" if run.entry("result", "ema", kind=bool) else "live"
        cell.append(element("small", f"the {weights}, {kind} weights", class_="below"))
    return cell


def _time(run: Run) -> Content:
    seconds = sum(run.seconds("parts").values())
    if not seconds:
        return None
    timed_steps = run.entry("step", kind=int) or 0
    if timed_steps < run.step:
        return [duration_text(seconds), element("small", f"to step {timed_steps:,}")]
    return duration_text(seconds)


def _device(run: Run) -> Content:
    device = run.entry("device", kind=str)
    ranks = run.entry("world_size", kind=int) or 1
    return f"{device} × {ranks}" if device and ranks > 1 else device


def failures(runs: Sequence[Run]) -> Content:
    return [
        element("div", element("h3", label(index, run)), element("pre", error), class_="card failure")
        for index, run in enumerate(runs)
        if (error := run.entry("error", kind=str))
    ]


def counts(runs: Sequence[Run]) -> Content:
    """All that a run skipped, dropped or split, and the bad samples by name."""
    rows: list[Row] = []
    notes = []
    for index, run in enumerate(runs):
        counted = run.entry("counted") or {}
        rows += [[label(index, run), element("code", tag), str(count)] for tag, count in counted.items()]
        notes += [note(label(index, run), f": {text}") for text in run.entry("bad_samples", kind=list) or []]
    return [table(["Run", "What", "Count"], rows), notes] if rows else None


def best_metrics(runs: Sequence[Run]) -> Content:
    """The held-out metrics or, where nothing was validated, the losses. The winner of each row stands out."""
    tags = tags_of(runs)
    chosen = [tag for tag in tags if _HELD_OUT.match(tag)] or [tag for tag in tags if "loss" in tag]
    rows = [_best_row(tag, runs) for tag in chosen]
    tested = dict.fromkeys(name for run in runs for name in run.test_metrics)
    rows += [_test_row(name, runs) for name in tested]
    return table_by_run(runs, "Metric", rows) if rows else None


def _best_row(tag: str, runs: Sequence[Run]) -> Row:
    is_lower_better = _is_lower_better(tag, runs)
    points: list[Point | None] = []
    for run in runs:
        curve = run.curves.get(tag, Curve())
        points.append(curve.lowest if is_lower_better else curve.highest)
    values = {point.value for point in points if point}
    winner = None
    if len(values) > 1:
        winner = min(values) if is_lower_better else max(values)

    def cell(point: Point) -> Content:
        value = element("b" if point.value == winner else "span", number_text(point.value))
        return [value, element("small", f"at {point.step:,}")]

    title = [element("bdi", tag), element("small", "lowest" if is_lower_better else "highest")]
    return [title, *(point and cell(point) for point in points)]


def _is_lower_better(tag: str, runs: Sequence[Run]) -> bool:
    """A run knows the direction of the metric that it selects by. Any other is read from its name."""
    for run in runs:
        name = run.entry("best", "name", kind=str)
        is_higher_better = run.entry("best", "higher_is_better", kind=bool)
        if is_higher_better is not None and name in (tag, tag.rpartition("/")[2]):
            return not is_higher_better
    return sounds_like_an_error(tag)


def _test_row(name: str, runs: Sequence[Run]) -> Row:
    cells = [number_text(run.test_metrics[name]) if name in run.test_metrics else None for run in runs]
    return [[element("bdi", name), element("small", "tested")], *cells]


def config_differences(runs: Sequence[Run]) -> Content:
    configs = [run.entry("config") for run in runs]
    known = [config for config in configs if config is not None]
    if len(known) < 2:
        return None
    keys = dict.fromkeys(key for config in known for key in config)
    differing = [key for key in keys if any(config.get(key) != known[0].get(key) for config in known)]
    if not differing:
        return note("The configs are the same.")
    rows = [[element("code", key), *(_setting(config, key) for config in configs)] for key in differing]
    return table_by_run(runs, "Key", rows)


def _setting(config: Mapping[str, str] | None, key: str) -> Markup:
    if config is None:
        return element("small", "unknown", class_="leading")
    if key not in config:
        return element("small", "not set", class_="leading")
    return element("code", str(config[key]))


def spikes(runs: Sequence[Run]) -> Content:
    """The steps that `SpikeGuard` noted, the worst first, each with the command that shows its samples."""
    rows: list[Row] = []
    notes = []
    for index, run in enumerate(runs):
        noted = sorted(run.spikes().items(), key=lambda spike: -max(spike[1].values()))
        for step, metrics in noted[:_SPIKES_LISTED]:
            values = ", ".join(f"{name} {number_text(value)}" for name, value in metrics.items())
            rows.append([label(index, run), f"{step:,}", values, element("code", inspect_command(run.folder, step))])
        if len(noted) > _SPIKES_LISTED:
            notes.append(note(label(index, run), ": the smaller ones are in metrics.jsonl."))
    return [table(["Run", "Step", "Values", "To see its samples"], rows), notes] if rows else None
