from pathlib import Path

import numpy as np
from PIL import Image

from pimm.cli import main
from pimm.tasks.points.drawing import draw_cloud
from tests.support import assert_same, hooks, run_ranks, train
from tests.tasks.points.clouds import segmentation, write_clouds


def drawn(folder):
    drawing = dict(type="DrawClouds", count=3, size=64)
    return train(folder, **segmentation(Path("data"), hooks=hooks(drawing)))


def test_it_draws_labels_beside_predictions_and_leaves_the_run_alone():
    write_clouds(Path("data"))
    assert_same(drawn("run"), train("plain", **segmentation(Path("data"))))
    assert [file.stem for file in sorted(Path("run/samples").iterdir())] == [f"step_{n:08d}_val_clouds" for n in (2, 4)]
    picture = np.array(Image.open("run/samples/step_00000004_val_clouds.png"))
    labels, prediction, errors = np.hsplit(picture[:, : 3 * 64], 3)
    assert not np.array_equal(labels, prediction) and (errors[..., 0] > 2 * errors[..., 2].astype(int)).any()
    assert np.array_equal((labels == 255).all(axis=2), (prediction == 255).all(axis=2))
    assert main(["report", "run", "--output", "report.html"]) == 0 and "val_clouds" in Path("report.html").read_text()


def on_ranks():
    drawn("ranks")


def test_two_ranks_draw_the_same_picture():
    write_clouds(Path("data"))
    run_ranks(2, on_ranks)
    drawn("run")
    assert np.array_equal(*(Image.open(f"{run}/samples/step_00000004_val_clouds.png") for run in ("run", "ranks")))


def test_the_nearer_point_hides_the_farther():
    towards_the_eye = np.array([-0.287, -0.497, 0.819])
    coord = np.array([towards_the_eye, -towards_the_eye, [5, 0, 0], [-5, 0, 0]])
    picture = draw_cloud(coord, np.array([[200, 0, 0], [0, 200, 0], [0, 0, 200], [0, 0, 200]]), 32)
    assert picture[16, 16, 0] > 100 and picture[16, 16, 1] == 0
