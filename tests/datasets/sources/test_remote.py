"""Datasets at URLs give what their local copies give."""

import gzip
import itertools
import json
import os
import random
import shutil
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import yaml

from pimm.datasets import build_dataset
from pimm.datasets.loading.samples import SampleLoader
from pimm.datasets.packing.fingerprint import fingerprint
from pimm.datasets.sources import EnergonDataset, JsonConversations, WebDatasetShards
from pimm.utils.errors import ConfigError, StorageError
from pimm.utils.fs import remote
from pimm.utils.fs.blocks import BLOCK_BYTES, RemoteFile
from tests.storage import as_points, upload, write_point_shards
from tests.support import assert_same, train, train_until
from tests.tasks.diffusion.videos import write as write_video
from tests.tasks.language.language import image_bytes, picture, write_tar
from tests.tasks.points.clouds import write_clouds
from tests.tasks.points.scans import scan, write_scan


def items(dataset):
    return [dataset[index] for index in range(len(dataset))]


def shards_run(folder, **data):
    dataset = dict(type="WebDatasetShards", shards=folder, transform=[as_points], shuffle_block=8, shuffle_window=16)
    return dict(data=dict(train=dataset, **data), epoch=1)


def test_shards_by_folder_braces_and_glob(bucket):
    Path("my dätä").mkdir()
    for number in range(3):
        write_tar(f"my dätä/{number}.TAR", [(f"{number}-{key}.txt", b"text %d" % key) for key in range(4)])
    Path("my dätä/3.tar.gz").write_bytes(gzip.compress(Path("my dätä/0.TAR").read_bytes()))
    url = upload("my dätä", f"{bucket}/my dätä")
    for pattern in ("", "/", "/{0..2}.TAR", "/[12].*", "/3.tar.gz"):
        assert items(WebDatasetShards(url + pattern)) == items(WebDatasetShards(f"my dätä{pattern}"))
    assert len(WebDatasetShards(f"{bucket}/*/*.TAR")) == 12
    with pytest.raises(ConfigError, match=f"found no .tar file at {url}/4.tar"):
        WebDatasetShards(f"{url}/4.tar")


