"""The public benchmarks, on tiny files in their layouts."""

import datetime
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from pimm.datasets import build_dataset
from pimm.tasks.points.data.modelnet import farthest_points
from pimm.utils.errors import ConfigError
from tests.tasks.points.clouds import write_events

COORD = np.arange(12, dtype=np.float32).reshape(4, 3)


def dataset(kind, **arguments):
    return build_dataset(dict(type=kind, data_root="data", **arguments))


def write(folder, **parts):
    Path("data", folder).mkdir(parents=True)
    for part, values in (dict(coord=COORD) | parts).items():
        np.save(Path("data", folder, f"{part}.npy"), values)


def write_raw(name, values):
    Path("data", name).parent.mkdir(parents=True, exist_ok=True)
    values.tofile(Path("data", name))


def test_scannet_reads_its_own_labels_and_submits_their_ids():
    write("train/scene0", segment20=[0, 19, -1, 12], segment200=[199, 3, 3, 3], segment=[7] * 4)
    for kind, labels in (("ScanNetDataset", [0, 19, -1, 12]), ("ScanNet200Dataset", [199, 3, 3, 3])):
        assert dataset(kind)[0]["segment"].tolist() == labels
    assert dataset("ScanNetDataset", if_color=False)[0]["color"].tolist() == [[0, 0, 0]] * 4
    dataset("ScanNetDataset").write_submission(Path("submit"), "scene0", np.array([0, 12, 19]))
    assert Path("submit/scene0.txt").read_text() == "1\n14\n39\n"
    from pimm.datasets.preprocessing.scannet.meta_data.scannet200_constants import CLASS_LABELS_200

    assert len(CLASS_LABELS_200) == len(dataset("ScanNet200Dataset").class2id) == 200


def test_scannet_s_limited_scenes_and_annotations():
    for name in ("scene0", "scene1"):
        write(f"train/{name}", segment20=[4, 5, 6, 7])
    Path("scenes.txt").write_bytes(b"\xef\xbb\xbfscene1\r\n\r\n")
    torch.save({"scene1": np.array([2])}, "points")
    thinning = [
        dict(type="RandomDropout", dropout_ratio=1, dropout_application_ratio=1),
        dict(type="GridSample", grid_size=99),
    ]
    limited = dataset("ScanNetDataset", split="val", lr_file="scenes.txt", la_file="points", transform=thinning)
    for sample in (limited[0] for _ in range(20)):
        assert sample["segment"][sample["sampled_index"]].tolist() == [6] and set(sample["segment"]) <= {-1, 6}
    assert len(limited) == 1
    torch.save({"scene1": datetime.date(2000, 1, 1)}, "points")
    with pytest.raises(ConfigError, match="allow_pickle=True"):
        dataset("ScanNetDataset", la_file="points")


def test_scannetpp_takes_the_first_label_and_submits_three():
    write("train/a", segment=np.arange(12).reshape(4, 3), instance=np.ones((4, 3), int), superpoint=np.arange(4))
    clouds = dataset("ScanNetPPDataset")
    assert clouds[0]["segment"].tolist() == [0, 3, 6, 9] and clouds[0]["superpoint"].shape == (4,)
    clouds.write_submission(Path("submit"), "a", np.array([[4, 0, 17]]))
    assert Path("submit/a.txt").read_text() == "4,0,17\n"


def test_the_other_folder_layouts():
    write("Area_1/office_1", segment=[[0], [1], [40], [-1]])
    write("Area_1/hall_1")
    write("train/scene_0/room_1")
    assert [sample["name"] for sample in dataset("S3DISDataset", split="Area_1")] == [
        "Area_1-hall_1",
        "Area_1-office_1",
    ]
    assert dataset("AEODataset", split="Area_1")[1]["segment"].tolist() == [0, 1, -1, -1]
    assert len(dataset("HM3DDataset", split="Area_1")) == 1
    assert dataset("Structured3DDataset")[0]["name"] == "scene_0_room_1"


