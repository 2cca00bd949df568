"""From cloud files to classified ones: the segmentation starter, `pimm test`, `predict` and `export`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import plyfile
import pytest
import torch
from PIL import Image

import pimm
from pimm.cli import main
from pimm.config import load_config
from pimm.engines.train import Trainer
from pimm.tasks.points.drawing import class_colors
from pimm.tasks.points.models.heads import DefaultSegmentorV2
from tests.tasks.points.scans import (
    RGB,
    SUFFIXES,
    read_scan,
    rows_of,
    scan,
    stacked,
    with_point,
    without,
    write_e57,
    write_scan,
)


def train(project, *options):
    return main(["train", "--config-file", str(project / "config.py"), "--options", "tile_points=150", *options])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained without val/, so on all but the held-out areas."""
    folder = tmp_path_factory.mktemp("project")
    for seed, name in enumerate(["a.laz", "north/b.ply"]):
        columns = scan(600, seed)
        write_scan(folder / "scans" / name, columns | dict(x=columns["x"] + 10 * seed))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIMM_CACHE", str(folder / "cache"))
        assert main(["init", str(folder), "--task", "segmentation"]) == 0
        assert train(folder, f"data_root={folder / 'scans'}", f"save_path={folder / 'run'}", "max_iter=20") == 0
    return folder / "run"


def predict(model, *words):
    return main(["predict", str(model), *map(str, words), "--output", "out"])


def written():
    return sorted(str(path.relative_to("out")) for path in Path("out").rglob("*.*") if ".pimm" not in path.parts)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_comes_back_whole_with_its_prediction(run, suffix):
    source = write_scan(Path(f"new scan é{suffix.upper()}"), scan(400, seed=9))
    assert predict(run, source) == 0 and written() == [source.name]
    before = read_scan(source)
    after = read_scan("out" / source)
    assert (after.pop("prediction") == before["classification"]).mean() > 0.95
    confidence = after.pop("confidence")
    assert confidence.min() >= 0.5 and confidence.max() <= 1
    assert after.keys() == before.keys() and all(np.array_equal(after[name], before[name]) for name in before)
    if suffix == ".ply":
        data = plyfile.PlyData.read("out" / source)
        assert data.comments == ["a survey"] and data["face"][0][0].tolist() == [0, 1, 2]
    if suffix in (".las", ".laz"):
        assert laspy.read("out" / source).header.are_points_compressed == (suffix == ".laz")


@pytest.mark.parametrize("suffix", [".ply", ".laz", ".npz", ".h5", ".csv"])
def test_an_unlabelled_file_is_coloured_and_predicted_again(run, suffix):
    assert predict(run, write_scan(Path(f"a{suffix}"), without(scan(seed=9), "classification"))) == 0
    Path("out").rename("first")
    assert predict(run, f"first/a{suffix}", "--color") == 0
    first = read_scan(Path(f"first/a{suffix}"))
    second = read_scan(Path(f"out/a{suffix}"))
    assert np.array_equal(first["prediction"], second["prediction"])
    red = second["color"][:, 0] if "color" in second else second["red"].astype(np.uint8)
    assert np.array_equal(red, class_colors((second["prediction"] == 6).astype(int))[:, 0])


def test_the_classification_field_keeps_chosen_codes_flags_and_noise(run):
    columns = scan(seed=9)
    truth = columns["classification"]
    columns |= dict(classification=np.where(np.arange(300) < 10, 9, 1), synthetic=np.arange(300) % 2)
    source = write_scan(Path("a.laz"), with_point(columns, z=150, classification=7))
    assert predict(run, source, "--field", "classification", "--keep", 9, "--preview") == 0
    after = read_scan("out" / source)
    assert (after["classification"][10:300] == truth[10:]).mean() > 0.95
    assert after["classification"][[*range(10), 300]].tolist() == [9] * 10 + [7]
    assert np.flatnonzero(after["confidence"] == 0).tolist() == [*range(10), 300]
    assert "prediction" not in after and np.array_equal(after["synthetic"][:300], columns["synthetic"])
    colors = {color for _, color in Image.open("out/a.laz.png").getcolors(2**20)}
    assert set(map(tuple, class_colors(np.arange(2)).tolist())) <= colors  # The legend's.


