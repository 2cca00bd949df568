import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pimm.datasets import build_dataset
from pimm.tasks.points.data.tiles import cut_tiles
from pimm.utils.errors import ConfigError
from tests.tasks.points.scans import ORIGIN, SUFFIXES, scan, write_scan

ROOT = Path("mes relevés [v2]")


def dataset(**arguments):
    return build_dataset(dict(type="PointCloudFiles", data_root=str(ROOT)) | arguments)


def stacked(columns, *names):
    return np.column_stack([columns[name] for name in names])


@pytest.mark.parametrize(
    ("name", "options"),
    [*((f"a{suffix}", {}) for suffix in SUFFIXES), ("a.PLY", dict(text=True)), ("a.ply", dict(byte_order=">"))],
)
def test_every_format_gives_the_same_cloud(name, options):
    columns = scan()
    write_scan(ROOT / "train" / name, columns, **options)
    (ROOT / "train/notes.txt").write_text("Not a cloud.")
    (ROOT / "train" / f"._{name}").write_text("What macOS leaves beside a file.")
    (sample,) = dataset(label_map={2: 0, 6: 1})
    assert np.abs(sample["coord"] - stacked(columns, "x", "y", "z")).max() < 1e-6 and sample["name"] == "a"
    assert np.allclose(sample["color"], stacked(columns, "red", "green", "blue") / 257)
    # Text does not say how many bits its integers have.
    assert np.allclose(sample["strength"][:, 0], columns["intensity"] / (1 if name == "a.csv" else 65535))
    assert np.array_equal(sample["segment"], columns["classification"] == 6)


@pytest.mark.parametrize(
    "steps", [["CenterShift", "ToTensor"], ["ToTensor"], ["RandomFlip", "ToTensor"], ["Collect"]], ids="-".join
)
def test_map_coordinates_keep_their_precision_in_any_pipeline(steps):
    columns = scan()
    write_scan(ROOT / "train/a.las", columns)
    arguments = dict(Collect=dict(keys="coord", feat_keys="coord"))
    sample = dataset(transform=[dict(type=step, **arguments.get(step, {})) for step in steps])[0]
    y = sample.get("feat", sample["coord"])[:, 1].numpy()
    assert y.dtype == np.float32 and np.allclose(np.abs(np.diff(y)), np.abs(np.diff(columns["y"])), atol=1e-5)


def test_arrays_in_folders_keep_map_coordinates_and_deep_colours():
    (ROOT / "train/a").mkdir(parents=True)
    np.save(ROOT / "train/a/coord.npy", ORIGIN + [[0.01] * 3, [0.02] * 3])
    np.save(ROOT / "train/a/color.npy", np.array([[0, 257, 65535]] * 2, dtype=np.uint16))
    sample = dataset(type="DefaultDataset")[0]
    assert np.diff(sample["coord"][:, 1]) == pytest.approx(0.01) and sample["color"][0].tolist() == [0, 1, 255]


def test_fields_name_columns_of_tables_and_further_features():
    table = np.random.default_rng(0).random((20, 7))
    (ROOT / "train").mkdir(parents=True)
    with h5py.File(ROOT / "train/a.hdf5", "w") as file:
        file["scan/data"] = table
        file["scan/truth"] = np.rec.fromarrays([np.arange(20.0)], names="scalar_Label")
    fields = dict(coord="scan/data[0:3]", color="scan/data[3:6]", energy="scan/data[6]")
    sample = dataset(fields=fields, transform=[dict(type="ShufflePoint")])[0]
    rows = table[sample["segment"]]
    assert np.allclose(np.hstack([sample["coord"], sample["color"] / 255, sample["energy"]]), rows, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, dict(fields=dict(segment="clasification")), "Did you mean 'classification'.*fields are: x, y, z, red"),
        ({}, dict(fields=dict(normal="n"), test_mode=True), "no field 'n'"),
        (dict(classification=None), {}, "usual fields for 'segment'.*intensity"),
        ({}, dict(label_map={2: 0}), r"codes \[6\]"),
        (dict(x=np.full(300, np.nan)), {}, "NaN"),
        (dict(classification=np.full(300, 0.5)), {}, "whole numbers"),
    ],
)
def test_a_wrong_field_is_named(changes, arguments, message):
    columns = {name: values for name, values in (scan() | changes).items() if values is not None}
    write_scan(ROOT / "train/a.ply", columns)
    with pytest.raises(ValueError, match=f"a.ply.*{message}"):
        dataset(**arguments)[0]


@pytest.mark.parametrize("suffix", [suffix for suffix in SUFFIXES if suffix != ".csv"])
def test_a_file_that_is_cut_off_is_named(suffix):
    path = write_scan(ROOT / "train" / f"a{suffix}", scan())
    os.truncate(path, path.stat().st_size - 34 * 100)
    with pytest.raises(ConfigError, match=f"a{suffix} cannot be read"):
        dataset()[0]


def test_no_pickle_is_loaded():
    write_scan(ROOT / "train/a.npz", scan() | dict(label=np.array([object()] * 300)))
    with pytest.raises(ConfigError, match="allow_pickle=False"):
        dataset()[0]


@given(st.integers(1, 400), st.integers(1, 50), st.sampled_from([None, 0.3, 2.0]), st.integers(1, 9))
def test_tiles_hold_each_point_once_and_keep_their_limits(size, most, side, distinct):
    coord = np.random.default_rng(size).integers(distinct, size=(size, 3)) / 2
    tiles = cut_tiles(coord, most, side)
    assert sorted(np.concatenate(tiles)) == list(range(size))
    assert all(0 < len(rows) <= most and np.ptp(coord[rows, :2], axis=0).max() <= (side or 9) for rows in tiles)
    assert side or len(tiles) == -(-size // most)


def test_tiles_come_from_the_cache_until_the_file_changes(monkeypatch):
    write_scan(ROOT / "train/a.laz", scan())
    (whole,), tiles = dataset(), dataset(tile_points=100)
    assert [tile["name"] for tile in tiles] == ["a-tile0", "a-tile1", "a-tile2"]
    pairs = [
        sorted(map(tuple, np.vstack([stacked(s, "coord", "color", "segment") for s in part])))
        for part in ([whole], tiles)
    ]
    assert pairs[0] == pairs[1]
    with monkeypatch.context() as patch:
        patch.delattr("laspy.open")
        assert len(dataset(tile_points=100)[2]["coord"]) == 100
    write_scan(ROOT / "train/a.laz", scan(500))
    assert len(dataset(tile_points=100)) == 5
