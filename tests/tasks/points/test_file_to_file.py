"""The pre-training and instances starters, from raw scans to classified ones."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import pimm
from pimm.checkpoint.weights import read_weights
from pimm.cli import main
from pimm.config import load_config
from pimm.engines.train import Trainer
from tests.support import ROOT, assert_same, rows
from tests.tasks.points.clouds import write_events
from tests.tasks.points.scans import forest, read_scan, scan, stacked, without, write_scan


def train(task, *options):
    if not Path(task).exists():
        assert main(["init", task, "--task", task]) == 0
    return main(["train", f"{task}/config.py", "--options", *options])


def test_raw_scans_go_through_pre_training_to_a_fine_tuned_segmentation():
    write_scan(Path("raw/a.ply"), without(scan(1500), "classification"))
    shallower = "model.backbone.enc_depths=(1,1,1,1)"
    assert train("pretraining", "save_path=pre", "data_root=raw", "max_iter=3", "tile_points=400", shallower) == 0
    assert list(Path("pre/samples").glob("*_val_features.png"))

    write_scan(Path("labelled/b.laz"), scan(600, seed=1))  # Sparser, so alone it would get larger voxels.
    options = ["data_root=labelled", "weight=pre", "tile_points=150"]
    assert train("segmentation", "save_path=frozen", "max_iter=1", "model.backbone.freeze_encoder=True", *options) == 0
    pretrained, frozen = (read_weights(Path(run, "model/model_last.pth")) for run in ("pre", "frozen"))
    encoder = [key for key in frozen if key.startswith(("backbone.enc", "backbone.embedding"))]
    assert len(encoder) > 50 and all(torch.equal(frozen[key], pretrained[f"student.{key}"]) for key in encoder)

    assert train("segmentation", "save_path=run", "max_iter=20", *options) == 0
    before, after = (load_config(f"{run}/config.py") for run in ("pre", "run"))
    assert (after.grid_size, after.features) == (before.grid_size, before.features)
    columns = scan(seed=9)
    assert main(["predict", "run", str(write_scan(Path("new.laz"), columns)), "--output", "out"]) == 0
    assert (read_scan(Path("out/new.laz"))["prediction"] == columns["classification"]).mean() > 0.95


def test_each_tree_of_a_larger_forest_gets_one_id():
    for split, columns in dict(train=forest(6, 6), val=forest(2, 2, seed=2)).items():
        write_scan(Path(f"plots/{split}/a.ply"), without(columns, "instance") | dict(treeID=columns["instance"]))
    options = ["data_root=plots", "fields={'instance':'treeID'}", "tile_points=500", "max_iter=80"]
    assert train("instances", "save_path=run", *options, "hooks.InsSegEvaluator.every_n_steps=80") == 0
    assert main(["test", "run"]) == 0
    assert json.loads(Path("run/result/metrics.json").read_text())["AP50"] == rows("run")[-1]["val/AP50"] > 0.8
    assert Path("run/result/instances.png").is_file()

    larger = forest(8, 7, seed=1)
    write_scan(Path("new.laz"), without(without(larger, "instance"), "classification"))
    assert main(["export", "run", "model"]) == 0
    assert main(["predict", "model", "new.laz", "--output", "out", "--preview"]) == 0
    found = read_scan(Path("out/new.laz"))["instance"]
    ids = [np.bincount(found[larger["instance"] == tree]) for tree in range(1, 57)]
    assert sorted(counts.argmax() for counts in ids) == list(range(1, 57)) and found.max() == 56
    assert sum(counts.max() for counts in ids) > 0.97 * np.count_nonzero(larger["instance"])
    assert pimm.load_predictor("model")(dict(coord=stacked(larger)))["instance"].max() == 56


def test_the_instances_starter_s_step_does_not_depend_on_the_split():
    write_scan(Path("plots/a.npz"), without(forest(4, 4), "classification"))
    assert main(["init", "project", "--task", "instances"]) == 0

    def stepped(name, **options):
        options |= dict(data_root="plots", fields=dict(segment=None), max_iter=1, tile_points=300, holdout=0)
        cfg = load_config("project/config.py", options | dict(save_path=name, scheduler=None))
        assert cfg.names == ["background", "object"]
        cfg.model.backbone = dict(type="VoxelPoolNet", in_channels=3)
        cfg.optimizer = dict(type="SGD", lr=0.1)
        trainer = Trainer(cfg)
        trainer.train()
        return trainer

    assert_same(stepped("split", batch_size=1, gradient_accumulation_steps=4), stepped("whole", batch_size=4), 1e-5)


@pytest.mark.filterwarnings("ignore:.*bfloat16")
def test_panda_s_pre_training_runs_and_is_probed():
    write_events(Path("events"), "v2")
    options = dict(data_root="events", save_path="run", max_iter=2, batch_size=2, num_worker=0, depths=(1,) * 5)
    cfg = load_config(
        ROOT / "configs/panda/pretrain.py", options | {"data.train.min_points": 1, "data.val.min_points": 1}
    )
    cfg.model.backbone.update(enc_channels=(4,) * 5, enc_num_head=(1,) * 5)
    cfg.model.update(head_in_channels=12, head_hidden_channels=8, head_embed_channels=4, head_num_prototypes=6)
    Trainer(cfg).train()
    last = rows("run")[-1]
    assert 0 < last["val/mF1"] <= 1 and last["val/mIoU"] <= last["val/mF1"] and "val/cls_1-track IoU" in last