def test_stray_points_change_no_other_point_s_result(run):
    write_scan(Path("in/clean.ply"), scan(600, seed=9))
    write_scan(Path("in/stray.ply"), with_point(with_point(scan(600, seed=9), z=190), x=0, y=0, z=0))
    assert predict(run, "in") == 0
    clean = read_scan(Path("out/clean.ply"))
    stray = read_scan(Path("out/stray.ply"))
    assert all(np.array_equal(stray[name][:600], clean[name]) for name in ("prediction", "confidence"))


def test_a_folder_job_goes_on_past_a_bad_file_and_skips_what_is_finished(run, capsys):
    write_scan(Path("in/a/sea.las"), rows_of(scan(), slice(0)))
    write_scan(Path("in/a/b/buoy.las"), rows_of(scan(), slice(1)))
    write_e57(Path("in/station.e57"), scan())
    os.truncate(write_scan(Path("in/cut.laz"), scan()), 500)
    assert predict(run, "in") == 2
    assert written() == ["a/b/buoy.las", "a/sea.las", "station.laz"]
    said = capsys.readouterr()
    assert "[4/4]" in said.out and "1 of 4 files could not be classified" in said.err and "cut.laz" in said.err

    stamp = os.stat("out/station.laz").st_mtime_ns
    write_scan(Path("in/cut.laz"), scan())
    assert predict(run, "in") == 0 and "3 of 4 files are finished" in capsys.readouterr().out
    assert os.stat("out/station.laz").st_mtime_ns == stamp and "cut.laz" in written()
    assert predict(run, "in", "--field", "classification") == 0 and "finished" not in capsys.readouterr().out


def test_two_ranks_write_what_one_does(run):
    for seed in range(3):
        write_scan(Path(f"in/{seed}.las"), scan(seed=seed + 5))
    assert predict(run, "in") == 0
    Path("out").rename("alone")
    subprocess.run(
        [sys.executable, "-m", "pimm", "predict", run, "in", "--output", "out", "--num-gpus", "2"], check=True
    )
    assert len(written()) == 3
    assert all(Path("out", name).read_bytes() == Path("alone", name).read_bytes() for name in written())


def test_an_export_serves_after_the_run_the_project_and_the_scans_are_gone(run):
    columns = scan(seed=9)
    source = write_scan(Path("a.npz"), columns)
    assert predict(run, source) == 0
    expected = read_scan("out" / source)
    shutil.rmtree("out")
    assert main(["export", str(run), "model"]) == 0
    assert sorted(path.name for path in Path("model").glob("[!.]*")) == ["model.safetensors", "pimm.json"]
    assert str(run.parent) not in Path("model/pimm.json").read_text()
    hidden = run.parent.rename(run.parent.with_name("hidden"))
    try:
        assert predict("model", source) == 0
        arrays = dict(coord=stacked(columns), color=stacked(columns, RGB), strength=columns["intensity"])
        results = [read_scan("out" / source), pimm.load_predictor("model")(arrays)]
    finally:
        hidden.rename(run.parent)
    for result in results:
        assert all(np.array_equal(result[name], expected[name]) for name in ("prediction", "confidence"))


def test_the_test_scores_the_held_out_areas_and_the_report_shows_its_pictures(run):
    assert main(["test", "--config-file", str(run / "config.py")]) == 0
    assert json.loads((run / "result/metrics.json").read_text())["mIoU"] > 0.9
    header, *rows = [line.split(",") for line in (run / "result/confusion.csv").read_text().splitlines()]
    tested = sum((np.load(path) >= 0).sum() for path in run.glob("result/*_pred.npy"))
    assert header[1:] == ["ground", "building"] and 90 <= tested <= 180
    assert sum(int(count) for row in rows for count in row[1:]) == tested
    assert main(["report", str(run), "--output", "report.html"]) == 0
    assert all(name in Path("report.html").read_text() for name in ("confusion.png", "errors.png"))


