"""Sonata against its plain definition, and the same weights for any split."""

import colorsys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pimm import TRANSFORMS
from pimm.datasets import collate_fn
from pimm.datasets.transform import Compose
from pimm.models import build_model
from pimm.tasks.points.models.sonata import pairing, prototypes
from pimm.tasks.points.models.sonata.masking import gaussian_noise, mask_cubes
from pimm.tasks.points.models.sonata.schedules import WarmUp, cosine
from tests.support import assert_resumes_everywhere, assert_same, hooks, rows, run_ranks, train, weights

BACKBONE = dict(
    type="PT-v3m2",
    in_channels=3,
    stride=(2, 2),
    enc_depths=(1, 1, 1),
    enc_channels=(4, 8, 8),
    enc_num_head=(1, 2, 2),
    enc_patch_size=(8, 8, 8),
    drop_path=0.0,
    enc_mode=True,
    mask_token=True,
)
MODEL = dict(
    type="Sonata-v1m1",
    backbone=BACKBONE,
    up_cast_level=1,
    head_in_channels=16,
    head_hidden_channels=16,
    head_embed_channels=8,
    head_num_prototypes=12,
    num_local_view=2,
    mask_size_start=0.2,
    mask_jitter=0.02,
    match_max_r=0.15,
    momentum_base=0.9,
)
VIEW_KEYS = [f"{view}_{key}" for view in ("global", "local") for key in ("coord", "origin_coord", "offset")]
TRANSFORM = [
    dict(type="Copy", keys_dict=dict(coord="origin_coord")),
    dict(
        type="MultiViewGenerator",
        view_keys=("coord", "origin_coord"),
        local_view_num=2,
        global_transform=[dict(type="RandomRotate", p=1)],
        local_transform=[dict(type="RandomRotate", p=1)],
    ),
    dict(type="ToTensor"),
    dict(type="Update", keys_dict=dict(grid_size=0.1)),
    dict(
        type="Collect",
        keys=["grid_size", *VIEW_KEYS],
        offset_keys_dict={},
        global_feat_keys=["global_coord"],
        local_feat_keys=["local_coord"],
    ),
]


class Views(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return Compose(TRANSFORM)(dict(coord=np.random.default_rng(index).random((90 + 20 * index, 3), "f4")))


def plain_loss(model, batch, name):
    """With the whole table of pairs and prototypes, as the paper has it."""
    term = model.terms[name]
    student = model._encode(model.student, model._student_input(batch, term.views, model._view_seeds(batch)))
    teacher = model._encode(model.teacher, model._views_of(batch, "global", "teacher"))
    partner = {"mask_loss": student.batch, "roll_mask_loss": student.batch ^ 1, "unmask_loss": student.batch // 2 * 2}
    distances = torch.cdist(student.origin_coord.double(), teacher.origin_coord.double())
    distances, nearest = distances.masked_fill(partner[name][:, None] != teacher.batch, 9).min(dim=1)
    paired = distances < model.match_max_r

    def cosines(head, features):
        return head.prototype(head(features))

    shares = (cosines(model.teacher[term.teacher_head], teacher.feat)[nearest[paired]] / 0.04).exp()
    for _ in range(3):
        shares = shares / shares.sum(dim=0)
        shares = shares / shares.sum(dim=1, keepdim=True)
    losses = -(shares * (cosines(model.student[term.head], student.feat)[paired] / 0.1).log_softmax(1)).sum(1)
    views = len(student.offset)
    return sum(losses[student.batch[paired] == view].mean().nan_to_num() for view in range(views)) / views


@pytest.mark.parametrize("kind", ["Sonata-v1m1", "Sonata-v1m2"])
def test_the_losses_and_gradients_are_those_of_the_whole_table(kind, monkeypatch):
    monkeypatch.setitem(prototypes._CHUNK_ENTRIES, "cpu", 12 * 17)
    torch.manual_seed(0)
    np.random.seed(0)
    model = build_model(dict(MODEL, type=kind))
    for parameter in model.parameters():
        if parameter.shape != (12, 1):
            torch.nn.init.normal_(parameter, std=0.3)
    batch = collate_fn([Views()[index] for index in range(3)])
    outputs = model(batch)
    expected = {name: plain_loss(model, batch, name) for name in model.terms}
    torch.testing.assert_close({name: outputs[name] for name in expected}, expected)
    total = 0.25 * expected["mask_loss"] + 0.25 * expected["roll_mask_loss"] + 0.5 * expected["unmask_loss"]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, trained) for loss in (outputs["loss"], total)), atol=1e-4, rtol=1e-3
    )
    assert "teacher.unmask_head.prototype.parametrizations.weight.original1" in model.state_dict()


def test_the_assignment_is_sinkhorn_s():
    cosines = torch.tensor([[0.9, 0.1], [0.8, 0.3], [0.2, 0.4]])
    bias = prototypes.balance([(cosines, torch.ones(1, 3))], torch.eye(2), 0.5, lambda shares: shares)
    assert (cosines / 0.5 + bias).softmax(1)[:, 0].tolist() == pytest.approx([0.6990, 0.5603, 0.2391], abs=1e-4)


@given(st.integers(1, 200), st.sampled_from([0.02, 0.2, 3.0]), st.sampled_from([0.0, 5e6]))
def test_the_nearest_point_is_that_of_all_pairs(size, radius, origin):
    torch.manual_seed(size)
    queries, points = (torch.rand(count, 3, dtype=torch.float64) + origin for count in (size, 80))
    clouds, point_clouds = torch.randint(3, (size,)), torch.randint(2, (80,)).sort().values
    distances = (queries[:, None] - points).norm(dim=2).masked_fill(clouds[:, None] != point_clouds, 9)
    least, nearest = distances.min(dim=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pairing, "_CANDIDATES_PER_CHUNK", 500)
        found = pairing.nearest_within(queries, clouds, points, point_clouds, 3, radius)
    assert torch.equal(found, nearest.masked_fill(least >= radius, -1))


