"""Lays out the report: the runs, their best figures, curves, sample grids, time and configs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pimm.diagnostics.report.chart import draw_chart
from pimm.diagnostics.report.markup import Markup, colour_of, document, element, figure_text, picture, swatch
from pimm.diagnostics.report.runs import SPIKE, Run
from pimm.utils.fs import AnyPath, file_size
from pimm.utils.process import inspect_command
from pimm.utils.timer import clock_text

_IS_HELD_OUT = re.compile(r"(e?val|valid|validation|test)(?![a-z])", re.I)
_FIRST_GROUPS = ("val", "test", "train", "train_batch", "params")
_LOWER_IS_BETTER = re.compile(r"loss|error|perplexity|(?<![a-z])(r?mse|mae|nll|ppl|fid|[cw]er|err)(?![a-z])", re.I)
_PARTS = ("data", "step", "validation", "saving", "logging", "hooks")
_POINTS_A_CURVE, _POINTS_A_PAGE, _FEWEST_POINTS = 300, 200_000, 50
_WATCHED = ("train_batch/", "grad_norm/total")  # The charts on which spikes are marked.
_FEW_CHARTS, _SPIKES_LISTED = 12, 20
_GRIDS_A_SERIES, _GRID_BYTES_A_PAGE = 4, 50 * 2**20


def render_page(runs: Sequence[Run]) -> str:
    names = [run.name for run in runs] if len(runs) <= 3 else [f"{len(runs)} runs"]
    sections = {
        "Best figures": _best(runs),
        "Config differences": _differences(runs),
        "Curves": _curves(runs),
        "Spikes": _spikes(runs),
        "Samples": _samples(runs),
        "Where the time went": _time(runs),
        "Details": [_details(index, run) for index, run in enumerate(runs)],
    }
    built = {name: element("section", element("h2", name), content) for name, content in sections.items() if content}
    side_by_side = [built.pop(name, None) for name in ("Best figures", "Config differences")]
    body = [
        element("h1", element("small", "pimm report"), [element("bdi", name) for name in names]),
        _overview(runs),
        element("div", side_by_side, class_="pair"),
        built.values(),
    ]
    return document(f"{' · '.join(names)} | pimm report", body, "page.js")


def _label(index: int, run: Run) -> list[Markup]:
    return [swatch(index), element("bdi", run.name)]


def _table(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> Markup:
    titles = element("tr", [element("th", cell) for cell in header])
    body = [element("tr", [element("td", cell) for cell in row]) for row in rows]
    return element("div", element("table", element("thead", titles), element("tbody", body)), class_="card")


def _by_run(runs: Sequence[Run], corner: str, rows: Iterable[Iterable[Any]]) -> Markup:
    return _table([corner, *(_label(index, run) for index, run in enumerate(runs))], rows)


def _seconds(run: Run, of: str) -> dict[str, float]:
    spent = run.entry("time", of) or {}
    return {name: own for name, own in spent.items() if isinstance(own, int | float) and 0 < own < 1e12}


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 100 else clock_text(seconds)


def _overview(runs: Sequence[Run]) -> list[Any]:
    rows = []
    for index, run in enumerate(runs):
        total, best = run.entry("total_steps", kind=int), run.entry("best", "value", kind=int | float)
        seconds, timed = sum(_seconds(run, "parts").values()), run.entry("step", kind=int) or 0
        lags = timed < run.step
        device, ranks = run.entry("device", kind=str), run.entry("world_size", kind=int) or 1
        rows.append(
            [
                _label(index, run),
                element("span", run.status, class_="status", data_status=run.status),
                [f"{run.step:,}", element("small", f"of {total:,}") if total and total != run.step else None],
                None if best is None else [figure_text(best), element("small", run.entry("best", "name", kind=str))],
                [_duration(seconds), element("small", f"to step {timed:,}") if lags else None] if seconds else None,
                device and device + (f" × {ranks}" if ranks > 1 else ""),
            ]
        )
    notes = [
        element("p", _label(i, run), f": {note}", class_="note") for i, run in enumerate(runs) for note in run.notes
    ]
    return [_table(["Run", "Status", "Steps", "Best checkpoint", "Time", "Device"], rows), notes]


def _tags(runs: Sequence[Run]) -> list[str]:
    """Every run's tags, with numbers in their natural order."""
    return sorted(
        {tag for run in runs for tag in run.curves if not tag.startswith(SPIKE)},
        key=lambda tag: (re.sub(r"\d+", lambda digits: digits[0].zfill(12), tag.lower()), tag),
    )


