"""Pointcept's own hooks, testers, datasets and models in a pimm run."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import pimm
from pimm.cli import main
from pimm.config import load_config
from pimm.config.config import plain
from tests.support import assert_same, hooks, rows, train, train_until
from tests.tasks.points.clouds import collect, write_clouds
from tests.tasks.points.models.test_ptv3 import TINY


class KnowsInstances(torch.nn.Linear):
    """Finds every instance but the last."""

    def __init__(self):
        super().__init__(3, 1)

    def forward(self, batch):
        loss = super().forward(batch["feat"]).square().mean()
        masks = torch.stack([batch["instance"] == number for number in batch["instance"].unique()[:-1]])
        classes = batch["segment"][masks.int().argmax(dim=1)]
        return dict(loss=loss) | (
            {}
            if self.training
            else dict(pred_masks=masks.int(), pred_classes=classes, pred_scores=torch.ones(len(masks)))
        )


def test_instances_are_validated_and_tested():
    for folder in (Path("data", split, "scene") for split in ("train", "val")):
        folder.mkdir(parents=True)
        labels = np.arange(400) // 200
        for part, values in dict(
            coord=np.random.rand(400, 3),
            color=np.ones((400, 3)),
            normal=np.ones((400, 3)),
            segment20=labels,
            instance=labels,
        ).items():
            np.save(folder / f"{part}.npy", values)
    transform = [dict(type="InstanceParser", segment_ignore_index=(-1,)), *collect("segment", "instance", "name")]
    source = dict(type="ScanNetDataset", data_root="data", split="val", transform=transform)
    trainer = train(
        "run",
        custom_imports=dict(imports=["pimm.compat.pointcept"]),
        batch_size=1,
        model=dict(type=KnowsInstances),
        data=dict(num_classes=2, names=["bed", "sofa"], train=dict(source, split="train"), val=source, test=source),
        hooks=hooks(dict(type="InsSegEvaluator"), dict(type="PreciseEvaluator")),
        test=dict(type="InsSegTester", segment_ignore_index=(-1,), instance_ignore_index=-1),
    )
    last = rows("run")[-1]
    assert last["val/AP50"] == last["test/AP50"] == trainer.best_metric_value == 0.5
    assert Path("run/train.log").read_text().count("Val result: mAP/AP50/AP25") == 3
    Path("run/result/metrics.json").unlink()
    assert main(["test", "--config-file", "run/config.py"]) == 0
    assert json.loads(Path("run/result/metrics.json").read_text())["mAP"] == 0.5


def test_an_adopted_dataset_finds_our_transforms(monkeypatch):
    class Marked:
        def __call__(self, sample):
            return sample | {"mark": 7}

    monkeypatch.setitem(pimm.TRANSFORMS._module_dict, "Marked", Marked)
    write_clouds(Path("data"))
    transform = [dict(type="RandomColorDrop", p=1), dict(type="Marked"), dict(type="PositiveShift")]
    from pointcept.datasets import build_dataset

    sample = build_dataset(dict(type="DefaultDataset", data_root="data", transform=transform))[0]
    assert sample["mark"] == 7 and not sample["color"].any() and not sample["coord"].min(axis=0).any()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_sonata_resumes_in_mid_round(pointcept):
    for folder in (write_clouds(Path("data"), train=6) / "train").iterdir():
        np.save(folder / "normal.npy", np.load(folder / "coord.npy"))
    cfg = plain(load_config(pointcept / "configs/sonata/pretrain-sonata-v1m1-0-base.py"))
    model = cfg["model"] | dict(
        head_in_channels=20, head_hidden_channels=8, head_embed_channels=4, head_num_prototypes=6
    )
    model["backbone"] |= TINY | dict(in_channels=9, enable_flash=False, stride=(2, 2))
    source = cfg["data"]["train"]["datasets"][0] | dict(type="DefaultDataset", data_root="data", split="train")
    changes = dict(model=model, data=dict(train=source), batch_size=2, scheduler=dict(type="CosineAnnealingLR"))
    changes["hooks"] = hooks(dict(type="ModelHook"))
    train_until(4, "stopped", **changes)
    resumed, straight = train("stopped", resume=True, **changes), train("straight", **changes)
    assert resumed.module.momentum_scheduler.iter == straight.module.momentum_scheduler.iter == 6
    assert_same(resumed, straight)
