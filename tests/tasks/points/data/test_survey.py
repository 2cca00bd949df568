"""What a config learns of its scans, and the areas that are held out."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree

from pimm.datasets import build_dataset
from pimm.datasets.points.survey import survey
from pimm.utils.errors import ConfigError
from tests.tasks.points.scans import ORIGIN, forest, scan, write_scan


def points_of(selection):
    tiles = build_dataset(dict(type="PointCloudFiles", data_root="scans", tile_points=500, **selection))
    return np.vstack([tile["coord"][:, :2] for tile in tiles])


def test_it_finds_codes_features_and_spacing():
    x, y = np.mgrid[:20, :15].reshape(2, -1) / 4
    flat = dict(x=x + ORIGIN[0], y=y + ORIGIN[1], z=0 * x, intensity=np.zeros(300, "u2"))
    write_scan(Path("scans/a.las"), scan() | flat)
    for found in (survey("scans", ["."]), survey("scans/a.las")):
        assert (found.codes, found.features, found.spacing) == ([2, 6], dict(coord=3, color=3), 0.25)


def test_minus_one_is_never_a_class_and_other_formats_have_no_standard_codes():
    write_scan(Path("scans/a.ply"), scan() | dict(classification=np.arange(300, dtype="i2") % 4 - 1))
    assert survey("scans").label_map == {-1: -1, 0: 0, 1: 1, 2: 2}
    found = survey("scans", ignored_codes=[0])
    assert found.label_map == {-1: -1, 0: -1, 1: 0, 2: 1} and found.names(found.label_map) == ["label 1", "label 2"]


def test_a_single_class_is_refused_with_the_remedy():
    write_scan(Path("scans/a.las"), scan() | dict(classification=np.arange(300) % 2 + 1))
    found = survey("scans", holdout=0.1)
    with pytest.raises(ConfigError, match=r"training needs two.*ignored_codes=\[0\]"):
        found.num_classes(found.label_map)
    assert found.names({1: 0, 2: 1}) == ["unclassified", "ground"]


def test_rare_classes_weigh_more_and_merged_codes_count_together():
    write_scan(Path("scans/a.las"), scan(1701) | dict(classification=np.repeat([2, 6, 14], [1600, 100, 1])))
    found = survey("scans")
    assert found.class_weights(found.label_map) == [1, 4, 10]
    merged = {2: 0, 6: 1, 14: 1}
    assert found.class_weights(merged) == [1, 3.98] and found.names(merged)[1] == "building + wire conductor"


def test_held_out_areas_lie_away_from_the_training_points_of_every_flight_line():
    for seed in range(2):
        write_scan(Path(f"scans/{seed}.las"), scan(4000, seed))
    found = survey("scans", holdout=0.1)
    held_out = points_of(found.val)
    trained = points_of(found.train)
    assert found.test == found.val and 0.07 < len(held_out) / 8000 < 0.13 and len(trained) > 0.6 * 8000
    assert KDTree(trained).query(held_out)[0].min() > 0.1


def test_training_scans_are_never_tested():
    write_scan(Path("scans/train/a.las"), scan())
    with pytest.raises(ConfigError, match="No scans were held out"):
        points_of(survey("scans").test)
    write_scan(Path("scans/val/b.ply"), scan())
    with pytest.raises(ConfigError, match=r"val/b\.ply holds the same points as train/a\.las"):
        survey("scans")


def test_unclassified_points_are_learnt_where_they_are_the_objects():
    plot = forest(3, 3)
    plot["classification"][plot["classification"] == 5] = 1
    plot["point_source_id"] = plot.pop("instance")
    write_scan(Path("scans/plot.las"), plot)
    fields = dict(instance="point_source_id")
    assert survey("scans", fields=fields).label_map[1] == -1
    found = survey("scans", fields=fields, instances=True)
    assert found.names(found.label_map) == ["unclassified", "ground"]
    assert found.background(found.label_map) == [-1, 1]
