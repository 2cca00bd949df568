"""Shards and checkpoints in object storage, with a delay added to each request, against the local disk.

The server is that of the tests: moto or, with $PIMM_TEST_WEED, SeaweedFS. It and the proxy that adds the delay run on
this machine, so their work is counted against the remote readers. pimm starts each pass with no block in its cache.
"""

import argparse
import io
import multiprocessing
import os
import shutil
import tempfile
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from benchmarks.checkpoint import Heavy
from benchmarks.harness import compare, quiet_folder, report
from benchmarks.workload import settings
from pimm import HookBase
from pimm.config import make_config
from pimm.engines.train import Trainer
from pimm.utils.fs.cache import cache_dir
from tests.storage import client_settings, new_bucket, running_s3, upload
from tests.tasks.language.language import write_tar

BATCH = 32
# Samples, side, noise and JPEG quality. That makes 8 kB and 92 kB a sample.
IMAGES = {"thumbnails": (4096, 224, 8, 75), "photographs": (2048, 448, 44, 90)}


def _serve(pipe, delay):
    with running_s3() as proxy:
        proxy.delay = delay
        pipe.send((proxy.server_port, new_bucket(proxy)))
        pipe.recv()


@contextmanager
def slow_bucket(delay):
    """The proxy has a process of its own, so that it takes no turns with the readers at Python's lock."""
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=_serve, args=(theirs, delay))
    server.start()
    theirs.close()
    port, bucket = ours.recv()
    try:
        with patch.dict(os.environ, client_settings(port)):
            yield bucket
    finally:
        ours.send(None)
        server.join()


def write_shard(path, samples, side, noise, quality):
    draws, members = np.random.default_rng(0), []
    for key in range(samples):
        smooth = Image.fromarray(draws.integers(256 - noise, size=(8, 8, 3), dtype=np.uint8)).resize((side, side))
        pixels = smooth + draws.integers(noise, size=(side, side, 1), dtype=np.uint8)
        Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=quality)
        members += [(f"{key:07}.jpg", jpeg.getvalue()), (f"{key:07}.cls", b"7")]
    write_tar(path, members)


def prepare(sample):
    """A small image model's transform."""
    pixels = np.array(sample["jpg"].resize((112, 112), Image.Resampling.BICUBIC))
    return {"image": torch.from_numpy(pixels).permute(2, 0, 1)}


def by_pimm(shards, workers, folder):
    data = dict(train=dict(type="WebDatasetShards", shards=shards, transform=[prepare]))
    trainer = Trainer(make_config(settings(folder, data=data, batch_size=BATCH, num_worker=workers, epoch=1)))

    def read():
        shutil.rmtree(cache_dir("blocks-v1"), ignore_errors=True)
        started = time.perf_counter()
        samples = sum(step.samples for step in trainer.feed.steps(0, 0))
        return (time.perf_counter() - started) / samples

    return read


def by_webdataset(urls, workers):
    """It streams each shard in one request, as its docs show for object storage."""
    import s3fs
    import webdataset

    signed = [s3fs.S3FileSystem(skip_instance_cache=True).sign(url, 3600) for url in urls]
    source = webdataset.WebDataset(signed, shardshuffle=len(urls)).shuffle(1000).decode("pil").map(prepare)
    loader = torch.utils.data.DataLoader(source, BATCH, num_workers=workers)

    def read():
        started = time.perf_counter()
        samples = sum(len(batch["image"]) for batch in loader)
        return (time.perf_counter() - started) / samples

    return read


def show_reading(kind, root, bucket, args):
    (folder := root / kind).mkdir()
    samples, *form = IMAGES[kind]
    write_shard(folder / "0.tar", (args.samples or samples) // args.shards, *form)
    for number in range(1, args.shards):
        shutil.copy(folder / "0.tar", folder / f"{number}.tar")
    url = upload(folder, f"{bucket}/{kind}")
    with quiet_folder() as scratch:
        readers = {
            "pimm, local disk": by_pimm(str(folder), args.workers, f"{scratch}/a"),
            "pimm, object storage": by_pimm(url, args.workers, f"{scratch}/b"),
        }
        if find_spec("webdataset") and shutil.which("curl"):
            urls = [f"{url}/{path.name}" for path in folder.iterdir()]
            readers["webdataset, object storage"] = by_webdataset(urls, args.workers)
        seconds = compare(readers, args.rounds, warmup=0)
    megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    report(f"Samples per second from {megabytes:.0f} MB of {kind}", seconds, "0.8x, and webdataset's", speed=True)


class Stalls(HookBase):
    """Each save comes when the last is on the local disk, and maybe still being uploaded."""

    def __init__(self, rounds):
        self.rounds, self.seconds = rounds, []

    def after_step(self):
        trainer = self.trainer
        for _ in range(self.rounds + 1):
            started = time.perf_counter()
            trainer.checkpointer.save()
            self.seconds.append(time.perf_counter() - started)
            trainer.checkpointer.destination.saver._join()
        del self.seconds[0]  # That one took its memory.


def show_saving(root, bucket, args):
    seconds, hooks = {}, [dict(type=Stalls, rounds=2 * args.rounds)]
    for name, folder in (("local disk", root / "run"), ("object storage", f"{bucket}/run")):
        changes = dict(model=dict(type=Heavy, megabytes=args.megabytes), hooks=hooks)
        with quiet_folder():
            trainer = Trainer(make_config(settings(str(folder), max_iter=1, **changes)))
            trainer.train()
        seconds[name] = trainer.hooks[0].seconds
    report(f"Stall for a {args.megabytes} MB checkpoint", seconds, "no longer than the local one")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0.03, help="seconds added to each request")
    parser.add_argument("--only", nargs="+", choices=[*IMAGES, "saving"], default=[*IMAGES, "saving"])
    parser.add_argument("--samples", type=int, help="in place of each kind's own number")
    parser.add_argument("--shards", type=int, default=16)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--megabytes", type=int, default=200, help="of the checkpoint")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as root,
        patch.dict(os.environ, PIMM_CACHE=f"{root}/cache"),
        slow_bucket(args.delay) as bucket,
    ):
        for kind in args.only:
            if kind in IMAGES:
                show_reading(kind, Path(root), bucket, args)
            else:
                show_saving(Path(root), bucket, args)


if __name__ == "__main__":
    main()
