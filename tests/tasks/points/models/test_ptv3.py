"""tests/data/ptv3m?.npz hold the logits that Pointcept (commit d74c646) computed for small random models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pimm.models import build_model
from pimm.tasks.points.models.curves import CURVES, encode
from pimm.tasks.points.models.level import Level, measure
from pimm.tasks.points.models.point import Point, PointSequential, batch2offset, offset2batch
from pimm.tasks.points.models.sparse_conv import ConvolveByGather, ConvolveByTap, SubmanifoldConv3d, find_neighbours
from pimm.utils.errors import ConfigError

VERSIONS = ["PT-v3m1", "PT-v3m2"]
TINY = dict(
    in_channels=2,
    order=CURVES,
    stride=(2, 4),
    enc_depths=(2, 1, 3),
    enc_channels=(4, 8, 8),
    enc_num_head=(1, 2, 2),
    enc_patch_size=(8, 8, 8),
    dec_depths=(2, 1),
    dec_channels=(4, 8),
    dec_num_head=(1, 2),
    dec_patch_size=(8, 8),
)


def cloud(size, extent):
    voxels = torch.randint(extent, (size, 3))
    return dict(grid_coord=voxels, coord=voxels / 10, feat=torch.randn(size, 2).double(), offset=torch.tensor([size]))


def joined(*clouds):
    batch = {key: torch.cat([one[key] for one in clouds]) for key in clouds[0]}
    return batch | {"offset": batch["offset"].cumsum(0)}


def tiny(version, **changes):
    torch.manual_seed(0)
    model = build_model(dict(TINY, type=version, **changes)).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


@pytest.mark.parametrize("name", ["ptv3m1", "ptv3m2"])
def test_it_gives_pointcept_s_logits(name):
    stored = np.load(Path(__file__).parents[3] / "data" / f"{name}.npz")
    weights, inputs = (
        {key.removeprefix(prefix): torch.from_numpy(stored[key]) for key in stored if key.startswith(prefix)}
        for prefix in ("weight/", "input/")
    )
    model = build_model(json.loads(str(stored["config"]))).eval()
    model.load_state_dict(weights)
    assert [f"backbone.{key}" for key in model.backbone.state_dict()] == [key for key in weights if "backbone" in key]
    assert np.abs(model(inputs)["seg_logits"].detach().numpy() - stored["output/seg_logits"]).max() < 2e-4


@pytest.mark.parametrize(("version", "entries", "size"), [("PT-v3m1", 486, 46_166_272), ("PT-v3m2", 448, 46_142_496)])
def test_the_defaults_are_pointcept_s(version, entries, size):
    with torch.device("meta"):
        model = build_model(dict(type=version))
    assert (len(model.state_dict()), sum(p.numel() for p in model.parameters())) == (entries, size)
    rates = [block.drop_path for stage in model.dec.values() for block in (stage.block0, stage.block1)]
    assert rates == pytest.approx(np.linspace(0.3, 0, 8))


def test_the_curves_are_pointcept_s():
    for point, depth, codes in (
        ((1, 0, 0), 1, [4, 2, 7, 3]),
        ((1, 2, 3), 2, [29, 43, 22, 50]),
        ((1, 2, 3), 3, [29, 43, 48, 38]),
        ((300, 17, 129), 9, [69347587, 35734661, 124843892, 53131088]),
    ):
        assert [encode(torch.tensor([point]), curve, 12, torch.tensor([depth])).item() for curve in CURVES] == codes


def test_a_short_patch_borrows_and_a_small_cloud_is_masked():
    voxels = F.pad(torch.tensor([0, 1, 2, 0, 1, 2, 3, 4, 5])[:, None], (2, 0))
    point = Point(grid_coord=voxels, offset=torch.tensor([3, 9]))
    points, slots, mask = Level(point, ["z"], measure(point, [], along_curves=False)).patches(0, 4)
    assert [row[kept].tolist() for row, kept in zip(points, mask[:, 0, 0], strict=True)] == [
        [0, 1, 2],
        [3, 4, 5, 6],
        [5, 6, 7, 8],
    ]
    assert slots.tolist() == [0, 1, 2, 4, 5, 6, 7, 10, 11]


@pytest.mark.parametrize("kernel", [3, 5])
def test_the_convolution_and_its_gradients_are_conv3d_s(kernel):
    torch.manual_seed(0)
    batch, *axes = (torch.rand(2, 8, 8, 8) < 0.3).nonzero()[torch.randperm(250)].T
    conv, features = SubmanifoldConv3d(3, 4, kernel).double(), torch.randn(250, 3).double().requires_grad_()
    ours = conv(features, find_neighbours(torch.stack(axes, 1), batch, 8, kernel, has_shared_voxels=False))
    dense = features.new_zeros(2, 8, 8, 8, 3).index_put((batch, *axes), features).movedim(-1, 1)
    theirs = F.conv3d(dense, conv.weight.movedim(-1, 1), conv.bias, padding="same").movedim(1, -1)[(batch, *axes)]
    torch.testing.assert_close(ours, theirs)
    inputs = features, conv.weight, conv.bias
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), inputs) for output in (ours, theirs)))


@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("trained", [("features", "weight"), ("features",), ("weight",)])
def test_the_device_s_kernel_equals_the_cpu_s(kernel, shared, trained, monkeypatch):
    monkeypatch.setattr("pimm.tasks.points.models.sparse_conv._GATHERED_NUMBERS", 4000)  # Several chunks.
    torch.manual_seed(0)
    cells = torch.randint(2 * 6**3, (150,)) if shared else torch.randperm(2 * 6**3)[:150]
    batch, *axes = torch.unravel_index(cells, (2, 6, 6, 6))
    neighbours = find_neighbours(torch.stack(axes, 1), batch, 6, kernel, shared)
    values = dict(features=torch.randn(150, 3).double(), weight=torch.randn(4, kernel**3, 3).double())
    inputs = [values[name].requires_grad_() for name in trained]
    results = []
    for function in (ConvolveByTap, ConvolveByGather):
        output = function.apply(*values.values(), neighbours)
        assert [tensor.shape for tensor in output.grad_fn.saved_tensors] == [value.shape for value in values.values()]
        results.append((output, *torch.autograd.grad(output.sin().sum(), inputs)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("curve", ["hilbert", "hilbert-trans"])
@pytest.mark.parametrize("depth", [1, 2, 4, 5])
def test_a_hilbert_curve_visits_each_voxel_from_a_neighbour(curve, depth):
    voxels = torch.cartesian_prod(*[torch.arange(2**depth)] * 3)
    places = encode(voxels, curve, depth)
    assert torch.equal(places.sort().values, torch.arange(len(voxels)))
    assert (voxels[places.argsort()].diff(dim=0).abs().sum(dim=1) == 1).all()


def test_neighbours_read_the_first_point_of_a_shared_voxel():
    voxels = torch.tensor([[0, 0, 1], [0, 0, 0], [0, 0, 1], [0, 0, 2]])
    taps = find_neighbours(voxels, torch.zeros(4, dtype=torch.long), 4, 3).taps
    pairs = {tap.number: list(zip(tap.targets.tolist(), tap.sources.tolist(), strict=True)) for tap in taps}
    assert pairs == {12: [(0, 1), (2, 1), (3, 0)], 14: [(0, 3), (1, 0), (2, 3)]}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("changes", [{}, dict(enable_rpe=True, pre_norm=False, upcast_softmax=True)])
def test_a_cloud_gets_the_same_result_in_any_batch(version, changes):
    model = tiny(version, **changes)
    clouds = [cloud(70, 6), cloud(3, 2), cloud(40, 40), cloud(1, 1), cloud(20, 15)]
    torch.testing.assert_close(model(joined(*clouds)).feat, torch.cat([model(one).feat for one in clouds]))


@pytest.mark.parametrize("version", VERSIONS)
def test_gradients_match_finite_differences(version):
    model, batch = tiny(version, enable_rpe=True).train(), joined(cloud(40, 9), cloud(5, 20))
    weights = dict(model.named_parameters())

    def run(feat, *values):
        torch.manual_seed(1)
        return torch.func.functional_call(model, dict(zip(weights, values, strict=True)), batch | {"feat": feat}).feat

    inputs = [batch["feat"].requires_grad_(), *weights.values()]
    steps, probe = [1e-7 * torch.randn_like(value) for value in inputs], torch.randn(45, 4)
    gradients = torch.autograd.grad((run(*inputs) * probe).sum(), inputs)
    ahead, behind = (run(*(v + sign * s for v, s in zip(inputs, steps, strict=True))) for sign in (1, -1))
    expected = sum((gradient * step).sum() for gradient, step in zip(gradients, steps, strict=True))
    assert ((ahead - behind) * probe).sum().item() / 2 == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("version", VERSIONS)
def test_only_training_shuffles(version):
    model, batch = tiny(version, drop_path=0.0), cloud(80, 12)
    before = torch.get_rng_state()
    assert torch.equal(model(batch).feat, model(batch).feat) and torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(model.train()(batch).feat, model(batch).feat)


@pytest.mark.parametrize("version", VERSIONS)
def test_it_trains_under_autocast(version):
    model, batch = tiny(version).float().train(), joined(cloud(60, 9), cloud(5, 9))
    with torch.autocast("cpu", torch.bfloat16):
        model(batch | {"feat": batch["feat"].float()}).feat.float().square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("version", VERSIONS)
def test_an_encoder_serves_both_heads(version):
    backbone, batch = dict(TINY, type=version, enc_mode=True), joined(cloud(50, 30), cloud(40, 30))
    segmentor = build_model(dict(type="DefaultSegmentorV2", num_classes=3, backbone_out_channels=20, backbone=backbone))
    classifier = build_model(dict(type="DefaultClassifier", num_classes=3, backbone_embed_dim=8, backbone=backbone))
    assert segmentor.double()(batch)["seg_logits"].shape == (90, 3)
    assert classifier.double()(batch)["cls_logits"].shape == (2, 3)


def test_each_condition_has_its_own_norms():
    model = tiny("PT-v3m1", pdnorm_bn=True, pdnorm_ln=True, pdnorm_adaptive=True, pdnorm_conditions=("a", "b"))
    model(cloud(30, 9) | dict(condition=["b"], context=torch.randn(1, 256).double())).feat.sum().backward()
    unused = [name for name, parameter in model.named_parameters() if parameter.grad is None]
    assert "enc.enc0.block0.norm1.0.norm.0.weight" in unused and all(name.split(".")[-2] == "0" for name in unused)
    assert "embedding.stem.norm.modulation.1.weight" in model.state_dict()


def test_a_traceable_decoder_links_to_its_coarser_levels():
    result = tiny("PT-v3m2", traceable=True, stride=(3, 2))(cloud(50, 30))
    coarse = result.unpooling_parent
    assert torch.equal(coarse.grid_coord[coarse.pooling_inverse], result.grid_coord // 3)
    assert torch.equal(coarse.idx_ptr.diff(), coarse.pooling_inverse.bincount()) and "pooling_parent" not in coarse


def test_voxels_come_from_grid_size_cloud_by_cloud():
    coord = torch.tensor([[0.0, 0, 0], [1.1, 0, 0], [50, 50, 50], [50, 50.6, 50]])
    point = Point(coord=coord, offset=torch.tensor([2, 4]), grid_size=torch.tensor([0.5, 0.5]))
    assert point.voxels().tolist() == [[0, 0, 0], [2, 0, 0], [0, 0, 0], [0, 1, 0]]


def test_the_helpers_are_where_pointcept_has_them():
    from pimm.models.utils.structure import Point as Theirs

    assert batch2offset(offset2batch(torch.tensor([2, 2, 5]))).tolist() == [2, 2, 5]
    point = Theirs(grid_coord=torch.tensor([[5, 3, 6]] * 3), feat=-torch.ones(3, 1), batch=torch.arange(3))
    point.serialization(["z"])
    assert point.serialized_code[0, 2] == 1374 and PointSequential(act=torch.nn.ReLU())(point).feat.sum() == 0


@pytest.mark.parametrize(
    ("changes", "batch", "message"),
    [
        (dict(stride=(2, 3)), {}, "powers of two"),
        (dict(dec_depths=(1,)), {}, "dec_depths=.* must have 2 entries"),
        (dict(enc_num_head=(3, 2, 2)), {}, "must divide enc_channels"),
        (dict(order="zz"), {}, "hilbert-trans"),
        (dict(in_channels=3), {}, "feat_keys give 2"),
        ({}, dict(grid_coord=torch.tensor([[0, -2, 0]])), "holds -2"),
        ({}, dict(grid_coord=torch.tensor([[0, 70000, 0]])), "70,001 voxels across"),
    ],
)
def test_mistakes_are_named(changes, batch, message):
    with pytest.raises((ConfigError, ValueError), match=message):
        tiny("PT-v3m1", **changes)(cloud(1, 1) | batch)
