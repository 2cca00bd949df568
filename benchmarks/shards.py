"""Samples per second from tar shards of JPEG and JSON, and the growth with the number of shards.

The bare loop knows every member's offset beforehand, so it only reads and decodes. All readers run in this process, on
files in the page cache. Only pimm shuffles.
"""

import argparse
import io
import json
import os
import shutil
import tarfile
import tempfile
import warnings
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import yaml
from PIL import Image

from benchmarks.harness import compare, report
from benchmarks.packing import show_growth
from pimm.datasets.sources import WebDatasetShards

FIELDS = dict(image="jpg", context="json[question]", answers="json[answer]")
SHARDS = 4


def write_shard(path, keys, side):
    """Smooth colours with a little noise, which compress about as a photograph does."""
    draws = np.random.default_rng(keys[0])
    with tarfile.open(path, "w") as archive:
        for key in keys:
            smooth = Image.fromarray(draws.integers(240, size=(8, 8, 3), dtype=np.uint8)).resize((side, side))
            jpeg = io.BytesIO()
            Image.fromarray(smooth + draws.integers(8, size=(side, side, 3), dtype=np.uint8)).save(jpeg, "JPEG")
            text = json.dumps({"question": f"What is in picture {key}?", "answer": "Colours."})
            for part, data in (("jpg", jpeg.getvalue()), ("json", text.encode())):
                header = tarfile.TarInfo(f"{key:07}.{part}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))


def bare_loop(paths):
    spans = {}
    for path in paths:
        with tarfile.open(path) as archive:
            spans[path] = [(member.size, member.offset_data) for member in archive]

    def read():
        for path, members in spans.items():
            with open(path, "rb") as file:
                for jpeg, text in zip(members[::2], members[1::2], strict=True):
                    image = Image.open(io.BytesIO(os.pread(file.fileno(), *jpeg))).convert("RGB")
                    yield image, json.loads(os.pread(file.fileno(), *text))

    return read


def by_pimm(paths):
    dataset = WebDatasetShards(paths, "VQASample", FIELDS)
    return lambda: map(dataset.__getitem__, dataset.make_order(0).slots(0, 0, len(dataset)))


def by_webdataset(paths):
    import webdataset

    return lambda: (
        webdataset.WebDataset(list(map(str, paths)), shardshuffle=False).decode("pil").to_tuple("jpg", "json")
    )


def by_energon(paths):
    from megatron import energon
    from megatron.energon.flavors import BaseWebdatasetFactory

    folder, names = paths[0].parent, [path.name for path in paths]
    with redirect_stdout(None):
        BaseWebdatasetFactory.prepare_dataset(folder, names, split_parts_ratio=[("val", 1)], workers=1)
    config = dict(sample_type={"__module__": "megatron.energon", "__class__": "VQASample"}, field_map=FIELDS)
    (folder / ".nv-meta/dataset.yaml").write_text(yaml.safe_dump(config))
    encoder = energon.DefaultTaskEncoder()
    encoder.decoder = energon.SampleDecoder(image_decode="pil")
    workers = energon.WorkerConfig(rank=0, world_size=1, num_workers=0)
    loader = energon.get_loader(
        energon.get_val_dataset(folder, worker_config=workers, batch_size=None, task_encoder=encoder)
    )
    return lambda: loader


def show_speed(folder, samples, side):
    folder.mkdir()
    paths = [folder / f"{shard}.tar" for shard in range(SHARDS)]
    for path, keys in zip(paths, np.array_split(np.arange(samples), SHARDS), strict=True):
        write_shard(path, keys.tolist(), side)
    readers = {"bare read and decode": bare_loop(paths), "pimm, shuffled": by_pimm(paths)}
    for name, module, make in (("webdataset", "webdataset", by_webdataset), ("Energon", "megatron", by_energon)):
        if find_spec(module):
            readers[name] = make(paths)

    def read_all(reader):
        assert sum(1 for _ in reader()) == samples

    seconds = compare({name: lambda reader=reader: read_all(reader) for name, reader in readers.items()}, rounds=9)
    report(f"Samples per second from shards, {side} x {side} pixels", seconds, "0.9x", speed=True)


def show_many(folder, shards):
    folder.mkdir()
    write_shard(folder / "one", [0, 1], 8)
    paths = [str(shutil.copy(folder / "one", folder / f"{number:05}.tar")) for number in range(10 * shards)]

    def first_batch(count):
        dataset = WebDatasetShards(paths[:count], "VQASample", FIELDS)
        return [dataset[index] for index in dataset.make_order(0).slots(0, 0, 32)]

    def uncached(count):
        with patch.dict(os.environ, PIMM_CACHE=tempfile.mkdtemp(dir=folder)):
            first_batch(count)

    first_batch(len(paths))
    for title, function in (("building the indexes", uncached), ("from cached indexes", first_batch)):
        rivals = {f"{n:,} shards": lambda n=n, function=function: function(n) for n in (shards, 10 * shards)}
        show_growth(f"to the first batch, {title}", rivals)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=600)
    parser.add_argument("--sides", type=int, nargs="+", default=[224, 64], help="the images' sizes")
    parser.add_argument("--shards", type=int, default=1000)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as root, patch.dict(os.environ, PIMM_CACHE=root), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Energon warns that there is no GPU to pin memory for.
        for side in args.sides:
            show_speed(Path(root, str(side)), args.samples, side)
        show_many(Path(root, "many"), args.shards)


if __name__ == "__main__":
    main()
