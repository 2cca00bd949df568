import numpy as np
import pytest

from pimm.datasets.transform import GridSample, SphereCrop
from pimm.utils.errors import ConfigError


def cloud(size=2000, scale=1.0):
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(size, 3))
    return dict(
        coord=(rng.normal(size=(size, 3)) * scale).astype(np.float32),
        normal=(normal / np.linalg.norm(normal, axis=1, keepdims=True)).astype(np.float32),
        segment=np.arange(size),
        name="kitchen",
    )


def voxels_of(coord, grid_size):
    cells = np.floor(coord / np.array(grid_size)).astype(np.int64)
    return cells - cells.min(axis=0)


@pytest.mark.parametrize(("grid_size", "scale"), [(0.5, 1), ([0.5, 1.0, 0.25], 1), (100.0, 1), (0.001, 1e6)])
def test_training_mode_keeps_one_point_of_every_voxel(grid_size, scale):
    sample = cloud(scale=scale)
    sample["coord"][-50:] = sample["coord"][:50]
    voxels = voxels_of(sample["coord"], grid_size)
    flags = dict(return_inverse=True, return_grid_coord=True, return_min_coord=True, return_displacement=True)
    result = GridSample(grid_size, **flags)(sample)
    assert np.array_equal(result["grid_coord"], np.unique(voxels, axis=0))
    assert np.array_equal(result["grid_coord"], voxels[result["segment"]])
    assert np.array_equal(result["grid_coord"][result["inverse"]], voxels)
    assert result["min_coord"].shape == (1, 3)
    rebuilt = result["min_coord"] + (result["grid_coord"] + 0.5 + result["displacement"]) * np.array(grid_size)
    np.testing.assert_allclose(rebuilt, result["coord"], rtol=1e-6, atol=1e-5)


def test_every_point_of_a_voxel_is_equally_likely():
    sample = dict(coord=np.array([[0.1] * 3] * 3 + [[1.1] * 3] * 4), segment=np.arange(7))
    np.random.seed(0)
    picks = np.concatenate([GridSample(1.0)(sample)["segment"] for _ in range(1200)])
    np.testing.assert_allclose(np.bincount(picks), [400] * 3 + [300] * 4, rtol=0.15)


def test_fragments_cover_every_point():
    sample = cloud()
    voxels = voxels_of(sample["coord"], 0.8)
    unique, counts = np.unique(voxels, axis=0, return_counts=True)
    fragments = GridSample(0.8, mode="test", return_grid_coord=True)(sample)
    assert len(fragments) == counts.max()
    for fragment in fragments:
        assert np.array_equal(fragment["index"], fragment["segment"])
        assert np.array_equal(voxels[fragment["index"]], unique)
    assert set(np.concatenate([fragment["index"] for fragment in fragments])) == set(range(2000))


def test_displacement_along_the_normal():
    plain = GridSample(0.5, mode="test", return_displacement=True)(cloud())[0]
    projected = GridSample(0.5, mode="test", return_displacement=True, project_displacement=True)(cloud())[0]
    expected = (plain["displacement"] * plain["normal"]).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(projected["displacement"], expected, atol=1e-6)


def test_a_later_crop_keeps_the_new_entries_in_step():
    result = SphereCrop(50)(GridSample(0.5, return_grid_coord=True)(cloud()))
    assert np.array_equal(result["grid_coord"], voxels_of(cloud()["coord"], 0.5)[result["segment"]])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_broken_coordinate_names_the_sample(bad):
    sample = cloud()
    sample["coord"][7, 1] = bad
    with pytest.raises(ValueError, match="'kitchen' has a coordinate"):
        GridSample()(sample)


@pytest.mark.parametrize("wrong", [dict(grid_size=0), dict(grid_size="1"), dict(mode="val"), dict(hash_type="md5")])
def test_wrong_settings_are_named(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        GridSample(**wrong)
