import copy

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from benchmarks.transforms import PIPELINE, plain_field, room
from pimm.datasets import transform as T
from pimm.tasks.points.transforms.points import gaussian
from pimm.utils.errors import ConfigError

# The last two need their keys, and are tested with their models.
OTHERS = {"TRANSFORMS", "select_points", "Collect", "Compose", "LogTransform", "InstanceParser", "MultiViewGenerator"}
POINT_TRANSFORMS = sorted(set(T.__all__) - OTHERS)


def cloud(size=500):
    sample = room(size)
    sample["coord"] += np.float32([1, -2, 3])
    return sample | {"segment": np.arange(size)}


def apply(kind, sample=None, seed=0, **arguments):
    np.random.seed(seed)
    if kind == "NormalizeFeatures":
        arguments.setdefault("ranges", dict(color=[[0] * 3, [255] * 3]))
    return T.Compose([dict(type=kind, **arguments)])(cloud() if sample is None else sample)


@pytest.mark.parametrize("kind", POINT_TRANSFORMS)
def test_inputs_stay_untouched_and_absent_keys_do_nothing(kind):
    sample = cloud()
    for values in sample.values():
        values.flags.writeable = False
    for seed in range(6):
        result = apply(kind, sample, seed)
        assert np.asarray(result["coord"]).dtype == np.float32
        assert np.array_equal(result["coord"], apply(kind, sample, seed)["coord"])
    assert all(np.array_equal(sample[key], values) for key, values in cloud().items())
    assert apply(kind, {"name": "x"}) == {"name": "x"}


@pytest.mark.parametrize("axis", "xyz")
@pytest.mark.parametrize("center", [None, [1, 2, 3]])
def test_rotations_agree_with_scipy(axis, center):
    sample = cloud()
    middle = center or (sample["coord"].min(axis=0) + sample["coord"].max(axis=0)) / 2
    rotation = Rotation.from_euler(axis, 0.3 * np.pi)
    for result in (
        apply("RandomRotate", angle=[0.3, 0.3], axis=axis, center=center, p=0, always_apply=True),
        apply("RandomRotateTargetAngle", angle=[0.3], axis=axis, center=center, p=1),
    ):
        np.testing.assert_allclose(result["coord"], rotation.apply(sample["coord"] - middle) + middle, atol=1e-5)
        np.testing.assert_allclose(result["normal"], rotation.apply(sample["normal"]), atol=1e-6)


def test_flips_negate_x_and_y_independently_with_the_normals():
    sample, seen = cloud(), set()
    for seed in range(20):
        result = apply("RandomFlip", seed=seed)
        signs = result["coord"][0] / sample["coord"][0]
        assert np.array_equal(result["normal"], sample["normal"] * signs)
        seen.add(tuple(signs))
    assert seen == {(1, 1, 1), (-1, 1, 1), (1, -1, 1), (-1, -1, 1)}


def test_centring_and_clipping():
    coord = cloud()["coord"]
    np.testing.assert_allclose(apply("CenterShift")["coord"], coord - [4, 0.5, 3], atol=1e-6)
    np.testing.assert_allclose(apply("CenterShift", apply_z=False)["coord"], coord - [4, 0.5, 0], atol=1e-6)
    centred = coord - coord.mean(axis=0)
    np.testing.assert_allclose(
        apply("NormalizeCoord")["coord"], centred / np.linalg.norm(centred, axis=1).max(), atol=1e-5
    )
    assert not apply("NormalizeCoord", dict(coord=np.ones((1, 3))))["coord"].any()
    clipped = apply("PointClip", point_cloud_range=(2, -1, 4, 5, 1, 5))["coord"]
    assert np.array_equal(clipped, coord.clip([2, -1, 4], [5, 1, 5]))


def test_scale_shift_and_jitter_keep_to_their_ranges():
    coord = cloud()["coord"]
    for anisotropic, distinct in ((False, 1), (True, 3)):
        factors = apply("RandomScale", scale=[2, 3], anisotropic=anisotropic)["coord"] / coord
        assert 2 <= factors.min() <= factors.max() <= 3
        assert len(np.unique(factors.round(3))) == distinct
    shift = apply("RandomShift", shift=((1, 2), (-4, -3), (0, 0)))["coord"] - coord
    assert np.ptp(shift, axis=0).max() < 1e-5 and 1 <= shift[0, 0] <= 2 and -4 <= shift[0, 1] <= -3 and not shift[0, 2]
    assert (apply("RandomJitter", sigma=0.01)["coord"] - coord).std() == pytest.approx(0.01, rel=0.1)
    assert np.abs(apply("RandomJitter", sigma=1.0, clip=0.25)["coord"] - coord).max() == pytest.approx(0.25, rel=1e-4)


def test_elastic_distortion_agrees_with_scipy():
    coord = cloud()["coord"]
    np.random.seed(0)
    assert np.random.random() < 0.95
    for spacing, magnitude in [[0.35, 0.4], [0.8, 1.6]]:
        coord = coord + magnitude * plain_field(coord, spacing, gaussian)
    result = apply("ElasticDistortion", distortion_params=[[0.35, 0.4], [0.8, 1.6]])["coord"]
    assert np.abs(result - cloud()["coord"]).mean() > 0.05
    np.testing.assert_allclose(result, coord, atol=1e-4)
    with pytest.raises(ValueError, match="units of coord"):
        apply("ElasticDistortion", dict(coord=cloud()["coord"] * 1000))


