import os
import random
from pathlib import Path

import pytest

from pimm.utils import fs
from pimm.utils.errors import ConfigError, StorageError
from pimm.utils.fs import remote
from pimm.utils.fs.blocks import BLOCK_BYTES
from pimm.utils.fs.cache import cache_dir
from tests.storage import upload

DATA = random.Random(0).randbytes(12 * BLOCK_BYTES + 17)


@pytest.fixture
def url(bucket):
    remote.write(f"{bucket}/my data/é [1].bin", DATA)
    return f"{bucket}/my data/é [1].bin"


def fetches(proxy):
    return [request for request in proxy.requests if request.range]


def test_a_remote_file_reads_like_a_local_one_and_is_fetched_once(url, proxy):
    generator = random.Random(1)
    with fs.open_file(url) as file:
        for _ in range(40):
            start, size = generator.randrange(len(DATA) + 9), generator.randrange(3 * BLOCK_BYTES)
            file.seek(start)
            assert file.read(size) == DATA[start : start + size]
        file.seek(0)
        assert file.read() == DATA
    assert proxy.bytes_sent == len(DATA)


def test_neighbouring_blocks_come_in_one_request(url, proxy):
    assert fs.remote_file(url).read(5, 6 * BLOCK_BYTES) == DATA[5 : 5 + 6 * BLOCK_BYTES]
    assert len(fetches(proxy)) == 1


def test_the_cache_keeps_to_its_limit(url, monkeypatch):
    monkeypatch.setenv("PIMM_CACHE_GB", "0.002")
    for start in range(0, len(DATA), BLOCK_BYTES):
        assert fs.remote_file(url).read(start, 9) == DATA[start : start + 9]
        assert sum(map(os.path.getsize, cache_dir("blocks-v1").iterdir())) <= 2e6
    with fs.open_file(url) as file:
        assert file.read() == DATA


def test_a_block_that_was_cut_short_is_fetched_again(url):
    fs.remote_file(url).read(0, 9)
    next(cache_dir("blocks-v1").iterdir()).write_bytes(b"")
    assert fs.remote_file(url).read(0, 9) == DATA[:9]


def test_two_versions_of_a_file_are_never_mixed(url):
    fs.remote_file(url).read(0, 9)
    remote.write(url, DATA[::-1])
    with pytest.raises(StorageError, match="was changed or removed"):
        fs.remote_file(url).read(BLOCK_BYTES, 9)
    assert fs.as_path(url).is_file() and fs.remote_file(url).read(0, 9) == DATA[::-1][:9]


def test_a_folder_is_listed_alike_here_and_there(bucket):
    for name in ("b.txt", "a b.TXT", "sub/é.txt"):
        fs.write_atomically(Path("data", name), b"x")
    there = upload("data", f"{bucket}/data")
    for recursive in (False, True):
        here = [path.replace(os.path.abspath("data"), there) for path in fs.list_files("data", recursive)]
        assert fs.list_files(f"{there}/", recursive) == here and len(here) == 2 + recursive
    assert fs.list_files(f"{bucket}/dat") == fs.list_files("dat") == []
    with pytest.raises(FileNotFoundError):
        fs.open_file(f"{there}/c.txt")


@pytest.mark.parametrize("fault", ["503", "drop", "cut"])
def test_a_passing_fault_goes_unnoticed(url, proxy, fault):
    faults = [fault]
    proxy.fault = lambda request: faults.pop() if faults and request.range else None
    assert fs.remote_file(url).read(0, 9) == DATA[:9] and not faults


def test_a_lasting_fault_is_not_a_missing_file(url, proxy):
    proxy.fault = lambda request: "503"
    with pytest.raises(StorageError, match="could not be read"):
        fs.as_path(url).exists()


def test_a_url_with_a_password_or_an_unknown_scheme_is_refused():
    with pytest.raises(ConfigError, match="holds a password") as caught:
        fs.open_file("memory://me:hunter2@127.0.0.1/data")
    assert "hunter2" not in str(caught.value)
    with pytest.raises(ConfigError, match="Protocol not known"):
        fs.open_file("s4://bucket/data")
