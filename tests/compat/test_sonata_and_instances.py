"""Sonata, PointGroup and average precision beside Pointcept's. pimm's backbone runs under both."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import instances, sonata
from pimm.datasets import collate_fn
from pimm.models import build_model
from pimm.tasks.points.instances.precision import match_cloud, mean_precision, precision_by_class
from pimm.tasks.points.instances.scoring import proposals_of
from tests.tasks.points.models.test_ptv3 import TINY, cloud
from tests.tasks.points.models.test_sonata import BACKBONE, MODEL, Views


def assert_same_losses_and_gradients(ours, theirs, batch, names):
    theirs.load_state_dict(ours.state_dict())
    results = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        outputs = model(dict(batch))
        outputs["loss"].backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
        results.append(({name: outputs[name] for name in ("loss", *names)}, gradients))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", ["Sonata-v1m1", "Sonata-v1m2"])
def test_sonata_with_a_fixed_mask(kind, monkeypatch):
    config = dict(MODEL, type=kind, mask_jitter=None, backbone=dict(BACKBONE, order="z"))
    np.random.seed(0)
    torch.manual_seed(0)
    batch = collate_fn([Views()[index] for index in range(3)])
    # A voxel's mean of two points is equally near to both, and either search may take either.
    batch["global_origin_coord"] += 1e-3 * torch.randn_like(batch["global_origin_coord"])
    batch["local_origin_coord"] += 1e-3 * torch.randn_like(batch["local_origin_coord"])
    mask = batch["global_coord"][:, 2] > 0.6
    ours, theirs = build_model(config), sonata.pointcept_s_model(config)
    for parameter in ours.parameters():
        if parameter.shape != (12, 1):
            torch.nn.init.normal_(parameter, std=0.3)
    monkeypatch.setattr("pimm.tasks.points.models.sonata.model.mask_cubes", lambda *arguments: mask)
    theirs.generate_mask = lambda coord, offset: (mask, None)
    assert_same_losses_and_gradients(ours, theirs, batch, ours.terms)


def test_point_group_s_losses():
    config = dict(instances.MODEL, backbone=dict(TINY, type="PT-v3m2"), backbone_out_channels=4)
    batch = instances.labelled(cloud(200, 12))
    batch |= dict(feat=batch["feat"].float(), instance=batch["instance"] - 1)
    ours, theirs = build_model(dict(config, type="PG-v1m2")), instances.pointcept_s_model(config)
    assert_same_losses_and_gradients(ours, theirs, batch, ["seg_loss", "bias_l1_loss", "bias_cosine_loss"])


@pytest.mark.parametrize("seed", range(12))
def test_average_precision(seed):
    from pointcept.engines.hooks.evaluator import InsSegEvaluator

    rng = np.random.default_rng(seed)
    theirs = InsSegEvaluator(segment_ignore_index=(-1, 0))
    theirs.trainer = SimpleNamespace(cfg=SimpleNamespace(data=SimpleNamespace(num_classes=4, names=list("abcd"))))
    theirs.before_train()
    scenes, matches = [], []
    for _ in range(3):
        sizes = rng.integers(50, 400, 12)
        classes = rng.integers(-1, 4, 12)
        segment, instance = np.repeat(classes, sizes), np.repeat(np.where(classes > 0, np.arange(12), -1), sizes)
        sought = rng.integers(12, size=20)
        ends = sizes.cumsum()[sought, None] + rng.integers(-70, 70, (20, 1))
        starts = (sizes.cumsum() - sizes)[sought, None] + rng.integers(-70, 70, (20, 1))
        points = np.arange(len(segment))
        outputs = dict(
            pred_masks=torch.from_numpy((starts <= points) & (points < ends)).int(),
            pred_classes=torch.from_numpy(np.where(rng.random(20) < 0.8, classes[sought].clip(min=0), 2)),
            pred_scores=torch.from_numpy(rng.random(20).round(1)),
        )
        matches += match_cloud(proposals_of(outputs), segment, instance, (-1, 0), -1, 100)
        true, predicted = theirs.associate_instances(outputs, torch.from_numpy(segment), torch.from_numpy(instance))
        scenes.append(dict(gt=true, pred=predicted))
    expected = theirs.evaluate_matches(scenes)
    result = mean_precision(precision_by_class(matches))
    assert list(result.values()) == pytest.approx([expected[key] for key in ("all_ap", "all_ap_50%", "all_ap_25%")])
