"""Scans as they come: stray points, other units and sensors, and folders that hold anything."""

import os
from pathlib import Path

import numpy as np
import pyproj
import pytest

from pimm.config import make_config
from pimm.datasets import build_dataset
from pimm.datasets.points.survey import survey
from pimm.tasks.points.data.formats import open_cloud
from pimm.tasks.points.data.record import Record
from pimm.tasks.points.data.scan import ScanReader
from pimm.utils.errors import ConfigError
from pimm.utils.fs.cache import cache_dir
from tests.storage import upload
from tests.tasks.points.scans import RGB, rows_of, scan, stacked, with_point, without, write_scan

ROOT = Path("scans")


def dataset(**arguments):
    return build_dataset(dict(type="PointCloudFiles", data_root=str(ROOT), split=".") | arguments)


@pytest.fixture
def read():
    """Reads a new scan as a run does that has trained on `scan()`."""
    write_scan(ROOT / "a.las", scan(2000))
    record = Record.from_dict(survey(str(ROOT)).record)

    def read(name, columns, unit=None, **options):
        return ScanReader({}, unit, record, drop_strays=True).read(
            open_cloud(write_scan(Path(name), columns, **options))
        )

    return read


@pytest.mark.parametrize("place", [dict(x=0, y=0, z=0), dict(z=190), dict(z=900), dict(x=np.nan)], ids=str)
def test_a_stray_point_leaves_the_tiles_as_they_were(place):
    write_scan(ROOT / "a.ply", scan(1000))
    clean = list(dataset(tile_points=300))
    write_scan(ROOT / "a.ply", with_point(scan(1000), **place))
    for before, after in zip(clean, dataset(tile_points=300), strict=True):
        assert np.array_equal(before["coord"], after["coord"])


def test_the_origin_of_a_tile_does_not_follow_a_few_low_points():
    columns = scan(1000)
    columns["z"][:5] -= 1
    write_scan(ROOT / "a.ply", columns)
    sample = dataset(transform=[dict(type="RobustCenterShift")])[0]
    assert abs(np.median(sample["coord"][sample["segment"] == 2, 2])) < 0.15


def test_withheld_points_and_unclassified_ones_are_not_trained_on():
    columns = scan() | dict(withheld=np.arange(300) < 10)
    columns["classification"][:10] = 7
    columns["classification"][10:30] = [0, 1] * 10
    write_scan(ROOT / "a.las", columns)
    found = survey(str(ROOT))
    assert found.names(found.label_map) == ["ground", "building"]
    labels = dataset(label_map=found.label_map)[0]["segment"]
    assert len(labels) == 290 and (labels == -1).sum() == 20


