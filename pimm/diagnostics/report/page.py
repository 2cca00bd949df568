"""Lays out the report, with what matters first. Its last sections, on time and settings, are here too."""

from collections.abc import Mapping, Sequence

from pimm.diagnostics.report import outcome, pictures
from pimm.diagnostics.report.markup import Content, Markup, colour_of, document, element
from pimm.diagnostics.report.runs import Run
from pimm.diagnostics.report.tables import Row, duration_text, label, table, table_by_run

_PARTS = ("data", "step", "validation", "saving", "logging", "hooks")
_COSTLIEST_HOOKS = 3
_MOST_NAMES_IN_TITLE = 3


def render_page(runs: Sequence[Run]) -> str:
    names = [run.name for run in runs] if len(runs) <= _MOST_NAMES_IN_TITLE else [f"{len(runs)} runs"]
    side_by_side = [
        _section("Best metrics", outcome.best_metrics(runs)),
        _section("Config differences", outcome.config_differences(runs)),
    ]
    body: Content = [
        element("h1", element("small", "pimm report"), [element("bdi", name) for name in names]),
        outcome.overview(runs),
        _section("Why it failed", outcome.failures(runs)),
        element("div", side_by_side, class_="pair"),
        _section("Skipped and counted", outcome.counts(runs)),
        _section("Curves", pictures.curves(runs)),
        _section("Spikes", outcome.spikes(runs)),
        _section("Samples", pictures.samples(runs)),
        _section("Where the time went", _time(runs)),
        _section("Details", [_details(index, run) for index, run in enumerate(runs)]),
    ]
    return document(f"{' · '.join(names)} | pimm report", body, "page.js")


def _section(title: str, content: Content) -> Markup | None:
    return element("section", element("h2", title), content) if content else None


def _time(runs: Sequence[Run]) -> Content:
    parts = [run.seconds("parts") for run in runs]
    hooks = [run.seconds("hooks") for run in runs]
    if not any(parts):
        return None
    totals = [sum(seconds.values()) or 1 for seconds in parts]

    def cells(name: str, tables: Sequence[Mapping[str, float]]) -> list[Content]:
        return [_bar(index, seconds.get(name), totals[index]) for index, seconds in enumerate(tables)]

    timed = dict.fromkeys(name for seconds in parts for name in seconds)
    in_order = dict.fromkeys([*(name for name in _PARTS if name in timed), *timed])
    rows: list[Row] = [[name, *cells(name, parts)] for name in in_order]
    for name in dict.fromkeys(name for seconds in hooks for name in _costliest(seconds)):
        title = [element("small", "hook", class_="leading"), element("bdi", name)]
        rows.append([title, *cells(name, hooks)])
    return table_by_run(runs, "Part, then the costliest hooks", rows)


def _costliest(seconds: Mapping[str, float]) -> list[str]:
    return sorted(seconds, key=seconds.__getitem__, reverse=True)[:_COSTLIEST_HOOKS]


def _bar(index: int, seconds: float | None, total: float) -> Content:
    if seconds is None:
        return None
    share = min(seconds / total, 1)
    bar = element("span", element("i", class_=colour_of(index), style=f"width:{share:.1%}"), class_="bar")
    return [bar, duration_text(seconds), element("small", f"{share:.0%}")]


def _details(index: int, run: Run) -> Markup:
    versions = run.entry("versions") or {}
    metadata = {
        "command": " ".join(map(str, run.entry("command", kind=list) or [])),
        "started": run.entry("started", kind=str),
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "git commit": run.entry("git_commit", kind=str),
    }
    rows: list[Row] = [[name, element("code", value)] for name, value in metadata.items() if value]
    for key, value in (run.entry("config") or {}).items():
        rows.append([element("code", key), element("code", str(value))])
    summary = element("summary", label(index, run), element("small", "command, versions and config"))
    return element("details", summary, table(["Key", "Value"], rows))
