"""PointGroup's parts against plain definitions: clusters against all pairs, and AP against ScanNet's example."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist

from pimm import TRANSFORMS
from pimm.models import build_model
from pimm.tasks.points.data.tiles import cut_tiles
from pimm.tasks.points.instances.precision import Proposals, match_cloud, mean_precision, precision_by_class
from pimm.tasks.points.instances.scoring import ask_for_inverse, instance_of_points, proposals_of
from pimm.tasks.points.instances.stitching import Stitcher
from pimm.tasks.points.models.clustering import connected_components
from pimm.tasks.points.overlap import Window, Windows


@given(st.integers(0, 300), st.sampled_from([0.05, 0.12, 0.3]), st.integers(1, 3), st.booleans())
def test_clusters_are_those_of_all_pairs(size, radius, groups, piled):
    rng = np.random.default_rng(size)
    points = rng.random((size, 3))
    if piled:
        points = rng.random((9, 3))[rng.integers(9, size=size)] + rng.normal(0, 0.03, (size, 3))
    points += 5_400_000
    group = rng.integers(groups, size=size)
    is_linked = (cdist(points, points) < radius) & (group[:, None] == group)
    _, expected = sparse.csgraph.connected_components(is_linked)  # Numbered by first point.
    assert connected_components(points, group, radius).tolist() == expected.tolist()


def runs(*bounds, size=600):
    return sparse.csr_matrix(
        np.array([(start <= np.arange(size)) & (np.arange(size) < end) for start, end in bounds], int)
    )


def scored(masks, scores, segment, instance):
    proposals = Proposals(masks, np.zeros(len(scores), int), np.array(scores))
    return mean_precision(precision_by_class(match_cloud(proposals, segment, instance, [-1], -1, 100)))


def test_average_precision_is_scannet_s():
    instance = np.repeat([0, 1, -1], 200)
    result = scored(runs((0, 164), (80, 280), (276, 400)), [0.9, 0.8, 0.7], np.minimum(instance, 0), instance)
    assert result == pytest.approx(dict(mAP=0.486111, AP50=0.791667, AP25=0.791667), abs=1e-6)


def test_void_points_and_small_instances_are_not_held_against_a_prediction():
    instance = np.repeat([0, 1, 2, -1], [200, 90, 90, 220])
    result = scored(
        runs((0, 200), (200, 380), (400, 600), (0, 50)), [0.5, 0.9, 0.9, 1], np.minimum(instance, 0), instance
    )
    assert result == dict(mAP=1, AP50=1, AP25=1)


def test_the_parser_numbers_instances_and_leaves_unlabelled_points_ignored():
    parser = TRANSFORMS.build(dict(type="InstanceParser", segment_ignore_index=(-1, 0)))
    coord = np.arange(18, dtype=np.float32).reshape(6, 3)
    sample = parser(dict(coord=coord, segment=np.array([0, 2, 2, 1, 2, -1]), instance=np.array([4, 9, -1, 7, 9, 3])))
    assert sample["instance"].tolist() == [-1, 1, -1, 0, 1, -1]
    assert sample["instance_centroid"][:, 0].tolist() == [-1, 7.5, -1, 9, 7.5, -1]
    assert sample["bbox"].tolist() == [[9, 10, 11, 0, 0, 0, 0, 0], [7.5, 8.5, 9.5, 9, 9, 9, 0, 1]]
    assert parser(dict(coord=coord, segment=np.zeros(6, int), instance=np.arange(6)))["bbox"].shape == (0, 8)


class Features(torch.nn.Module):
    def forward(self, batch):
        return batch["feat"]


@pytest.mark.parametrize(("leftovers", "last"), [(False, -1), (True, 0)])
def test_proposals_keep_clouds_and_classes_apart(leftovers, last):
    sizes = dict(backbone_out_channels=3, semantic_num_classes=3, cluster_min_points=2, cluster_propose_points=1)
    config = dict(type="PG-v1m2", backbone=Features(), segment_ignore_index=(-1, 0), assign_leftovers=leftovers)
    model = build_model(config | sizes).eval()
    assert [key for key in model.state_dict() if key.endswith("weight")] == [
        *(f"bias_head.{layer}.weight" for layer in (0, 1, 3)),
        "seg_head.weight",
    ]
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    torch.nn.init.eye_(model.seg_head.weight)
    classes = torch.tensor([1, 1, 2, 2, 0, 0, 1, 1, 1])
    coord = torch.zeros(9, 3)
    coord[6] = 5  # Alone, in the first cloud.
    outputs = model(dict(feat=9.0 * torch.eye(3)[classes], coord=coord, offset=torch.tensor([7, 9])))
    assert instance_of_points(proposals_of(outputs)).tolist() == [0, 0, 1, 1, -1, -1, last, 2, 2]
    assert outputs["pred_classes"].tolist() == [1, 2, 1] and (outputs["pred_scores"] > 0.99).all()


def test_pointcept_s_validation_is_given_an_exact_inverse():
    grid = dict(type="GridSample", grid_size=0.02)
    dataset = dict(transform=[grid, dict(type="Collect", keys=("coord", "origin_coord", "origin_instance"))])
    ask_for_inverse(dataset)
    assert dataset["transform"][0]["return_inverse"] and dataset["transform"][1]["keys"][-1] == "inverse"
    assert "return_inverse" not in grid


@pytest.mark.parametrize("tile_points", [150, 400, 3000])
def test_an_object_that_crosses_tiles_gets_one_id(tile_points):
    rng = np.random.default_rng(0)
    coord = rng.random((3000, 3)) * (30, 30, 1)
    truth = (coord[:, 0] // 7 * 10 + coord[:, 1] // 7).astype(int)
    truth[truth == 11] = -1
    windows = Windows(coord, cut_tiles(coord, tile_points, None), 0.25)
    stitcher = Stitcher(len(coord))
    for number in range(len(windows)):
        window = windows[number]
        stitcher.add(window, np.where(truth < 0, -1, rng.permutation(50)[truth])[window.rows])
    ids = stitcher.ids()
    assert len(set(zip(truth, ids, strict=True))) == len(set(truth)) == len(set(ids)) == ids.max() + 1
    assert np.array_equal(ids == 0, truth < 0)


def test_a_sliver_at_a_window_s_rim_joins_no_objects():
    stitcher = Stitcher(4)
    rows = np.arange(4)
    unused = np.zeros(4)
    # The first window sees one point of the second object, and lumps it with the first.
    stitcher.add(Window(rows[:3], np.float32([1, 1, 0.1]), unused, unused), np.array([0, 0, 0]))
    stitcher.add(Window(rows[2:], np.float32([0.9, 1]), unused, unused), np.array([0, 0]))
    assert stitcher.ids().tolist() == [1, 1, 2, 2]