@pytest.mark.parametrize(
    "convert",
    [
        lambda v: (v // 257).astype("u2"),
        lambda v: (v // 257).astype("u1"),
        np.float32,
        lambda v: v / 65535,
        lambda v: v / 16 - 2048,
    ],
    ids=["8 bits in 16", "8 bits", "floats", "shares", "signed 12 bits"],
)
def test_intensities_are_brought_to_the_run_s_scale(read, convert):
    columns = scan(2000, seed=1)
    cloud = read("b.ply", columns | dict(intensity=convert(columns["intensity"]))).cloud
    assert np.abs(cloud["strength"][:, 0] - columns["intensity"] / 65535).max() < 0.02


@pytest.mark.parametrize(
    "convert", [lambda v: v // 257, lambda v: v / 65535, np.float32], ids=["8 bits", "shares", "floats"]
)
def test_colours_are_brought_to_the_run_s_scale(read, convert):
    columns = scan(seed=1)
    cloud = read("b.ply", columns | {name: convert(columns[name]) for name in RGB}).cloud
    assert np.abs(cloud["color"] - stacked(columns, RGB) / 257).max() <= 1


def test_a_feature_that_is_missing_or_was_never_filled_is_refused_by_name(read):
    with pytest.raises(ConfigError, match=r"colour.*b\.las has the same value in red, green, blue"):
        read("b.las", scan() | dict.fromkeys(RGB, np.zeros(300, "u2")))
    with pytest.raises(ConfigError, match=r"intensity.*b\.ply has none of the usual fields"):
        read("b.ply", without(scan(), "intensity"))


def test_feet_become_the_run_s_metres(read):
    columns = scan(2000)
    in_feet = columns | {axis: columns[axis] * 3937 / 1200 for axis in "xyz"}
    assert np.abs(read("b.las", in_feet, crs="EPSG:2263").cloud["coord"] - stacked(columns)).max() < 0.01
    in_millimetres = columns | {axis: columns[axis] * 1000 for axis in "xyz"}
    with pytest.raises(ConfigError, match=r"b\.ply states no unit.*--unit"):
        read("b.ply", in_millimetres)
    assert np.allclose(read("b.ply", in_millimetres, unit="mm").cloud["coord"], stacked(columns), rtol=0, atol=1e-6)


def test_degrees_are_projected(read):
    columns = scan()
    x, y = pyproj.Transformer.from_crs(32632, 4326, always_xy=True).transform(columns["x"], columns["y"])
    coord = read("b.las", columns | dict(x=x, y=y), crs="EPSG:4326", scale=(1e-8, 1e-8, 0.01)).cloud["coord"]
    assert np.abs(coord - coord[0] - (stacked(columns) - stacked(columns)[0])).max() < 0.01
    with pytest.raises(ConfigError, match=r"b\.ply.*longitude and latitude"):
        read("b.ply", columns | dict(x=x, y=y))


def write_untidy_folder():
    write_scan(ROOT / "Train/flight 1/a.laz", scan(seed=1))
    write_scan(ROOT / "Train/flight 2/a.pcd", without(scan(seed=2), *RGB) | dict(curvature=np.full(300, np.nan)))
    write_scan(ROOT / "Train/sea.las", rows_of(scan(), slice(0)))
    write_scan(ROOT / "Train/buoy.las", rows_of(scan(), slice(1)))
    write_scan(ROOT / "validation/b.csv", scan(seed=3))
    (ROOT / "Train/readme.txt").write_text("Flown in May.")


def check_untidy_folder(root):
    found = survey(root)
    assert found.features == dict(coord=3, color=3, strength=1) and found.val == dict(split="validation")
    samples = list(dataset(data_root=root, record=found.record, tile_points=300, **found.train))
    assert [len(sample["coord"]) for sample in samples] == [1, 300, 300]
    assert len({sample["name"] for sample in samples}) == 3
    assert [sample["color"].any() for sample in samples] == [True, True, False]


def test_subfolders_mixed_formats_and_odd_tiles_are_read(caplog):
    write_untidy_folder()
    check_untidy_folder(str(ROOT))
    assert "Train/sea.las has no points" in caplog.text


def test_a_bucket_is_read_like_a_folder(bucket):
    write_untidy_folder()
    upload(ROOT, f"{bucket}/scans")
    check_untidy_folder(f"{bucket}/scans")


def test_any_field_is_a_feature():
    write_scan(ROOT / "a.las", scan() | dict(return_number=np.arange(300) % 3 + 1))
    fields = dict(echo="return_number")
    found = survey(str(ROOT), fields=fields)
    assert found.features["echo"] == 1
    scaling = dict(type="NormalizeFeatures", ranges=found.ranges)
    sample = dataset(fields=fields, record=found.record, transform=[scaling])[0]
    assert sample["echo"][:3, 0].tolist() == [0, 0.5, 1]


def test_one_rare_label_is_refused_before_any_sample_is_read():
    write_scan(ROOT / "a.ply", with_point(scan(), classification=64))
    with pytest.raises(ConfigError, match=r"a\.ply has the label codes \[64\]"):
        dataset(label_map={2: 0, 6: 1}, tile_points=20)
    with pytest.raises(ConfigError, match=r"a\.ply has the label 64"):
        dataset(tile_points=20).bind_run(make_config(dict(data=dict(num_classes=7))), None)


@pytest.mark.parametrize("pattern", ["tiles-v2/*/0.npy", "tiles-v2/*/index.json", "scans-v1/*.json"])
def test_a_cache_that_is_cut_short_is_made_again(pattern):
    write_scan(ROOT / "a.las", scan())
    expected = dataset(tile_points=100)[2]["coord"]
    (file,) = cache_dir().glob(pattern)
    os.truncate(file, file.stat().st_size // 2)
    assert np.array_equal(dataset(tile_points=100)[2]["coord"], expected)