def test_each_view_is_masked_alone_and_by_whole_cubes():
    torch.manual_seed(0)
    coord, offset, seeds = torch.rand(3000, 3), torch.tensor([1000, 3000]), torch.tensor([5, 6])
    mask = mask_cubes(coord, offset, seeds, 0.25, 0.3)
    assert torch.equal(mask[1000:], mask_cubes(coord[1000:], offset[1:] - 1000, seeds[1:], 0.25, 0.3))
    assert not torch.equal(mask, mask_cubes(coord, offset, seeds + 2, 0.25, 0.3))
    cubes = ((coord[1000:] - coord[1000:].amin(0)) / 0.25).floor()
    assert [len(cubes[part].unique(dim=0)) for part in (mask[1000:], ~mask[1000:])] == [19, 45]
    noise = gaussian_noise(offset, seeds, 3000)
    assert abs(noise.mean()) < 0.04 and abs(noise.std() - 1) < 0.04
    assert torch.equal(noise[1000:], gaussian_noise(offset[1:] - 1000, seeds[1:], 2000))


def test_the_schedules():
    assert [WarmUp(1, 3, 0.3).at(step, 10) for step in range(5)] == [1, 2, 3, 3, 3]
    assert [WarmUp(1, 3, 0.1).at(step, 10) for step in range(2)] == [1, 3]
    assert [cosine(0.9, 1, step, 10) for step in (0, 5, 10)] == pytest.approx([0.9, 0.95, 1])


def settings(*extra):
    run = dict(model=MODEL, data=dict(train=dict(type=Views)), evaluate=False, batch_size=4, epoch=2)
    return run | dict(optimizer=dict(type="SGD", lr=0.01), scheduler=None, hooks=hooks(dict(type="ModelHook"), *extra))


def pretrained(folder, *extra, **changes):
    return train(folder, **settings(*extra) | changes)


def on_two_ranks():
    torch.save(weights(pretrained("ranks", batch_size=2, gradient_accumulation_steps=2)), "ranks.pt")


def test_any_split_gives_the_same_student_and_teacher():
    whole = pretrained("whole")
    assert not torch.equal(*(weights(whole)[f"{role}.mask_head.mlp.0.bias"] for role in ("student", "teacher")))
    assert weights(whole)["teacher.mask_head.mlp.0.bias"].any()
    assert_same(pretrained("accumulated", batch_size=1, gradient_accumulation_steps=4), whole, tolerance=2e-5)
    run_ranks(2, on_two_ranks)
    assert_same(torch.load("ranks.pt"), whole, tolerance=2e-5)


def test_monitors_leave_the_run_alone():
    monitors = [dict(type=kind, log_frequency=2) for kind in ("PrototypeUsageLogger", "FeatureStdMonitor")]
    straight = pretrained("straight", *monitors)
    last = rows("straight")[-1]
    assert 1 <= last["prototypes/teacher/mask_head/used_count"] <= 12 and last["feature_std/student/global_std"] > 0
    assert last["params/momentum"] == pytest.approx(cosine(0.9, 1, 3, 4))
    assert_same(pretrained("plain"), straight)


def test_a_resume_from_any_step_gives_the_same_run(tmp_path):
    assert_resumes_everywhere(tmp_path, **settings())


def test_views_are_neighbourhoods_that_keep_their_origin():
    np.random.seed(0)
    coord = np.random.default_rng(0).random((500, 3)) + (0, 5_400_000, 0)
    views = Compose(TRANSFORM[:3])(dict(coord=coord))
    sizes = [*np.diff(views["global_offset"], prepend=0) / 500, *np.diff(views["local_offset"], prepend=0) / 500]
    assert all(0.4 <= size <= 1 for size in sizes[:2]) and all(0.099 <= size <= 0.4 for size in sizes[2:])
    principal = views["global_origin_coord"][: views["global_offset"][0]]
    assert len(principal[:, 1].unique()) == len(principal)
    assert not torch.equal(views["global_origin_coord"], views["global_coord"])


def test_colour_jitter_turns_the_hue_as_colorsys_does():
    color = np.random.default_rng(0).uniform(0, 255, (50, 3))
    turned = TRANSFORMS.build(dict(type="RandomColorJitter", hue=(0.2, 0.2), p=1))(dict(color=color))["color"]
    hsv = np.array([colorsys.rgb_to_hsv(*rgb) for rgb in color]) + (0.2, 0, 0)
    assert np.allclose(turned, [colorsys.hsv_to_rgb(hue % 1, *rest) for hue, *rest in hsv])
    grey = TRANSFORMS.build(dict(type="RandomColorJitter", saturation=(0, 0), p=1))(dict(color=color))["color"]
    assert np.allclose(grey, color @ [[0.2989], [0.587], [0.114]])


def test_panda_s_transforms():
    sample = dict(coord=np.array([[0, 0, 1], [0.1, 0, 1], [4, 2, 3]], "f4"), energy=np.array([[1], [2], [5]], "f4"))
    steps = [
        dict(type="GridSample", grid_size=1, sum_keys="energy"),
        dict(type="CenterShift", axes=("z",)),
        dict(type="RandomFlip", axes=("z",), p=1),
        dict(type="MultiplicativeRandomJitter", sigma=1, clip=0.1, p=1),
    ]
    result = Compose(steps)(sample)
    assert result["coord"][:, 1:].tolist() == [[0, 1], [2, -1]]
    assert np.allclose(result["energy"][:, 0], [3, 5], rtol=0.11) and result["energy"][0, 0] != 3