def test_colours():
    color = np.array([[50, 100, 7], [150, 110, 7], [100, 120, 7]], dtype=np.uint8)
    stretched = np.array([[0, 0, 7], [255, 127.5, 7], [127.5, 255, 7]])
    result = apply("ChromaticAutoContrast", dict(color=color), p=1, blend_factor=0.25)
    np.testing.assert_allclose(result["color"], 0.75 * color + 0.25 * stretched, atol=1e-3)
    np.testing.assert_allclose(apply("NormalizeColor", dict(color=color))["color"], color / 255, atol=1e-6)
    grey = dict(color=np.full((1000, 4), 128.0))
    moved = apply("ChromaticTranslation", grey, p=1, ratio=0.1)["color"] - 128
    assert not np.ptp(moved, axis=0).any() and 0 < np.abs(moved).max() <= 25.5 and not moved[:, 3].any()
    assert apply("ChromaticJitter", grey, p=1, std=0.02)["color"][:, :3].std() == pytest.approx(5.1, rel=0.1)
    loud = apply("ChromaticJitter", grey, p=1, std=5.0)["color"]
    assert (loud.min(), loud.max()) == (0, 255)


@pytest.mark.parametrize(
    ("kind", "arguments", "size"),
    [
        ("RandomDropout", dict(dropout_application_ratio=1), 400),
        ("RandomDropout", dict(dropout_ratio=1, dropout_application_ratio=1), 1),
        ("ShufflePoint", {}, 500),
        ("SphereCrop", dict(point_max=70), 70),
        ("SphereCrop", dict(sample_rate=0.5), 250),
    ],
)
def test_selections_take_the_same_rows_of_every_key(kind, arguments, size):
    sample = cloud() | {"weight": np.arange(500), "pose": np.eye(4)}
    sample["index_valid_keys"] = ["coord", "color", "segment", "weight"]
    result = apply(kind, sample, **arguments)
    rows = result["segment"]
    assert len(set(rows)) == len(rows) == size and not np.array_equal(rows, np.arange(size))
    assert all(np.array_equal(result[key], sample[key][rows]) for key in sample["index_valid_keys"])
    assert len(result["normal"]) == 500 and result["pose"].shape == (4, 4)


def test_sphere_crop_keeps_the_nearest_points_or_covers_all():
    coord = cloud()["coord"]
    nearest = np.argsort(np.linalg.norm(coord - coord[250], axis=1))[:40]
    assert set(apply("SphereCrop", point_max=40, mode="center")["segment"]) == set(nearest)
    for sample in (cloud(), cloud() | {"coord": np.zeros((500, 3))}):
        crops = apply("SphereCrop", sample, point_max=200, mode="all")
        assert {len(crop["coord"]) for crop in crops} == {200}
        assert set(np.concatenate([crop["segment"] for crop in crops])) == set(range(500))


def test_entries_are_converted_copied_and_collected():
    sample = dict(coord=np.ones((4, 3))[::-1], strength=np.arange(4), segment=np.arange(4, dtype=">u2"), name="a")
    result = T.Compose(
        [
            dict(type="Copy"),
            dict(type="Update", keys_dict=dict(category=3, scale=0.5, mask=np.ones(4, dtype=bool))),
            dict(type="ToTensor"),
            dict(
                type="Collect",
                keys=("origin_segment", "category", "scale", "mask", "name"),
                offset_keys_dict=dict(offset="coord", origin_offset="origin_coord"),
                feat_keys=("coord", "strength"),
            ),
        ]
    )(sample)
    assert result.pop("name") == "a"
    assert {key: (value.dtype, tuple(value.shape)) for key, value in result.items()} == {
        "origin_segment": (torch.int64, (4,)),
        "category": (torch.int64, (1,)),
        "scale": (torch.float32, (1,)),
        "mask": (torch.bool, (4,)),
        "offset": (torch.int64, (1,)),
        "origin_offset": (torch.int64, (1,)),
        "feat": (torch.float32, (4, 4)),
    }
    assert result["feat"][2].tolist() == [1, 1, 1, 2] and result["offset"] == 4


def test_the_usual_pipeline_follows_the_seed():
    def run(seed):
        np.random.seed(seed)
        return T.Compose(copy.deepcopy(PIPELINE))(cloud(3000))

    first = run(0)
    assert all(torch.equal(first[key], value) for key, value in run(0).items())
    assert not torch.equal(first["coord"][:100], run(1)["coord"][:100])
    assert first["feat"].shape == (first["offset"], 6)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (dict(type="RandomRotate", axis="w"), "axis='w'"),
        (dict(type="RandomRotate", angle=0.5), "angle=0.5"),
        (dict(type="RandomFlip", p=50), "p=50"),
        (dict(type="RandomShift", shift=[0.2, 0.2, 0.2]), "shift="),
        (dict(type="ElasticDistortion", distortion_params=[0.2, 0.4]), "distortion_params="),
        (dict(type="Collect", keys="coord", feat=("coord",)), "feat_keys"),
        (dict(type="GridSampel"), "Did you mean 'GridSample'"),
        (lambda sample: None, "returned None"),
    ],
)
def test_wrong_settings_are_named(entry, message):
    with pytest.raises(ConfigError, match=message):
        T.Compose([entry])(cloud())
