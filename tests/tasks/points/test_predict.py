"""From cloud files to predictions: `pimm init --task segmentation`, `train` and `predict`."""

import os
from pathlib import Path

import laspy
import numpy as np
import plyfile
import pytest

from pimm.cli import main
from pimm.tasks.points.drawing import class_colors
from tests.tasks.points.scans import SUFFIXES, read_scan, scan, write_scan


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for seed, name in enumerate(["train/a.laz", "train/b.ply", "val/c.h5"]):
        write_scan(folder / "scans" / name, scan(seed=seed))
    options = [f"data_root={folder / 'scans'}", f"save_path={folder / 'run'}", "tile_points=150", "max_iter=20"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIMM_CACHE", str(folder / "cache"))
        assert main(["init", str(folder), "--task", "segmentation"]) == 0
        options.append("hooks.SemSegEvaluator.every_n_steps=20")
        assert main(["train", "--config-file", str(folder / "config.py"), "--options", *options]) == 0
    return folder / "run"


def test_a_short_run_with_merged_classes_trains_and_names_the_hooks_that_never_run(tmp_path, capsys):
    for seed, name in enumerate(["train/a.laz", "val/b.laz"]):
        columns = scan(seed=seed)
        columns["classification"][::10] = 9
        write_scan(tmp_path / "scans" / name, columns)
    assert main(["init", "project", "--task", "segmentation"]) == 0
    config = Path("project/config.py")
    config.write_text(config.read_text().replace("{code: number for", "{code: min(number, 1) for"))
    options = [f"data_root={tmp_path / 'scans'}", "save_path=run", "max_iter=2", "names=[ground,object]"]
    command = ["train", "--config-file", str(config), "--options"]
    assert main([*command, *options[:-1]]) != 0
    assert "data.names has 3 entries, but data.num_classes=2" in capsys.readouterr().err
    assert main([*command, *options]) == 0
    warnings = capsys.readouterr().err
    for hook in ("SemSegEvaluator", "DrawClouds"):
        assert f"{hook} is due every 50 steps, so never in this run of 2. Lower its every_n_steps." in warnings


def predict(run, *words):
    return main(["predict", str(run), *map(str, words), "--output", "out"])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_comes_back_whole_with_its_prediction(run, suffix):
    source = write_scan(Path(f"new scan é{suffix.upper()}"), scan(400, seed=9))
    assert predict(run, source) == 0 and os.listdir("out") == [source.name]
    before, after = read_scan(source), read_scan("out" / source)
    assert (after.pop("prediction") == before["classification"]).mean() > 0.95
    assert after.keys() == before.keys() and all(np.array_equal(after[name], before[name]) for name in before)
    if suffix == ".ply":
        data = plyfile.PlyData.read("out" / source)
        assert data.comments == ["a survey"] and data["face"][0][0].tolist() == [0, 1, 2]
    if suffix in (".las", ".laz"):
        assert laspy.read("out" / source).header.are_points_compressed == (suffix == ".laz")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_unlabelled_file_is_coloured_and_predicted_again(run, suffix):
    columns = scan(seed=9)
    del columns["classification"]
    assert predict(run, write_scan(Path(f"a{suffix}"), columns)) == 0
    Path("out").rename("first")
    assert predict(run, f"first/a{suffix}", "--color") == 0
    first, second = read_scan(Path(f"first/a{suffix}")), read_scan(Path(f"out/a{suffix}"))
    assert np.array_equal(first["prediction"], second["prediction"])
    red = second["color"][:, 0] if "color" in second else second["red"].astype(np.uint8)
    assert np.array_equal(red, class_colors((second["prediction"] == 6).astype(int))[:, 0])


def test_validation_s_transforms_serve_a_run_without_test_data(run):
    source = write_scan(Path("a.npz"), scan(seed=9))
    assert predict(run, source) == 0
    expected = read_scan("out" / source)["prediction"]
    assert predict(run / "model/model_last.pth", source, "--options", "data.test=None") == 0
    assert np.array_equal(read_scan("out" / source)["prediction"], expected)


def test_mistakes_are_named_and_lose_nothing(run, capsys):
    columns = scan()
    columns["echo"] = columns.pop("intensity")
    source = write_scan(Path("out/a.ply"), columns)
    other, stored = write_scan(Path("a.ply"), columns), source.read_bytes()
    for words, message in (
        ([run, source], "would replace"),
        ([run, source, other], "Several files are named"),
        ([run, "b.ply"], "is not a file"),
        (["out", other], "is not a run's folder"),
        ([run, other], "blue, classification, echo"),
        ([run, run / "config.py"], "Those end in .ply"),
    ):
        assert predict(*words) == 2 and message in capsys.readouterr().err
    assert source.read_bytes() == stored and predict(run, other, "--fields", "strength=echo") == 0
