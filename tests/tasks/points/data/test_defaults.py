import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from pimm.datasets import build_dataset, tally
from pimm.utils.errors import ConfigError

COLLECT = [dict(type="ToTensor"), dict(type="Collect", keys=("coord", "segment"), feat_keys=("color",))]


def write_cloud(folder, size=20, **parts):
    rng = np.random.default_rng(size)
    usual = dict(coord=rng.random((size, 3)), color=np.full((size, 3), 9, np.uint8), segment=np.arange(size) % 3)
    folder.mkdir(parents=True, exist_ok=True)
    for part, values in (usual | parts).items():
        if values is not None:
            np.save(folder / f"{part}.npy", values)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "mes données [v2]"
    for name, size in {"train/b": 12, "train/a": 11, "val/a": 13, "val/c": 14}.items():
        write_cloud(root / name, size)
    (root / "train" / ".ipynb_checkpoints").mkdir()
    (root / "train" / "notes.txt").touch()
    return root


def dataset(root, **arguments):
    built = build_dataset(dict(type="DefaultDataset", data_root=str(root), **arguments))
    built.bind_run(SimpleNamespace(data=dict(num_classes=3)), None)
    return built


def test_splits_are_read_in_order_with_distinct_names(root):
    both = dataset(root, split=("train", "val"), loop=2)
    expected = [("train-a", 11), ("b", 12), ("val-a", 13), ("c", 14)]
    assert [(sample["name"], len(sample["coord"])) for sample in both] == expected * 2
    assert {key: both[0][key].dtype for key in ("coord", "color", "segment")} == dict(
        coord=np.float32, color=np.float32, segment=np.int32
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_file_lists_the_samples(root, encoding):
    (root / "some.json").write_text(json.dumps(["val/c/", "train\\b"], indent=1), encoding=encoding, newline="\r\n")
    assert [sample["name"] for sample in dataset(root, split="some.json")] == ["c", "b"]


def test_ordinary_variations_read_like_clean_files(root):
    clean = dataset(root)[0]
    coord = np.asfortranarray(clean["coord"].astype(">f8"))
    write_cloud(
        root / "train/a", 11, coord=coord, segment=clean["segment"][:, None].astype(float), strength=np.ones(11)
    )
    (root / "train/a/color.npy").rename(root / "train/a/Color.NPY")
    varied = dataset(root)[0]
    assert all(np.array_equal(varied[key], clean[key]) for key in clean)
    assert varied["strength"].shape == (11, 1)


def test_missing_labels_are_ignored_and_counted(root):
    (root / "train/a/segment.npy").unlink()
    tally.collect()
    assert set(dataset(root)[0]["segment"]) == set(dataset(root)[0]["instance"]) == {-1}
    note = f"{root / 'train/a'} has no labels, so no point of it counts."
    assert tally.collect() == [("unlabelled_clouds", 1, note)] * 2


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (dict(coord=None), "coord.npy is missing"),
        (dict(color=None), "has no 'color'"),
        (dict(color=np.zeros((19, 3))), "color.npy has 19 rows, but coord.npy has 20"),
        (dict(segment=np.full(20, 3)), "has the label 3"),
        (dict(segment=np.full(20, -2)), "has the label -2"),
        (dict(segment=np.full(20, 0.5)), "segment.npy holds 0.5"),
        (dict(segment=np.zeros((20, 2))), "one label per point"),
        (dict(coord=np.zeros((0, 3))), "the cloud is empty"),
        (dict(coord=np.array([])), "the cloud is empty"),
        (dict(coord=np.zeros((3, 20))), r"coord.npy has shape \(3, 20\)"),
        (dict(coord=np.full((20, 3), np.nan)), "coord.npy holds NaN"),
        (dict(color=np.array([{}] * 20)), "color.npy is not a plain"),
        (dict(color=np.array(["red"] * 20)), "color.npy must hold numbers"),
    ],
)
def test_a_bad_folder_is_named(root, parts, message):
    write_cloud(root / "train/cellar", **parts)
    with pytest.raises(ValueError, match=f"cellar.*{message}"):
        dataset(root, transform=COLLECT)[2]


@pytest.mark.parametrize("kept", [0, 40, 200])
def test_a_cut_off_file_is_named(root, kept):
    file = root / "train/b/coord.npy"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match="b: coord.npy is not a plain, whole"):
        dataset(root)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(split="trian"), "Did you mean 'train'"),
        (dict(split="train/a"), "is empty"),
        (dict(split="gone.json"), "lists 'val/c'"),
        (dict(split="train/notes.txt"), "not valid JSON"),
        (dict(test_mode=True, test_cfg=dict(voxelise=None)), "Did you mean 'voxelize'"),
        (dict(test_cfg=dict(crop=None)), "test_mode=True"),
        (dict(cache=True), "not supported"),
    ],
)
def test_wrong_settings_are_named(root, arguments, message):
    (root / "gone.json").write_text('["val/c"]')
    shutil.rmtree(root / "val/c")
    with pytest.raises(ConfigError, match=message):
        dataset(root, **arguments)


def test_fragments_point_back_at_the_cloud_through_every_stage(root):
    write_cloud(root / "test/big", 200, color=np.arange(600).reshape(200, 3))
    test_cfg = dict(
        aug_transform=[[dict(type="ShufflePoint")], [dict(type="RandomScale")]],
        voxelize=dict(type="GridSample", grid_size=0.3, mode="test"),
        crop=dict(type="SphereCrop", point_max=20, mode="all"),
        post_transform=[dict(type="ToTensor"), dict(type="Collect", keys=("coord", "color", "index"))],
    )
    item = dataset(root, split="test", test_mode=True, test_cfg=test_cfg)[0]
    assert all((part["color"][:, 0] == 3 * part["index"]).all() for part in item["fragment_list"])
    assert np.bincount(np.concatenate([part["index"] for part in item["fragment_list"]]), minlength=200).min() >= 2
    assert len(item["segment"]) == 200


def test_concat_joins_datasets_and_passes_the_run_on(root):
    parts = [dict(type="DefaultDataset", data_root=str(root), split=split) for split in ("val", "train")]
    joined = build_dataset(dict(type="ConcatDataset", datasets=parts, loop=2))
    assert [len(sample["coord"]) for sample in joined] == [13, 14, 11, 12] * 2
    assert joined.sample_id(7) == str(root / "train/b") and joined.test_mode is False
    joined.bind_run(SimpleNamespace(data=dict(num_classes=2)), None)
    with pytest.raises(ValueError, match="label 2"):
        joined[3]
