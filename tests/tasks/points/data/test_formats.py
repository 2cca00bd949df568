"""Each format as its tools save it, and the copies that keep all of it."""

import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

import laspy
import numpy as np
import pypcd4
import pytest
from laspy.vlrs.vlrlist import VLRList

from pimm.tasks.points.data.formats import open_cloud
from pimm.tasks.points.data.scan import ScanReader
from pimm.utils.errors import ConfigError
from tests.tasks.points.scans import RGB, las_data, read_scan, scan, stacked, without, write_e57, write_scan

COLUMNS = scan(60)
COLOR = (stacked(COLUMNS, RGB) // 257).astype(np.uint8)
ADDED = dict(prediction=np.arange(60, dtype=np.int32) % 7, confidence=np.full(60, 0.5, np.float32))


def cloud_of(path, **fields):
    return ScanReader(fields).read(open_cloud(Path(path))).cloud


def copy_of(path, columns=ADDED):
    file = open_cloud(Path(path))
    target = Path(f"copy of {file.copy_name(Path(path).name)}")
    file.write(target, columns, None)
    return target


def packed(alpha):
    red, green, blue = COLOR.T.astype(np.uint32)
    return np.uint32(alpha << 24) | red << 16 | green << 8 | blue


@pytest.mark.parametrize("suffix", [".ply", ".pcd"])
@pytest.mark.parametrize(
    "color",
    [
        dict(rgb=packed(0).view(np.float32)),
        dict(rgb=packed(255).view(np.float32)),  # Some of these words are NaN as floats.
        dict(rgba=packed(255)),
        dict(zip(("diffuse_red", "diffuse_green", "diffuse_blue"), COLOR.T, strict=True)),
        dict(zip("RGB", (COLOR / 255).astype(np.float32).T, strict=True)),
    ],
    ids=["float", "opaque float", "word", "diffuse", "shares"],
)
def test_colour_is_found_in_its_usual_forms(suffix, color):
    path = write_scan(Path(f"a{suffix}"), without(COLUMNS, *RGB) | color)
    assert np.allclose(cloud_of(path)["color"], COLOR, atol=1e-3)


def test_the_stations_of_an_e57_file_are_one_cloud_and_come_back_as_laz():
    path = write_e57(Path("a.e57"), COLUMNS)
    cloud = cloud_of(path)
    assert np.abs(cloud["coord"] - stacked(COLUMNS)).max() < 1e-5
    assert np.array_equal(cloud["color"], COLOR)
    assert np.allclose(cloud["strength"][:, 0], COLUMNS["intensity"] / 65535)
    copy = read_scan(copy_of(path))
    assert np.abs(stacked(copy) - stacked(COLUMNS)).max() < 1e-4
    assert copy["point_source_id"].tolist() == [1] * 30 + [2] * 30
    assert np.array_equal(copy["prediction"], ADDED["prediction"])


def table(separator, header="x y z red green blue", ending="\n", decimal="."):
    rows = [
        [*(f"{value:.2f}" for value in point), *map(str, color)]
        for point, color in zip(stacked(COLUMNS), COLOR, strict=True)
    ]
    lines = [separator.join(row).replace(".", decimal) for row in rows]
    return ending.join([separator.join(header.split()), *lines, ""] if header else [*lines, ""])


@pytest.mark.parametrize(
    "text",
    [
        table(","),
        table(" ", header=None),
        table("   ", header=None, ending="\r"),
        table("\t", header="//X Y Z R G B"),
        table(", ", header='"x" "y" "z" "Red" "Green" "Blue"'),
        table(";", decimal=",", ending="\r\n"),
        table(" ", decimal=",", header=None),
        "\ufeff" + table(",", ending="\r\n\r\n"),
        "# Exported on 1 2 2024\nSurvey north\n\n" + table(","),
        table(",", ending=",\n").rstrip(),
        table(",").replace("\n", "\nm,m,m,-,-,-\n", 1),
    ],
)
def test_text_reads_alike_however_it_is_spelled(text):
    Path("a.txt").write_bytes(text.encode())
    for path in (Path("a.txt"), copy_of("a.txt")):
        cloud = cloud_of(path)
        assert np.abs(cloud["coord"] - stacked(COLUMNS)).max() < 1e-6
        assert np.array_equal(cloud["color"], COLOR)
    assert np.array_equal(open_cloud(path).read("prediction"), ADDED["prediction"])


def test_a_pts_file_of_two_scans_comes_back_as_laz():
    rows = [" ".join(map(str, [*point, -2048 + row, *COLOR[row]])) for row, point in enumerate(stacked(COLUMNS))]
    Path("a.pts").write_text("\n".join(["20", *rows[:20], "40", *rows[20:]]))
    cloud = cloud_of("a.pts")
    assert np.array_equal(cloud["color"], COLOR) and cloud["strength"][:, 0].tolist() == list(range(-2048, -1988))
    copy = read_scan(copy_of("a.pts"))
    assert np.abs(stacked(copy) - stacked(COLUMNS)).max() < 1e-4
    assert copy["scalar_intensity"].tolist() == list(range(-2048, -1988))


def test_a_word_among_the_numbers_is_named():
    Path("a.csv").write_text("x,y,z\n1,2,3\n4,five,6\n")
    with pytest.raises(ConfigError, match=r"a\.csv.*'y'.*'five'"):
        cloud_of("a.csv")


def test_a_spreadsheet_s_error_is_no_comment():
    Path("a.csv").write_text("x,y,z,label\n#N/A,2,3,1\n# a comment\n4,5,6,1\n")
    assert np.array_equal(open_cloud(Path("a.csv")).read("x"), [np.nan, 4], equal_nan=True)


def test_an_ascii_pcd_file_may_have_any_white_space():
    path = write_scan(Path("a.pcd"), COLUMNS, encoding=pypcd4.Encoding.ASCII)
    path.write_bytes(path.read_bytes().replace(b" ", b"\t ").replace(b"\n", b" \r\n") + b"  \r\n")
    assert np.abs(cloud_of(path)["coord"] - stacked(COLUMNS)).max() < 1e-6


def survey_file(name):
    """With a coordinate system, records before and after the points, and a scaled field that has a no-data value."""
    data = las_data(COLUMNS, crs="EPSG:25832", scale=(0.01, 0.01, 0.001), version="1.4", point_format=7)
    data.header.system_identifier = "a scanner"
    data.header.file_source_id = 17
    data.add_extra_dim(laspy.ExtraBytesParams("depth", "i2", "below water", offsets=[1], scales=[0.1], no_data=[-99]))
    data.depth = np.arange(60) / 10
    data.vlrs.append(laspy.VLR("agency", 7, "flight", b"north to south"))
    data.evlrs = VLRList([laspy.VLR("agency", 8, "history", b"checked twice")])
    data.write(name)
    return Path(name)


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_a_las_copy_keeps_its_header_records_and_descriptions(name):
    source = survey_file(name)
    target = copy_of(source)
    before = laspy.read(source)
    after = laspy.read(target)
    assert target.read_bytes()[:94] == source.read_bytes()[:94]
    assert target.read_bytes()[107:227] == source.read_bytes()[107:227]  # The counts, scales, offsets and bounds.
    assert after.header.parse_crs().to_epsg() == 25832
    assert after.vlrs.get_by_id("agency")[0].record_data == b"north to south"
    assert [record.record_data for record in after.evlrs] == [b"checked twice"]
    (depth,) = before.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    descriptors = after.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs
    assert bytes(descriptors[0]) == bytes(depth) and [added.options for added in descriptors[1:]] == [0, 0]
    assert all(
        np.array_equal(after.points.array[field], before.points.array[field])
        for field in before.points.array.dtype.names
    )
    assert np.array_equal(after.prediction, ADDED["prediction"])


def test_a_las_1_0_file_stays_one():
    content = bytearray(write_scan(Path("a.las"), without(COLUMNS, *RGB), version="1.1").read_bytes())
    content[25] = 0
    Path("a.las").write_bytes(content)
    copy = laspy.read(copy_of("a.las"))
    assert str(copy.header.version) == "1.0" and np.array_equal(copy.prediction, ADDED["prediction"])


def test_a_damaged_count_of_records_is_refused_at_once():
    content = bytearray(write_scan(Path("a.las"), COLUMNS).read_bytes())
    struct.pack_into("<I", content, 100, 2**31)
    Path("a.las").write_bytes(content)
    with pytest.raises(ConfigError, match=r"a\.las cannot be read.*header is damaged"):
        open_cloud(Path("a.las"))


def pdal(*words):
    program = os.environ.get("PDAL") or shutil.which("pdal")
    if not program:
        pytest.skip("needs PDAL on the PATH, or its program in $PDAL")
    return subprocess.run([program, *map(str, words)], capture_output=True, check=True).stdout


def test_pdal_opens_the_copies():
    pdal("translate", survey_file("a.laz"), "b.copc.laz", "--writers.copc.forward=all")
    sources = ["a.laz", "b.copc.laz", write_e57(Path("c.e57"), COLUMNS)]
    sources += [write_scan(Path(f"d{suffix}"), COLUMNS) for suffix in (".ply", ".pcd", ".csv")]
    for source in sources:
        copy = copy_of(source, ADDED | dict(classification=np.full(60, 9)))
        info = json.loads(pdal("info", "--stats", "--metadata", copy))
        means = {entry["name"].lower(): entry["average"] for entry in info["stats"]["statistic"]}
        assert (means["classification"], means["confidence"]) == (9, 0.5), source
        assert means["x"] == pytest.approx(COLUMNS["x"].mean(), abs=0.05), source
        if str(source).endswith(".laz"):
            assert (
                "25832" in info["metadata"]["srs"]["wkt"] and not info["metadata"]["copc"] and ".copc" not in copy.name
            )