def _best(runs: Sequence[Run]) -> Markup | None:
    """The held-out figures or, where nothing was validated, the losses. The winner of each row stands out."""
    tags = _tags(runs)
    chosen = [tag for tag in tags if _IS_HELD_OUT.match(tag)] or [tag for tag in tags if "loss" in tag]
    rows = []
    for tag in chosen:
        side, pick = ("lowest", min) if _LOWER_IS_BETTER.search(tag) else ("highest", max)
        points = [getattr(run.curves.get(tag), side, None) for run in runs]
        values = [point.value for point in points if point]
        winner = pick(values) if len(set(values)) > 1 else None
        cells = [
            point
            and [
                element("b" if point.value == winner else "span", figure_text(point.value)),
                element("small", f"at {point.step:,}"),
            ]
            for point in points
        ]
        rows.append([[element("bdi", tag), element("small", side)], *cells])
    return _by_run(runs, "Tag", rows) if rows else None


def _differences(runs: Sequence[Run]) -> Markup | None:
    configs = [run.entry("config") for run in runs]
    known = [config for config in configs if config is not None]
    if len(known) < 2:
        return None
    keys = dict.fromkeys(key for config in known for key in config)
    differing = [key for key in keys if any(config.get(key) != known[0].get(key) for config in known)]
    if not differing:
        return element("p", "The configs are the same.", class_="note")

    def cell(config: dict[str, Any] | None, key: str) -> Markup:
        if config is None or key not in config:
            return element("small", "unknown" if config is None else "not set", class_="leading")
        return element("code", str(config[key]))

    return _by_run(runs, "Key", ([element("code", key), *(cell(own, key) for own in configs)] for key in differing))


