import base64
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from pimm import HookBase
from pimm.cli import main
from pimm.diagnostics.report import pictures
from tests.support import ROOT, Points, hooks, rows, train
from tests.tasks.language.language import image_bytes, picture

MARKUP = "\"><img src=x onerror=alert(1)><script>alert(2)<\\script>&amp;'$x$ é"


class Page(HTMLParser):
    """`elements` are (name, attributes), and `sections` the text under each heading."""

    def __init__(self, path="report.html"):
        super().__init__()
        self.elements, self.sections, self._current = [], {"": []}, ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, text):
        if self.lasttag == "h2":
            self._current = text
            self.sections[text] = []
        elif self.lasttag not in ("style", "script"):
            self.sections[self._current].append(text)

    def values(self, name, attribute):
        return [attributes[attribute] for kind, attributes in self.elements if kind == name and attribute in attributes]


def written(name, values=(), record=None, tail=""):
    """A run's folder with one row for each dict of `values`."""
    Path(name).mkdir(parents=True)
    lines = [json.dumps({"step": step, **row}) + "\n" for step, row in enumerate(values, 1)]
    Path(name, "metrics.jsonl").write_text("".join(lines) + tail)
    Path(name, "run.json").write_text(json.dumps({"status": "finished"} if record is None else record))
    return str(name)


def report(*words):
    assert main(["report", *words]) == 0
    return Page()


def test_compares_two_real_runs():
    data = dict(train=dict(type=Points), val=dict(type=Points, size=6))
    for name, lr in (("slow", 0.01), ("fast", 0.1)):
        train(f"exp/{name}", data=data, optimizer=dict(type="SGD", lr=lr), hooks=hooks(dict(type="ClsEvaluator")))
    shown = report("exp/slow", "exp/fast")
    assert shown.sections["Config differences"] == ["Key", "slow", "fast", "optimizer.lr", "0.01", "0.1"]
    assert set(shown.values("figure", "data-tag")) == {tag for row in rows("exp/fast") for tag in row} - {"step"}
    lowest, step = min((row["val/loss"], row["step"]) for row in rows("exp/slow") if "val/loss" in row)
    assert f"val/loss|lowest|{lowest:.4g}|at {step}" in "|".join(shown.sections["Best metrics"])
    assert {"data", "step", "validation", "saving", "ClsEvaluator"} <= set(shown.sections["Where the time went"])
    assert shown.values("span", "data-status") == ["finished"] * 2
    assert "the best, live weights" in shown.sections[""]


class Reporter(HookBase):
    def after_epoch(self):
        script = (
            "import sys; from pimm.cli import main; assert not main(['report', 'run']) and 'torch' not in sys.modules"
        )
        subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
        shutil.copytree("run/model", "copy/model", ignore=shutil.ignore_patterns("*"))
        shutil.copy("run/run.json", "copy")


def test_tells_a_running_run_from_a_killed_one_and_needs_no_torch(capsys):
    train("run", epoch=1, hooks=[dict(type=Reporter)])
    assert Page().values("span", "data-status") == ["running"]
    Path("copy/.lock").touch()
    Path("copy/metrics.jsonl").write_text('{"step": 7, "loss": 1.5}\n{"step": 8, "lo')
    shown = report("copy")
    assert shown.values("span", "data-status") == ["killed"] and shown.values("figure", "data-tag") == ["loss"]
    assert "7" in shown.sections[""] and "is cut short" in "".join(shown.sections[""])
    assert "is cut short" in capsys.readouterr().err