def test_an_energon_folder_is_read_through_its_own_indexes(bucket, proxy):
    from megatron.energon.flavors import BaseWebdatasetFactory

    folder = write_point_shards(Path("sets/a"), shards=1, samples=40, padding=BLOCK_BYTES // 4)
    BaseWebdatasetFactory.prepare_dataset(folder, ["0.tar"], split_parts_ratio=[("train", 1)], workers=1)
    (folder / ".nv-meta/dataset.yaml").write_text(yaml.safe_dump({"__class__": "CrudeWebdataset"}))
    blend = dict(__class__="MetadatasetV2", splits=dict(train=dict(blend=[dict(path="../sets/a")])))
    Path("sets/mix.yaml").write_text(yaml.safe_dump(blend))
    dataset = EnergonDataset(upload("sets", f"{bucket}/sets") + "/mix.yaml")
    assert proxy.bytes_sent < 3 * BLOCK_BYTES
    assert items(dataset) == items(EnergonDataset("sets/mix.yaml"))


def test_records_and_their_images(bucket, proxy):
    import pyarrow
    import pyarrow.parquet

    records = [{"text": f"Ça va {number}"} for number in range(9)]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    Path("data/images").mkdir(parents=True)
    Path("data/a.jsonl").write_text(lines, "utf-8-sig")
    Path("data/b.JSONL").write_text(lines, "utf-16")
    Path("data/c.json.gz").write_bytes(gzip.compress(json.dumps(records).encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "data/d.parquet", row_group_size=4)
    turns = [dict(role="user", content="<image>What?"), dict(role="assistant", content="Noise")]
    Path("data/e.jsonl").write_text(json.dumps(dict(messages=turns, image="images\\é 1.png")))
    Path("data/images/é 1.png").write_bytes(image_bytes(picture()))
    url = upload("data", f"{bucket}/data")
    for _ in ("building the indexes", "from the cached ones"):
        *texts, chat = items(dataset := JsonConversations(url))
        assert [sample.text for sample in texts] == [record["text"] for record in records] * 4
        assert chat.images[0].tobytes() == picture().tobytes()
    assert dataset.remote_spans(36)[1].url.startswith(f"{url}/images")
    before = fingerprint(dataset)
    remote.write(f"{url}/images/é 1.png", image_bytes(picture(1, 8)))
    assert fingerprint(JsonConversations(url)) != before


def test_a_row_of_parquet_costs_only_its_row_group(bucket, proxy):
    import pyarrow
    import pyarrow.parquet

    texts = [random.Random(row).randbytes(20_000).hex() for row in range(200)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), "big.parquet", row_group_size=10, compression="none")
    remote.upload(Path("big.parquet"), f"{bucket}/big.parquet")
    assert JsonConversations(f"{bucket}/big.parquet")[105].text == texts[105]
    assert proxy.bytes_sent < os.path.getsize("big.parquet") / 3


def test_cloud_files_and_folders(bucket):
    for number, suffix in enumerate(("ply", "LAZ", "npz", "h5")):
        write_scan(Path(f"data/scans/{number}.{suffix}"), scan(seed=number))
    write_clouds(Path("data"), val=0, test=0)
    Path("data/some.json").write_text('["train/scene1", "train/scene0"]')
    url = upload("data", f"{bucket}/data")
    files = dict(type="PointCloudFiles", split="scans", fields=dict(segment="classification"))
    folders = [dict(type="DefaultDataset", split=split) for split in ("train", "some.json")]
    for entry in (files, files | dict(tile_points=100), *folders):
        there, here = (build_dataset(entry | dict(data_root=root)) for root in (url, "data"))
        np.testing.assert_equal(items(there), items(here))
        assert bool(there.remote_spans(0)) != ("tile_points" in entry)
    with pytest.raises(ConfigError, match="must be a local folder for this dataset"):
        build_dataset(dict(type="SemanticKITTIDataset", data_root=url))


def test_weights_as_safetensors(bucket):
    from safetensors.torch import save_file

    save_file(train("first").module.state_dict(), "w.safetensors")
    remote.upload(Path("w.safetensors"), f"{bucket}/w.safetensors")
    assert_same(train("there", weight=f"{bucket}/w.safetensors"), train("here", weight="w.safetensors"))


def test_workers_fetch_each_byte_once_in_merged_requests_and_ahead(bucket, proxy):
    folder = write_point_shards(Path("data"), shards=2, samples=32, padding=BLOCK_BYTES // 4)
    url = upload(folder, f"{bucket}/data")
    WebDatasetShards(url)
    time.sleep(0.2)  # For what the indexing fetched ahead.
    shutil.rmtree(".cache/blocks-v1")
    proxy.reset()
    assert_same(train("there", num_worker=2, **shards_run(url)), train("here", **shards_run("data")))
    size = sum(path.stat().st_size for path in folder.iterdir())
    assert size * 0.9 < proxy.bytes_sent < size * 1.01
    assert sum(request.range is not None for request in proxy.requests) < size / BLOCK_BYTES * 0.7


def test_a_resume_on_an_empty_machine_builds_no_index_and_seeks(bucket, proxy):
    folder = write_point_shards(Path("data"), shards=2, samples=32, padding=BLOCK_BYTES // 2)
    run = shards_run(upload(folder, f"{bucket}/data"))
    train_until(15, f"{bucket}/run", **run)
    shutil.rmtree(".cache")
    proxy.reset()
    assert_same(train(f"{bucket}/run", resume=True, **run), train("here", **shards_run("data")))
    assert proxy.bytes_sent < sum(path.stat().st_size for path in folder.iterdir()) / 3


@pytest.mark.parametrize("workers", [0, 1])
def test_an_outage_is_not_a_damaged_sample(bucket, proxy, workers):
    url = upload(write_point_shards(Path("data")), f"{bucket}/data")
    WebDatasetShards(url)
    shutil.rmtree(".cache/blocks-v1")
    proxy.fault = lambda request: "503" if request.range else None
    with pytest.raises(StorageError, match=r"\.tar could not be read"):
        train("run", num_worker=workers, **shards_run(url, max_bad_samples=100))


def test_a_time_out_is_not_a_damaged_sample(bucket, proxy, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.read_timeout", 1)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    url = upload(write_point_shards(Path("data")), f"{bucket}/data")
    WebDatasetShards(url)
    shutil.rmtree(".cache/blocks-v1")
    proxy.fault = lambda request: request.range and (time.sleep(3) or "drop")
    with pytest.raises(StorageError, match="could not be read: ReadTimeoutError"):
        train("run", **shards_run(url, max_bad_samples=100))


def dataset_of_one_file(kind):
    """The entry of a dataset whose files are in `data`, given that folder's URL."""
    Path("data/train").mkdir(parents=True)
    if kind == "mp4":
        write_video(Path("data/a.mp4"), np.random.default_rng(0).integers(255, size=(30, 64, 64, 3), dtype=np.uint8))
        return lambda url: dict(type="VideoFiles", path=url, height=8, width=8, num_video_frames=28, random_start=False)
    if kind == "parquet":
        import pyarrow
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"text": [random.randbytes(10**5).hex()]}), "data/a.parquet")
        return lambda url: dict(type="JsonConversations", path=url)
    if kind == "jsonl":
        turns = [dict(role="user", content="<image>What?"), dict(role="assistant", content="Noise")]
        Path("data/a.jsonl").write_text(json.dumps(dict(messages=turns, image="a.png")))
        Path("data/a.png").write_bytes(image_bytes(picture()))
        return lambda url: dict(type="JsonConversations", path=f"{url}/a.jsonl")
    write_scan(Path(f"data/train/a.{kind}"), scan())
    return lambda url: dict(type="PointCloudFiles", data_root=url, fields=dict(segment="classification"))


@pytest.mark.parametrize("kind", ["mp4", "parquet", "jsonl", "ply", "laz", "npz", "h5"])
def test_no_format_s_library_hides_a_failed_read(bucket, monkeypatch, kind):
    """Each read fails in turn, also those that a library makes from C."""
    entry, read = dataset_of_one_file(kind)(upload("data", f"{bucket}/data")), RemoteFile.read

    def failing(*arguments):
        if next(reads) >= first_failure:
            raise StorageError("The storage is down.")
        return read(*arguments)

    monkeypatch.setattr(RemoteFile, "read", failing)
    first_failure = -1
    while True:
        first_failure, reads = first_failure + 1, itertools.count()
        shutil.rmtree(".cache", ignore_errors=True)
        with suppress(StorageError):
            assert SampleLoader(build_dataset(entry)).load([0], 0, [0])[1]
            break
    assert 0 < next(reads) <= first_failure