def test_semantic_kitti():
    for frame in ("000000", "000001"):
        write_raw(f"dataset/sequences/08/velodyne/{frame}.bin", np.arange(12, dtype=np.float32))
    write_raw("dataset/sequences/08/labels/000000.label", np.array([0, 252 + (7 << 16), 81], dtype=np.uint32))
    scans = dataset("SemanticKITTIDataset", split="val")
    assert (scans[0]["name"], scans[0]["segment"].tolist(), scans[0]["strength"][1]) == ("08_000000", [-1, 0, 18], 7)
    assert scans[1]["segment"].tolist() == [-1] * 3
    scans.write_submission(Path("submit"), "08_000000", np.array([0, 18]))
    assert np.fromfile("submit/sequences/08/predictions/000000.label", np.uint32).tolist() == [10, 81]
    blank = dataset("SemanticKITTIColorNormalDataset", split="val")[0]
    assert "strength" not in blank and blank["color"].shape == (3, 3) and not blank["normal"].any()
    with pytest.raises(ConfigError, match="sequences/00"):
        dataset("SemanticKITTIDataset")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_nuscenes_needs_no_permission_for_plain_values(protocol):
    write_raw("raw/a.bin", np.full(10, 51, dtype=np.float32))
    write_raw("raw/a.seg", np.array([0, 30], dtype=np.uint8))
    info = dict(lidar_path="a.bin", gt_segment_path="a.seg", lidar_token="abc", pose=np.eye(4), time=np.float64(1))
    index = Path("data/info/nuscenes_infos_10sweeps_train.pkl")
    index.parent.mkdir()
    index.write_bytes(pickle.dumps([info], protocol))
    scans = dataset("NuScenesDataset")
    assert (scans[0]["name"], scans[0]["segment"].tolist()) == ("abc", [-1, 15]) and np.allclose(
        scans[0]["strength"], 0.2
    )
    scans.write_submission(Path("submit"), "abc", np.array([0, 15]))
    scans.finish_results(Path(), None)
    assert Path("submit/lidarseg/test/abc_lidarseg.bin").read_bytes() == bytes([1, 16])
    assert [key for key, on in json.loads(Path("submit/test/submission.json").read_text())["meta"].items() if on] == [
        "use_lidar"
    ]
    index.write_bytes(pickle.dumps([info | dict(day=datetime.date(2000, 1, 1))], protocol))
    with pytest.raises(ConfigError, match="datetime.date.*allow_pickle=True"):
        dataset("NuScenesDataset")
    assert len(dataset("NuScenesDataset", allow_pickle=True)) == 1


def test_waymo_appends_the_frames_of_the_same_sequence():
    for folder, x in (("a/0", 0), ("b/0", 10), ("b/1", 12)):
        pose = np.eye(4)
        pose[0, 3] = x
        write(f"training/{folder}", strength=np.ones((4, 1)), segment=[1] * 4, pose=pose)
    frames = dataset("WaymoDataset", split="training", timestamp=(0, -1), reference_label=False, timing_embedding=True)
    assert [(frame["name"], len(frame["coord"])) for frame in frames] == [("a_0", 4), ("b_0", 4), ("b_1", 8)]
    assert np.array_equal(frames[2]["coord"][4:], COORD - (2, 0, 0))
    assert (frames[2]["segment"].tolist(), frames[2]["strength"][3:5, 1].tolist()) == ([1] * 4 + [-1] * 4, [0, -1])


def test_modelnet():
    Path("data/night_stand").mkdir(parents=True)
    Path("data/modelnet40_train.txt").write_text("night_stand_0001\n")
    rows = np.array([[x, 0, 0, 0, 0, 99 * (x == 1)] for x in (0, 1, 10, 4)])
    np.savetxt("data/night_stand/night_stand_0001.txt", rows, delimiter=",")
    for _ in ("from the text", "from the cache"):
        sample = dataset("ModelNetDataset", class_names=["bed", "night_stand"], num_points=3)[0]
        assert sample["coord"][:, 0].tolist() == [0, 10, 4] and sample["category"].tolist() == [1]
    assert sorted(farthest_points(COORD, 9)) == [0, 1, 2, 3]
    with pytest.raises(ConfigError, match="night_stand, which class_names lacks"):
        dataset("ModelNetDataset", class_names=["bed"])


@pytest.mark.parametrize("revision", ["v1", "v2", "v3"])
def test_pilarnet(revision, monkeypatch):
    write_events(Path("events"), revision)
    monkeypatch.setenv(f"PILARNET_DATA_ROOT_{revision.upper()}", "events")
    source = dict(type="PILArNetH5Dataset", revision=revision, min_points=66)
    events = build_dataset(source)
    assert [event["name"] for event in events] == ["a.h5_1", "a.h5_2", "a.h5_3"]
    assert len(build_dataset(source | dict(max_len=2))) == 2
    keys = ("segment_motif", "instance_particle", "instance_interaction", "segment_interaction", "segment_pid")
    by_cluster = [events[0][key][::22, 0].tolist() for key in keys]
    assert by_cluster == [[4, 0, 1], [-1, 1, 0], [-1, 0, 0], [0, 1, 1], [-1] * 3 if revision == "v1" else [5, 1, 2]]
    assert ("is_primary" in events[0]) == (revision == "v3")
    thinning = [dict(type="NormalizeCoord", center=[1, 1, 1], scale=2), dict(type="GridSample", grid_size=2)]
    event = build_dataset(source | dict(energy_threshold=0.5, remove_low_energy_scatters=True, transform=thinning))[0]
    assert event["energy"].min() > 0.5 and 4 not in event["segment_motif"]
    assert {len(event[key]) for key in (*keys, "energy", "vertex", "coord")} == {len(event["coord"])} != {44}
    assert revision == "v1" or set(map(tuple, event["vertex"])) == {(2, 3, 4), (-1, -1, -1)}
    with pytest.raises(ValueError, match="does not have the tables of revision"):
        build_dataset(source | dict(data_root="events", revision="v2" if revision != "v2" else "v1"))[0]
