"""Our models and losses against Pointcept's own, in training mode and with their gradients."""

import pytest
import torch

import pimm
from tests.tasks.points.models.test_ptv3 import TINY

PDNORM = dict(pdnorm_bn=True, pdnorm_ln=True, pdnorm_adaptive=True)


def two_clouds():
    """Both reach the same largest coordinate and fill their patches, where Pointcept's batches agree with ours."""
    torch.manual_seed(0)
    clouds = [
        torch.cat([torch.randint(24, (600, 3)) * torch.tensor([1, 1, 0]), torch.randint(24, (200, 3))]) for _ in "ab"
    ]
    clouds = [cloud.unique(dim=0) for cloud in clouds]
    voxels, offset = torch.cat(clouds), torch.tensor([len(cloud) for cloud in clouds]).cumsum(0)
    batch = dict(grid_coord=voxels, coord=voxels / 10, feat=torch.randn(len(voxels), 2), offset=offset)
    return batch | dict(segment=voxels[:, 0] % 3, condition=["S3DIS"], context=torch.randn(1, 256))


@pytest.mark.parametrize(
    "changes",
    [
        dict(type="PT-v3m1"),
        dict(type="PT-v3m1", enable_rpe=True, pre_norm=False, qk_scale=0.3, **PDNORM),
        dict(type="PT-v3m1", enc_mode=True, shuffle_orders=False),
        dict(type="PT-v3m2", layer_scale=0.5, stride=(3, 2)),
        dict(type="PT-v3m2", enc_mode=True, qkv_bias=False),
    ],
)
def test_ptv3_has_pointcept_s_loss_and_gradients(changes):
    from pointcept.models import build_model

    cfg = dict(
        type="DefaultSegmentorV2",
        num_classes=3,
        backbone_out_channels=20 if changes.get("enc_mode") else 4,
        backbone=TINY | dict(enable_flash=False, drop_path=0.0) | changes,
        criteria=[dict(type="CrossEntropyLoss")],
    )
    batch, theirs, ours = two_clouds(), build_model(cfg), pimm.MODELS.build(cfg)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.backbone.state_dict()) == list(theirs.backbone.state_dict())
    results = []
    for model in (ours, theirs):
        torch.manual_seed(1)
        loss = model(dict(batch))["loss"]
        loss.backward()
        results.append({name: p.grad for name, p in model.named_parameters() if p.grad is not None} | {"loss": loss})
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("cfg", [dict(type="FocalLoss", gamma=1.5, alpha=0.25), dict(type="DiceLoss")])
def test_losses(cfg):
    from pointcept.models.losses.builder import LOSSES

    logits, labels = torch.randn(50, 4), torch.arange(50) % 5 - 1
    torch.testing.assert_close(pimm.LOSSES.build(cfg)(logits, labels), LOSSES.build(cfg)(logits, labels))
