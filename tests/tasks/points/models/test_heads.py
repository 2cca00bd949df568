from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pimm.config import make_config
from pimm.datasets import collate_fn
from pimm.models import build_model
from pimm.models.builder import build_run_model
from pimm.utils.errors import ConfigError

BACKBONE = dict(type="VoxelPoolNet", in_channels=2, channels=8, grid_sizes=(0.5, 2.0))
CRITERIA = [dict(type="CrossEntropyLoss", weight=[0.2, 1.0, 3.0])]
HEADS = {
    "DefaultSegmentor": dict(backbone=BACKBONE | dict(num_classes=3)),
    "DefaultSegmentorV2": dict(backbone=BACKBONE, num_classes=3, backbone_out_channels=8),
    "DefaultClassifier": dict(backbone=BACKBONE, num_classes=3, backbone_embed_dim=8),
}


class Returns(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.forward = make


def clouds():
    torch.manual_seed(0)
    return [
        dict(
            coord=torch.randn(size, 3),
            feat=torch.randn(size, 2),
            segment=torch.randint(-1, 3, (size,)),
            category=torch.tensor([size % 3]),
            offset=torch.tensor([size]),
        )
        for size in (30, 1, 71)
    ]


@pytest.mark.parametrize("kind", HEADS)
def test_losses_weighted_by_their_counts_add_up_to_the_whole_batchs(kind):
    samples = clouds()
    model = build_model(dict(type=kind, criteria=CRITERIA, **HEADS[kind])).eval()
    whole, parts = model(collate_fn(samples)), [model(collate_fn([sample])) for sample in samples]
    joined = sum(part["loss"] * part["loss_count"] for part in parts) / whole["loss_count"]
    torch.testing.assert_close(joined, whole["loss"])
    logits = "cls_logits" if kind == "DefaultClassifier" else "seg_logits"
    torch.testing.assert_close(torch.cat([part[logits] for part in parts]), whole[logits])
    unlabelled = {key: value for key, value in collate_fn(samples).items() if key not in ("segment", "category")}
    assert set(model(unlabelled)) == {logits}
    assert set(model.train()(collate_fn(samples))) == {"loss", "loss_count"}


def test_a_backbone_may_return_an_object_with_coarser_levels():
    batch = collate_fn(clouds())
    inverse = torch.arange(102) % 2
    coarse = SimpleNamespace(feat=torch.tensor([[1.0], [2.0]]), pooling_parent=batch, pooling_inverse=inverse)
    head = dict(type="DefaultSegmentorV2", backbone=Returns(lambda batch: coarse), num_classes=0)
    logits = build_model(head | dict(backbone_out_channels=3))(batch)["seg_logits"]
    assert torch.equal(logits, torch.cat([batch["feat"], 1.0 + inverse[:, None]], dim=1))
    with pytest.raises(ConfigError, match="backbone_out_channels=5, but the backbone gives 3"):
        build_model(head | dict(backbone_out_channels=5))(batch)


def test_the_classifier_takes_each_clouds_mean():
    samples = clouds()
    backbone = Returns(lambda batch: batch)
    model = build_model(dict(type="DefaultClassifier", backbone=backbone, backbone_embed_dim=2)).eval()
    means = torch.stack([sample["feat"].mean(dim=0) for sample in samples])
    torch.testing.assert_close(model(collate_fn(samples))["cls_logits"], model.cls_head(means))


def test_a_frozen_backbone_gets_no_gradient():
    model = build_model(
        dict(type="DefaultSegmentorV2", freeze_backbone=True, criteria=CRITERIA, **HEADS["DefaultSegmentorV2"])
    )
    model(collate_fn(clouds()))["loss"].backward()
    assert {name for name, p in model.named_parameters() if p.grad is not None} == {"seg_head.weight", "seg_head.bias"}


def test_the_run_s_ignored_label_reaches_the_losses():
    def bound(ignored, **changes):
        criteria = [dict(type="CrossEntropyLoss", **changes), dict(type="LovaszLoss")]
        model = dict(type="DefaultSegmentor", backbone=dict(type=Logits), criteria=criteria)
        return build_run_model(make_config(dict(model=model, data=dict(ignore_index=ignored))))

    logits = torch.randn(6, 3)
    labels = torch.tensor([0, 1, 2, 0, 1, 0])
    outputs = bound(0)(dict(feat=logits, segment=labels))
    assert outputs["loss_count"] == 3
    assert outputs["loss"] == bound(-1)(dict(feat=logits, segment=labels.where(labels > 0, -1)))["loss"]
    with pytest.raises(ConfigError, match="ignore_index=255, and data.ignore_index is 0"):
        bound(0, ignore_index=255)


class Logits(torch.nn.Module):
    def forward(self, batch):
        return batch["feat"]
