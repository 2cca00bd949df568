import numpy as np
import pytest
import torch

from pimm.datasets import collate_fn
from pimm.datasets.mix import merge_pairs
from pimm.datasets.transform import Compose


def apply(sample, kind, **arguments):
    return Compose([dict(type=kind, **arguments)])(sample)


def test_the_dropping_transforms():
    sample = dict(color=np.ones((10, 3)), normal=np.ones((10, 3)))
    assert (apply(sample, "RandomColorDrop", p=1, color_augment=0.5)["color"] == 0.5).all()
    for kind, sums in (("RandomDropColor", [21, 30]), ("RandomDropNormal", [30, 21])):
        assert [part.sum() for part in apply(sample, kind, drop_ratio=0.35, drop_application_ratio=1).values()] == sums


def test_log_transform():
    sample = dict(energy=np.array([0, 1, 20, 40], dtype=np.float32))
    assert apply(sample, "LogTransform", clip=True)["energy"] == pytest.approx([-1, 0.2143, 1, 1], abs=1e-4)
    assert apply(sample, "LogTransform", min_val=0, log=False)["energy"] == pytest.approx([-1, -0.9, 1, 3])
    with pytest.raises(ValueError, match="no 'energy'"):
        apply({}, "LogTransform")


def test_sampled_points_are_kept_and_inverse_stays_right():
    sample = dict(coord=np.random.rand(200, 3), segment=np.arange(200), sampled_index=np.array([7, 8, 150]))
    kept = apply(sample, "GridSample", grid_size=0.5, return_inverse=True)
    assert sorted(kept["segment"][kept["sampled_index"]]) == [7, 8, 150]
    assert np.array_equal(kept["coord"][kept["inverse"]] // 0.5, sample["coord"] // 0.5)
    cropped = apply(sample, "SphereCrop", point_max=100)
    assert set(cropped["segment"][cropped["sampled_index"]]) == {7, 8, 150} & set(cropped["segment"])


def test_mixed_clouds_lie_on_one_grid():
    prepare = [dict(type="GridSample", grid_size=0.5, return_grid_coord=True), dict(type="ToTensor")]
    prepare = Compose([*prepare, dict(type="Collect", keys=("coord", "grid_coord", "grid_size"))])
    batch = collate_fn([prepare(dict(coord=np.array([[x, 0.0, 0], [x + 1, 0, 0]]), grid_size=0.5)) for x in (5, -5, 9)])
    assert merge_pairs(batch)["grid_coord"][:, 0].tolist() == [20, 22, 0, 2, 0, 2]


def test_correspondences_are_padded_to_the_most_images():
    samples = [dict(offset=torch.tensor([2]), global_correspondence=torch.ones(2, images, 2)) for images in (1, 3)]
    assert collate_fn(samples)["global_correspondence"][:, :, 0].tolist() == [[1, -1, -1]] * 2 + [[1, 1, 1]] * 2
