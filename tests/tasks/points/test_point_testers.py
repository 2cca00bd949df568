"""What the testers do for the benchmarks, tiled scans, the Panda recipe and runs that Pointcept made."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from pimm.cli import main
from pimm.engines.test import build_tester
from tests.support import config, rows, train
from tests.tasks.points.clouds import Pointwise, predict, read_clouds, segmentation, write_clouds, write_events
from tests.tasks.points.scans import write_scan


def run_tester(model, /, **changes):
    return build_tester(config("out", **changes), model).test()


@pytest.fixture
def model():
    from pimm.models import build_model

    write_clouds(Path("data"))
    torch.manual_seed(0)
    return build_model(dict(type="DefaultSegmentor", backbone=dict(type=Pointwise)))


def test_the_benchmarks_get_their_submission_files(model):
    expected = predict(model.state_dict(), read_clouds(Path("data"), "test")["scene1"][0])
    run_tester(model, **segmentation(Path("data"), test=dict(type="ScanNetDataset")))
    assert np.array_equal(np.loadtxt("out/result/submit/scene1.txt"), expected + 1)
    figures = run_tester(model, **segmentation(Path("data"), test=dict(type="ScanNetPPDataset")))
    ranked = np.loadtxt("out/result/submit/scene1.txt", delimiter=",")
    assert np.array_equal(ranked[:, 0], expected) and (np.sort(ranked) == [0, 1, 2]).all()
    assert np.array_equal(ranked, np.load("out/result/scene1_pred.npy"))
    assert run_tester(model, **segmentation(Path("data"), test=dict(type="S3DISDataset"))) == figures
    counts = torch.load("out/result/test.pth", weights_only=False)
    assert (counts["intersection"] / counts["union"]).mean() == pytest.approx(figures["mIoU"])


def test_the_tiles_of_a_scan_give_one_prediction(model):
    coord, labels = read_clouds(Path("data"), "test")["scene2"]
    write_scan(Path("scans/test/a.npz"), dict(coord=coord, label=labels))
    run_tester(model, **segmentation(Path("scans"), test=dict(type="PointCloudFiles", tile_points=20)))
    assert [file.name for file in Path("out/result").glob("*.npy")] == ["a_pred.npy"]
    assert np.array_equal(np.load("out/result/a_pred.npy"), predict(model.state_dict(), coord))


class Voter(torch.nn.Module):
    """Votes for class 1 as strongly as the cloud lies to the right."""

    def forward(self, batch):
        x = torch.stack([cloud[:, 0].mean() for cloud in batch["coord"].tensor_split(batch["offset"][:-1])])
        return {"cls_logits": torch.stack([-x, x], dim=1)}


def test_voting_sums_the_views_and_reports_the_best_repeat(caplog):
    for name, x in (("left", -1), ("right", 1)):
        Path("shapes", name).mkdir(parents=True)
        np.savetxt(f"shapes/{name}/{name}_1.txt", [[x, 0, 0, 0, 0, 1]], delimiter=",")
    Path("shapes/modelnet40_test.txt").write_text("left_1\nright_1\n")
    post = [dict(type="ToTensor"), dict(type="Collect", keys="coord")]
    source = dict(
        type="ModelNetDataset", data_root="shapes", split="test", class_names=["left", "right"], test_mode=True
    )

    def vote(views, repeats):
        data = dict(
            num_classes=2, train=source, test=source | dict(test_cfg=dict(aug_transform=views, post_transform=post))
        )
        return run_tester(Voter(), data=data, test=dict(type="ClsVotingTester", num_repeat=repeats))["allAcc"]

    flipped = [dict(type="RandomFlip", p=1)]
    assert (vote([flipped, [], []], 1), vote([[], flipped, flipped], 1)) == (1, 0)
    caplog.clear()
    assert vote([[dict(type="RandomFlip")]], 12) == 1 and np.load("out/result/category_pred.npy").tolist() == [0, 1]
    assert "allAcc: 0.5000" in caplog.text


def test_the_panda_recipe_trains_validates_and_tests():
    write_events(Path("events"), "v1")
    small = dict(enc_channels=(4,) * 5, enc_num_head=(1,) * 5, dec_channels=(4,) * 4, dec_num_head=(1,) * 4)
    options = [f"model.backbone.{key}={value}" for key, value in small.items()] + ["model.backbone_out_channels=4"]
    options += [f"+data.{split}.min_points=1" for split in ("train", "val", "test")]
    options += ["data_root=events", "revision=v1", "epoch=1", "batch_size=2", "validate_every=2", "num_worker=0"]
    options += ["hooks.CheckpointSaver.evaluator_every_n_steps=1", "enable_amp=False", "matmul_precision=None"]
    assert main(["train", "--config-file", "panda/semseg", "--options", "save_path=run", *options]) == 0
    last = rows("run")[-1]
    assert {"val/mIoU", "val/cls_2-michel IoU", "test/mIoU"} <= set(last) and Path("run/model/step_1.pth").exists()
    assert main(["test", "--config-file", "run/config.py", "--options", "batch_size_test=3"]) == 0
    assert json.loads(Path("run/result/metrics.json").read_text())["mIoU"] == pytest.approx(last["test/mIoU"])
    assert not list(Path("run/result").glob("*.npy"))


def test_a_run_of_pointcept_s_is_tested_on_its_best_weights(model):
    train("ours", **segmentation(Path("data")))
    Path("theirs/model").mkdir(parents=True)
    shutil.copy("ours/config.py", "theirs")
    with open("theirs/config.py", "a") as file:
        file.write("save_path = 'theirs'\nweight = 'pretrained.pth'\n")
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save(dict(epoch=3, state_dict=state, best_metric_value=np.float64(0.5)), "theirs/model/model_best.pth")
    shutil.copy("ours/model/model_last.pth", "theirs/model")
    assert main(["test", "--config-file", "theirs/config.py"]) == 0
    expected = predict(model.state_dict(), read_clouds(Path("data"), "test")["scene1"][0])
    assert np.array_equal(np.load("theirs/result/scene1_pred.npy"), expected)