def test_names_stay_text_and_the_page_loads_nothing():
    def shown_with(text):
        time = {"parts": {text: 1.0}, "hooks": {text: 0.5}}
        record = dict(status=text, config={text: text}, best={"name": text, "value": 1}, time=time, command=[text])
        record |= dict(error=text, counted={text: 1}, bad_samples=[text], stop_reason=text)
        run = written(text, [{f"val/{text}": 1, f"{text}/\x1b\ud800": 2}], record)
        Path(run, "samples").mkdir()
        Path(run, "samples", f"step_1_{text}.png").write_bytes(image_bytes(picture()))
        return report(run, written(f"other {text}", record={"config": {}}))

    plain, marked = shown_with("plain"), shown_with(MARKUP)
    assert [(name, list(attributes)) for name, attributes in marked.elements] == [
        (name, list(attributes)) for name, attributes in plain.elements
    ]
    assert marked.values("figure", "data-tag") == [f"val/{MARKUP}", f"{MARKUP}/\\x1b\\ud800"]
    assert all(MARKUP in "".join(texts) for texts in marked.sections.values())
    links = [attributes[key] for _, attributes in marked.elements for key in attributes.keys() & {"src", "href"}]
    assert links and all(link.startswith("data:") for link in links)
    assert not re.search(r"url\(|@import|https?:", Path("report.html").read_text("utf-8"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [[None], [None, 1, None], [0], [3, 3], [1.7e308, -1.7e308], [1.79769e308] * 900, [1e-320, 2e-320], [1e-300, 1e300]]
    + [[1, 1 + 1e-15], [1, 1 + 1e-7], [2, None] * 900, [float("inf"), 1]],
    ids=range(12),
)
def test_any_values_are_drawn_inside_their_chart(values):
    shown = report(written("run", [{"loss": value} for value in values]))
    paths = [attributes for name, attributes in shown.elements if name == "path"]
    points = [point for attributes in paths for point in re.findall(r"([^M ]+),([^ hlMZ]+)", attributes["d"])]
    assert points and all(0 <= float(x) <= 360 and 0 <= float(y) <= 190 for x, y in points)
    faults = sum(value in (None, float("inf")) for value in values)
    assert any(attributes["class"] == "fault" for attributes in paths) == bool(faults)
    assert (f"{faults} not finite" in "".join(shown.sections["Curves"])) == bool(faults)
    assert json.loads(shown.values("li", "data-points")[0])


def test_a_few_grids_of_each_series_are_embedded_the_last_first(monkeypatch):
    Path(written("run"), "samples").mkdir()
    drawn = {step: image_bytes(picture(step)) for step in range(1, 11)}
    for step, data in drawn.items():
        Path(f"run/samples/step_{step}_digits.png").write_bytes(data)
    sources = report("run").values("img", "src")
    assert [base64.b64decode(source.partition(",")[2]) for source in sources] == [drawn[n] for n in (1, 4, 7, 10)]
    monkeypatch.setattr(pictures, "_GRID_BYTES_A_PAGE", 1.5 * len(drawn[10]))
    assert report("run").sections["Samples"] == ["run", "digits", "1 of 10", "step 10"]


def test_a_value_loss_is_no_validation_metric():
    best = report(written("run", [{"value_loss": 1, "train/loss": 2}])).sections["Best metrics"]
    assert "train/loss" in best


def test_large_groups_of_tags_fold_away_in_their_natural_order():
    shown = report(written("run", [{f"norm/layer{n}": n for n in range(30)} | {"train/loss": 1}]))
    assert shown.values("figure", "data-tag") == ["train/loss", *(f"norm/layer{n}" for n in range(30))]
    assert shown.values("details", "class") == ["group"]


def test_runs_are_found_at_any_depth_and_each_once():
    for name in ("exp/top", "exp/a/b/c/d/deep", "exp/top/tuned", "exp/.hidden/run"):
        written(name)
    Path("exp/a/loop").symlink_to("..")
    assert "deep · top · tuned | pimm report" in report("exp").sections[""]


def test_a_failed_run_says_why_and_what_it_left_out():
    data = dict(train=dict(type=Points, broken=[3], poisoned=[5]), max_bad_samples=1)
    train("skipping", data=data, on_nonfinite="skip")
    with pytest.raises(FloatingPointError):
        train("failing", data=data)
    shown = report("skipping", "failing")
    assert list(shown.sections)[1] == "Why it failed"
    assert "The loss is not finite at step" in "".join(shown.sections["Why it failed"])
    counted = "|".join(shown.sections["Skipped and counted"])
    assert "skipping|data/bad_samples|" in counted
    assert "skipping|train/skipped_steps|" in counted
    assert "Sample 3 failed to load" in counted


def test_a_metric_s_direction_is_the_run_s_and_test_results_are_shown():
    record = dict(best=dict(name="regret", value=1.0, higher_is_better=False))
    Path(written("run", [{"val/regret": 1}, {"val/regret": 2}], record), "result").mkdir()
    Path("run/result/metrics.json").write_text('{"format_version": 1, "mIoU": 0.5}')
    Path("run/result/confusion.png").write_bytes(image_bytes(picture()))
    shown = report("run")
    assert shown.sections["Samples"] == ["run", "test confusion"]
    assert "|".join(shown.sections["Best metrics"]) == "Metric|run|val/regret|lowest|1|at 1|mIoU|tested|0.5"


def test_a_folder_of_runs_stands_for_them_under_names_that_differ():
    for name in ("exp/a/first", "exp/b/first"):
        written(name)
    assert "a/first · b/first | pimm report" in report("exp", "exp/a/first/").sections[""]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"step": "x", "time": {"parts": {"a": null}, "hooks": 3}, "best": {"value": []}, "config": 1}']
)
def test_a_damaged_record_leaves_the_curves(text):
    Path(written("run", [{"loss": 1}]), "run.json").write_text(text)
    assert report("run").values("figure", "data-tag") == ["loss"]


@pytest.mark.parametrize(
    "words, message",
    [
        (["rum"], "Did you mean 'run'"),
        (["empty"], "holds no run"),
        (["later"], "needs a later pimm"),
        (["run", "-o", "run/metrics.jsonl"], "ends in .html"),
        (["run", "-o", "run/run.json/page.html"], "cannot be written"),
    ],
)
def test_mistakes_are_named(words, message, capsys):
    written("run"), written("later", record={"format_version": 99}), Path("empty").mkdir()
    assert main(["report", *words]) == 2 and message in capsys.readouterr().err
    assert not Path("report.html").exists()
