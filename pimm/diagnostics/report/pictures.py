"""The report's curves, and the pictures that hooks have drawn."""

from collections import defaultdict
from collections.abc import Sequence

from pimm.diagnostics.report.chart import draw_chart
from pimm.diagnostics.report.markup import Content, Markup, element, picture
from pimm.diagnostics.report.runs import Grid, Run
from pimm.diagnostics.report.tables import label, note, tags_of
from pimm.utils.fs import AnyPath, file_size

_FIRST_GROUPS = ("val", "test", "train", "train_batch", "params")
_TAGS_WITH_SPIKES = ("train_batch/", "grad_norm/total")
_POINTS_A_CURVE = 300
_POINTS_A_PAGE = 200_000
_FEWEST_POINTS = 50
_FEW_CHARTS = 12
_GRIDS_A_SERIES = 4
_GRID_BYTES_A_PAGE = 50 * 2**20


def curves(runs: Sequence[Run]) -> Content:
    """Small groups of tags share one grid. Each large one folds away, so that a thousand tags do not bury the loss."""
    groups = _charts_by_group(runs)
    if not any(groups.values()):
        return note("Nothing has been logged yet.")
    shown = [charts for charts in groups.values() if len(charts) <= _FEW_CHARTS]
    folded = [_folded(name, charts) for name, charts in groups.items() if len(charts) > _FEW_CHARTS]
    search = element("input", type="search", id="filter", placeholder="Filter tags", aria_label="Filter tags")
    return [search, element("div", shown, class_="charts"), folded]


def _charts_by_group(runs: Sequence[Run]) -> dict[str, list[Markup]]:
    curve_count = max(sum(len(run.curves) for run in runs), 1)
    points = min(max(_POINTS_A_PAGE // curve_count, _FEWEST_POINTS), _POINTS_A_CURVE)
    spikes = {index: list(run.spikes()) for index, run in enumerate(runs)}
    groups: dict[str, list[Markup]] = defaultdict(list, {name: [] for name in _FIRST_GROUPS})
    for tag in tags_of(runs):
        lines = [(index, run.name, run.curves[tag]) for index, run in enumerate(runs) if tag in run.curves]
        group = tag.partition("/")[0] if "/" in tag else "other"
        groups[group].append(draw_chart(tag, lines, points, spikes if tag.startswith(_TAGS_WITH_SPIKES) else {}))
    return groups


def _folded(name: str, charts: list[Markup]) -> Markup:
    summary = element("summary", element("bdi", name), element("small", f"{len(charts):,} tags"))
    return element("details", summary, element("div", charts, class_="charts"), class_="group")


def samples(runs: Sequence[Run]) -> Content:
    """One strip of pictures for each series of each run."""
    series_count = max(sum(len(run.grids) for run in runs), 1)
    strips = []
    for series in sorted({series for run in runs for series in run.grids}):
        for index, run in enumerate(runs):
            if series not in run.grids:
                continue
            grids = run.grids[series]
            pictures = _strip(grids, _GRID_BYTES_A_PAGE / series_count)
            count = element("small", f"{len(pictures)} of {len(grids)}") if len(pictures) < len(grids) else None
            title = element("h3", label(index, run), element("bdi", series, class_="series"), count)
            strips.append(element("div", title, element("div", pictures, class_="strip"), class_="card grids"))
    return strips


def _strip(grids: Sequence[Grid], free_bytes: float) -> list[Markup]:
    """A few grids, evenly spread from the first to the last. Where bytes are short, the latest."""
    places = {round(turn * (len(grids) - 1) / (_GRIDS_A_SERIES - 1)) for turn in range(_GRIDS_A_SERIES)}
    pictures: list[Markup] = []
    for place in sorted(places, reverse=True):
        step, file = grids[place]
        if png := _read_png(file, free_bytes):
            free_bytes -= len(png)
            caption = None if step is None else element("figcaption", f"step {step:,}")
            pictures.insert(0, element("figure", picture(png, file.name), caption))
    return pictures


def _read_png(file: AnyPath, most_bytes: float) -> bytes | None:
    try:
        if not file.is_file() or file_size(file) > most_bytes:
            return None
        data = file.read_bytes()
    except OSError:
        return None
    return data if data.startswith(b"\x89PNG") else None