def test_other_scans_are_read_with_the_run_s_classes_and_scales(run, capsys):
    columns = scan(seed=9)
    write_scan(Path("other/train/a.las"), columns | dict(classification=np.full(300, 6)))
    write_scan(Path("other/val/b.ply"), scan(seed=8) | dict(intensity=np.float32(columns["intensity"] // 257)))
    project = str(run.parent / "config.py")
    assert train(run.parent, "save_path=tuned", "data_root=other", f"weight={run}", "max_iter=1", "lr=1e-5") == 0
    trained, tuned = (load_config(Path(folder, "config.py")) for folder in (run, "tuned"))
    assert all(tuned[key] == trained[key] for key in ("label_map", "names", "features", "grid_size"))
    options = ["data_root=other", "tile_points=150"]
    assert main(["test", "--config-file", project, "--options", f"weight={run}", "save_path=scored", *options]) == 0
    assert json.loads(Path("scored/result/metrics.json").read_text())["allAcc"] > 0.9

    write_scan(Path("other/train/a.las"), columns)
    assert main(["test", "--config-file", project, "--options", f"save_path={run}", *options]) == 2
    assert "weight=" in capsys.readouterr().err


def test_the_starter_s_gradient_does_not_depend_on_the_split(run):
    def gradient(name, **options):
        options |= dict(save_path=name, data_root=str(run.parent / "scans"), max_iter=1, tile_points=150)
        cfg = load_config(run.parent / "config.py", options | dict(scheduler=None, class_weights=[1, 5]))
        cfg.model.backbone = dict(type="VoxelPoolNet", in_channels=7)
        cfg.optimizer = dict(type="SGD", lr=1.0)
        trainer = Trainer(cfg)
        before = torch.nn.utils.parameters_to_vector(trainer.module.parameters()).detach()
        trainer.train()
        return before - torch.nn.utils.parameters_to_vector(trainer.module.parameters()).detach()

    split = gradient("split", batch_size=1, gradient_accumulation_steps=4)
    torch.testing.assert_close(split, gradient("whole", batch_size=4), rtol=0, atol=1e-5)


def test_validation_s_transforms_serve_a_run_without_test_data(run):
    source = write_scan(Path("a.npz"), scan(seed=9))
    assert predict(run, source) == 0
    expected = read_scan("out" / source)["prediction"]
    assert predict(run / "model/model_last.pth", source, "--options", "data.test=None") == 0
    assert np.array_equal(read_scan("out" / source)["prediction"], expected)


def test_a_tile_that_does_not_fit_in_memory_names_the_remedy(run, monkeypatch, capsys):
    forward = DefaultSegmentorV2.forward

    def limited(model, batch):
        if len(batch["feat"]) > 60:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(model, batch)

    monkeypatch.setattr(DefaultSegmentorV2, "forward", limited)
    source = write_scan(Path("a.las"), scan(seed=9))
    assert predict(run, source) == 2 and "--tile-points" in capsys.readouterr().err
    assert predict(run, source, "--tile-points", 30) == 0


def test_mistakes_are_named_and_lose_nothing(run, capsys):
    columns = scan()
    columns["echo"] = columns.pop("intensity")
    source = write_scan(Path("out/a.ply"), columns)
    other = write_scan(Path("a.ply"), columns)
    stored = source.read_bytes()
    for words, message in (
        ([run, source], "would replace"),
        ([run, other], "--overwrite"),
        ([run, source, other], "Several files are named"),
        ([run, "b.ply"], "b.ply"),
        ([run, other, "--overwrite"], "blue, classification, echo"),
        ([run, other, "--field", "z"], "--field 'z'"),
        ([run, run / "config.py"], "Those end in .ply"),
    ):
        assert predict(*words) == 2 and message in capsys.readouterr().err
    assert source.read_bytes() == stored and predict(run, other, "--overwrite", "--fields", "strength=echo") == 0