def _curves(runs: Sequence[Run]) -> Any:
    tags = _tags(runs)
    if not tags:
        return element("p", "Nothing has been logged yet.", class_="note")
    points = min(max(_POINTS_A_PAGE // sum(len(run.curves) for run in runs), _FEWEST_POINTS), _POINTS_A_CURVE)
    groups: dict[str, list[Markup]] = defaultdict(list, {name: [] for name in _FIRST_GROUPS})
    spikes = {index: list(run.spikes()) for index, run in enumerate(runs)}
    for tag in tags:
        marks = spikes if tag.startswith(_WATCHED) else {}
        curves = [(index, run.name, run.curves[tag]) for index, run in enumerate(runs) if tag in run.curves]
        groups[tag.partition("/")[0] if "/" in tag else "other"].append(draw_chart(tag, curves, points, marks))
    # Small groups share one grid. Each large one folds away, so that a thousand tags do not bury the loss.
    shown = [charts for charts in groups.values() if len(charts) <= _FEW_CHARTS]
    folded = [
        element(
            "details",
            element("summary", element("bdi", name), element("small", f"{len(charts):,} tags")),
            element("div", charts, class_="charts"),
            class_="group",
        )
        for name, charts in groups.items()
        if len(charts) > _FEW_CHARTS
    ]
    search = element("input", type="search", id="filter", placeholder="Filter tags", aria_label="Filter tags")
    return [search, element("div", shown, class_="charts"), folded]


def _spikes(runs: Sequence[Run]) -> list[Markup]:
    """The steps that `SpikeGuard` noted, each with the command that shows its samples."""
    rows, notes = [], []
    for index, run in enumerate(runs):
        spikes = run.spikes()
        for step, figures in list(spikes.items())[:_SPIKES_LISTED]:
            found = ", ".join(f"{name} {figure_text(value)}" for name, value in figures.items())
            rows.append([_label(index, run), f"{step:,}", found, element("code", inspect_command(run.folder, step))])
        if len(spikes) > _SPIKES_LISTED:
            notes.append(element("p", _label(index, run), ": later ones are in metrics.jsonl.", class_="note"))
    return [_table(["Run", "Step", "Figures", "To see its samples"], rows), *notes] if rows else []


def _samples(runs: Sequence[Run]) -> list[Markup]:
    """A few grids of each series, evenly spread from its first to its last. Where room is short, the latest."""
    strips = []
    names = sorted({series for run in runs for series in run.grids})
    allowance = _GRID_BYTES_A_PAGE / max(sum(len(run.grids) for run in runs), 1)
    for series, index, run in ((name, *own) for name in names for own in enumerate(runs) if name in own[1].grids):
        grids, room = run.grids[series], allowance
        pictures: list[Markup] = []
        places = {round(turn * (len(grids) - 1) / (_GRIDS_A_SERIES - 1)) for turn in range(_GRIDS_A_SERIES)}
        for step, file in (grids[place] for place in sorted(places, reverse=True)):
            if data := _png(file, room):
                room -= len(data)
                caption = None if step is None else element("figcaption", f"step {step:,}")
                pictures.insert(0, element("figure", picture(data, file.name), caption))
        count = element("small", f"{len(pictures)} of {len(grids)}") if len(pictures) < len(grids) else None
        title = element("h3", _label(index, run), element("bdi", series, class_="series"), count)
        strips.append(element("div", title, element("div", pictures, class_="strip"), class_="card grids"))
    return strips


def _png(file: AnyPath, room: float) -> bytes | None:
    try:
        data = file.read_bytes() if file.is_file() and file_size(file) <= room else b""
    except OSError:
        return None
    return data if data.startswith(b"\x89PNG") else None


def _time(runs: Sequence[Run]) -> Markup | None:
    parts, hooks = ([_seconds(run, of) for run in runs] for of in ("parts", "hooks"))
    if not any(parts):
        return None

    def row(name: Any, key: str, tables: list[dict[str, float]]) -> list[Any]:
        cells = []
        for index, (own, whole) in enumerate(zip(tables, parts, strict=True)):
            share = min(own.get(key, 0) / (sum(whole.values()) or 1), 1)
            bar = element("span", element("i", class_=colour_of(index), style=f"width:{share:.1%}"), class_="bar")
            cells.append([bar, _duration(own[key]), element("small", f"{share:.0%}")] if key in own else None)
        return [name, *cells]

    names = [
        name for name in dict.fromkeys([*_PARTS, *(n for own in parts for n in own)]) if any(name in p for p in parts)
    ]
    costliest = dict.fromkeys(name for own in hooks for name in sorted(own, key=own.__getitem__, reverse=True)[:3])
    rows = [row(name, name, parts) for name in names]
    rows += [row([element("small", "hook", class_="leading"), element("bdi", name)], name, hooks) for name in costliest]
    return _by_run(runs, "Part, then the costliest hooks", rows)


def _details(index: int, run: Run) -> Markup:
    versions = run.entry("versions") or {}
    facts = {
        "command": " ".join(map(str, run.entry("command", kind=list) or [])),
        "started": run.entry("started", kind=str),
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "git commit": run.entry("git_commit", kind=str),
    }
    rows = [[name, element("code", value)] for name, value in facts.items() if value]
    rows += [[element("code", key), element("code", str(value))] for key, value in (run.entry("config") or {}).items()]
    summary = element("summary", _label(index, run), element("small", "command, versions and config"))
    return element("details", summary, _table(["Key", "Value"], rows))
