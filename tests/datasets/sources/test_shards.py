import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import random
import resource
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pimm.datasets import collate_fn
from pimm.datasets.multimodal import InterleavedSample
from pimm.datasets.packing import build_packing
from pimm.datasets.packing.fingerprint import fingerprint
from pimm.datasets.sources import DamagedSampleError, WebDatasetShards, WeightedBlend
from pimm.datasets.sources.local_order import LocalOrder
from pimm.utils.errors import ConfigError
from tests.tasks.language.language import Tokens, byte_encoder, image_bytes, picture, write_tar


def array_bytes(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def simple_members(count=5):
    return [(f"{n}.{part}", f"{n}".encode() * 3) for n in range(count) for part in ("cls", "txt")]


def outcomes(dataset):
    """Each sample, or the error that it gives."""
    results = []
    for index in range(len(dataset)):
        try:
            results.append(dataset[index])
        except DamagedSampleError as error:
            results.append(str(error))
    return results


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_reads_what_webdataset_reads(format):
    import webdataset

    members = [("a", None)]
    for key in ("000", "a/b.c/001", "dé jà/002", "long" * 20 + "/" + "er" * 30):
        members += [
            (f"{key}.front.JPG", image_bytes(picture(len(key), 9, 7), "JPEG")),
            (f"{key}.txt", f"text of {key}".encode()),
            (f"{key}.cls", b"7\n"),
            (f"{key}.json", b'{"a": [1, "]"]}'),
            (f"{key}.npy", array_bytes(np.save, np.arange(6).reshape(2, 3))),
            (f"{key}.npz", array_bytes(np.savez, x=np.ones(2))),
            (f"{key}.bin", bytes(range(256)) * 2),
        ]
    for number in range(2):
        write_tar(f"train-{number:03}.tar", members, format)
    ours = list(WebDatasetShards("train-{000..001}.tar"))
    theirs = list(webdataset.WebDataset("train-{000..001}.tar", shardshuffle=False).decode("pil"))
    assert len(ours) == len(theirs) == 8
    for mine, other in zip(ours, theirs, strict=True):
        other = {part: value for part, value in other.items() if part == "__key__" or not part.startswith("__")}
        np.testing.assert_equal(*({**sample, "front.jpg": np.array(sample["front.jpg"])} for sample in (mine, other)))


def test_archives_from_macos_read_like_clean_ones():
    clean = [(f"./d/{name}", data) for name, data in simple_members()]
    noisy = [entry for name, data in clean for entry in ((name.replace("d/", "d/._"), b"x"), (name, data))]
    noisy += [("./d/.DS_Store", b"x"), ("README", b"x")]
    os.mkdir("dé jà [1]")
    write_tar("dé jà [1]/A.TAR", noisy)
    Path("dé jà [1]/._A.TAR").write_bytes(b"junk")
    assert list(WebDatasetShards("dé jà [1]")) == list(WebDatasetShards(write_tar("clean.tar", clean)))


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz"])
def test_members_may_come_in_any_order_and_compressed(suffix):
    members = simple_members(9)
    expected = list(WebDatasetShards(write_tar("sorted.tar", members)))
    random.Random(0).shuffle(members)
    data = Path(write_tar("shuffled.tar", members)).read_bytes()
    os.mkdir("data")
    compress = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}[suffix]
    Path(f"data/a.tar{suffix}").write_bytes(compress(data))
    built, cached = WebDatasetShards("data"), WebDatasetShards("data")
    assert sorted(built, key=lambda sample: sample["__key__"]) == expected and list(cached) == list(built)
    assert built.sample_id(0).endswith(f"a.tar{suffix}/{members[0][0][0]}")


def test_few_file_descriptors_are_enough_and_none_left_is_no_damage():
    for number in range(150):
        write_tar(f"{number}.tar", simple_members(1))
    dataset, unread = WebDatasetShards("{1..149}.tar"), WebDatasetShards("0.tar")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 80, limits[1]))
        assert [sample["cls"] for sample in dataset] == [0] * 149
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        with pytest.raises(ConfigError, match="ulimit -n"):
            unread[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_arrays_and_images_of_unusual_types():
    floats = image_bytes(Image.fromarray(np.array([[0, 0.5, 1.02]], "f4")), "TIFF")
    write_tar("a.tar", [("0.npy", array_bytes(np.save, np.ones(3, ">f4"))), ("0.tiff", floats)])
    sample = WebDatasetShards("a.tar")[0]
    assert collate_fn([sample["npy"]]).sum() == 3 and np.asarray(sample["tiff"])[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize("field_map", [None, dict(messages="json[conversations]", images="jpg,png")])
def test_llava_records_in_shards_with_text_alone_among_them(field_map):
    def record(question, **more):
        turns = [{"from": "human", "value": question}, {"from": "gpt", "value": "yes"}]
        return json.dumps({"conversations": turns, **more}).encode()

    image = image_bytes(picture())
    members = [("0.json", record("<image>\ncat?", image="coco/7.jpg")), ("0.png", image), ("1.json", record("hi"))]
    write_tar("a.tar", [*members, ("2.png", image), ("2.json", record("cat?"))])
    dataset = WebDatasetShards("a.tar", field_map and "ConversationSample", field_map, encoder=byte_encoder())
    assert [(len(sample.images), int(sample.loss_mask.sum())) for sample in dataset] == [(1, 4), (0, 4), (1, 4)]


def test_field_map():
    text = json.dumps({"qa": [{"q": "Why?"}]}).encode()
    write_tar("a.tar", [("k.png", image_bytes(picture())), ("k.json", text), ("k.unused.jpg", b"no image")])
    dataset = WebDatasetShards("*.tar", "InterleavedSample", dict(sequence=["json[x],json[qa][0][q]", "jpg,PNG"]))
    sample = dataset[0]
    assert isinstance(sample, InterleavedSample) and (sample.__key__, sample.sequence[0]) == ("k", "Why?")
    assert np.array_equal(sample.sequence[1], picture())
    assert pickle.loads(pickle.dumps(dataset))[0] == sample
    [error] = outcomes(WebDatasetShards("a.tar", "TextSample", dict(text="txt")))
    assert "a.tar/k: it has no txt for the field text. Its parts are png, json" in error


def test_the_index_is_cached_away_from_the_data_and_follows_it(monkeypatch):
    os.mkdir("data")
    write_tar("data/a.tar", simple_members(3))
    first = WebDatasetShards("data")
    assert os.listdir("data") == ["a.tar"]
    with monkeypatch.context() as patch:
        patch.setattr("pimm.datasets.sources.tar.sample_starts", None)
        assert len(WebDatasetShards("data")) == 3 and fingerprint(WebDatasetShards("data")) == fingerprint(first)
    shutil.copy(next(Path(".cache/shards").rglob("*.idx")), "data/a.tar.idx")
    write_tar("data/a.tar", simple_members(30))
    assert len(WebDatasetShards("data")) == 30 and fingerprint(WebDatasetShards("data")) != fingerprint(first)
    assert "has changed" in outcomes(first)[0]
    monkeypatch.setenv("PIMM_CACHE", "data/a.tar/not a folder")
    assert WebDatasetShards("data")[29]["cls"] == 292929


def test_damage_costs_only_the_samples_that_it_touches():
    whole = Path(write_tar("a.tar", simple_members())).read_bytes()
    good = outcomes(WebDatasetShards("a.tar"))

    def damaged(name, data):
        Path(name).write_bytes(data)
        return outcomes(WebDatasetShards(name))

    for header in (2 * 2048, 2 * 2048 + 1024):
        found = damaged(f"{header}.tar", whole[: header + 130] + b"!" + whole[header + 131 :])
        assert found[:2] + found[3:] == good[:2] + good[3:]
        assert found[2].endswith(f"{header}.tar/2: the tar header at byte {header} is damaged")
    found = damaged("cut.tar", whole[: 3 * 2048 + 513])
    assert found[:3] == good[:3] and found[3].endswith("cut.tar/3: the shard is cut short within 3.cls")
    found = damaged("edge.tar", whole[: 3 * 2048])
    assert found[:3] == good[:3] and "no end mark" in found[3]
    assert "cut short" in damaged("empty.tar", b"")[0]
    assert damaged("twice.tar", whole + whole) == good + good
    assert "a.tar/k: part jpg" in outcomes(WebDatasetShards(write_tar("a.tar", [("k.jpg", b"\xff\xd8\xff")])))[0]


def test_limits_refuse_before_decoding():
    huge_array = array_bytes(np.save, np.zeros(1)).replace(b"(1,), }        ", b"(999999999,), }")
    members = [
        ("0.bin", bytes(3000)),
        ("1.png", image_bytes(Image.new("1", (200, 200)))),
        ("2.json", b"[" * 300),
        ("3.npz", array_bytes(np.savez_compressed, np.zeros(9999))),
        ("4.npy", huge_array),
        ("5.json", json.dumps(['\\"[{' * 300]).encode()),
    ]
    found = outcomes(WebDatasetShards(write_tar("a.tar", members), limits=dict(max_member_bytes=2000, max_pixels=9999)))
    expected = ["max_member_bytes=2000", "max_pixels=9999", "max_json_depth=200", "max_member_bytes", "cannot hold"]
    assert all(text in error for text, error in zip(expected, found, strict=False))
    assert found[5]["json"] == ['\\"[{' * 300]


def test_pickles_are_decoded_only_on_request():
    objects = array_bytes(np.save, np.array([{}], dtype=object))
    write_tar("a.tar", [("0.pkl", pickle.dumps({"a": 1})), ("1.npy", objects)])
    raw, error = outcomes(WebDatasetShards("a.tar"))
    assert raw["pkl"] == pickle.dumps({"a": 1}) and "allow_pickle" in error
    with pytest.raises(ConfigError, match="allow_pickle=True"):
        WebDatasetShards("a.tar", field_map=dict(x="pkl[a]"))
    assert WebDatasetShards("a.tar", field_map=dict(x="pkl[a]"), allow_pickle=True)[0]["x"] == 1


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_fuzzed_shards_give_samples_or_named_errors(format):
    members = [("é" * 60 + name, data) for name, data in simple_members(3)] + [("9.json", b'{"a": [1]}')]
    whole = Path(write_tar("whole.tar", members, format)).read_bytes().rstrip(b"\0") + bytes(2000)
    draws, kinds = random.Random(0), Counter()
    for turn in range(150):
        data = bytearray(whole[: draws.choice([None, None, draws.randrange(len(whole))])])
        for _ in range(draws.randrange(6) if data else 0):
            at = min(draws.randrange(0, len(data), 512) + draws.choice([0, 2, 124, 130, 150, 156]), len(data) - 1)
            data[at : at + 2] = draws.choice([b"-1", b"77", b"\x80\xff", b"x ", b"\0\0", b""])
            if draws.random() < 0.7:  # Past the checksum, to the fields behind it.
                start = at - at % 512
                data[start + 148 : start + 156] = b" " * 8
                data[start + 148 : start + 156] = b"%06o\0 " % sum(data[start : start + 512])
        Path(f"{turn}.tar").write_bytes(data)
        for outcome in outcomes(WebDatasetShards(f"{turn}.tar")):
            assert isinstance(outcome, dict) or f"{turn}.tar/" in outcome
            kinds[type(outcome)] += 1
    assert min(kinds[dict], kinds[str]) > 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(shards="a-{0..1}.tar"), "found no .tar file at .*a-1.tar"),
        (dict(shards="packed.tar.gz"), "cannot unpack .*packed.tar.gz"),
        (dict(shards="pipe:cat a-0.tar"), "local path"),
        (dict(sample_type="VqaSample", field_map={}), "Did you mean 'VQASample'"),
        (dict(sample_type="TextSample"), "needs a field_map"),
        (dict(sample_type="TextSample", field_map=dict(txt="txt")), "Did you mean 'text'"),
        (dict(field_map=dict(text="json[a")), r"json\[a"),
        (dict(limits=dict(max_pixel=1)), "Did you mean 'max_pixels'"),
        (dict(shuffle_block=0), "shuffle_block=0"),
    ],
)
def test_wrong_settings_are_named(arguments, message):
    Path("packed.tar.gz").write_bytes(gzip.compress(Path(write_tar("a-0.tar", simple_members())).read_bytes())[:99])
    with pytest.raises(ConfigError, match=message):
        WebDatasetShards(**{"shards": "a-0.tar", **arguments})


def stretches(indices, size):
    return len({index // size for index in indices})


@pytest.mark.parametrize("size", [1, 31, 20_003])
def test_the_shuffle_is_whole_local_and_seekable(size):
    order = LocalOrder([size], [size], 0, 32, 512)
    passes = [order.slots(epoch, 0, size) for epoch in range(2)]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(size))
    assert LocalOrder([size], [size], 0, 32, 512).slots(1, size // 2, size // 2 + 700) == passes[1][size // 2 :][:700]
    if size > 1000:
        assert passes[0] != passes[1] and stretches(passes[0][:500], 32) <= 34 and stretches(passes[0][:32], 32) > 10
        assert abs(np.corrcoef(passes[0], range(size))[0, 1]) < 0.15


def test_packing_keeps_reads_local():
    class Blocked(Tokens):
        def make_order(self, seed):
            return LocalOrder([len(self)], [len(self)], seed, 64, 256)

        def sample_length(self, index):
            return self.lengths[index]

    dataset = Blocked(np.random.default_rng(0).integers(1, 9, 20_000).tolist())
    order = build_packing(dict(capacity=16), dataset, collate_fn, 0).order()
    indices = [index for pack in order.slots(0, 2000, 2100) for index in pack]
    assert stretches(indices, 64) < 0.3 * stretches(np.random.default_rng(0).integers(0, 20_000, len(indices)), 64)


def test_a_blend_draws_by_weight_throughout_the_pass():
    blend = WeightedBlend(
        [[("a", n) for n in range(1000)], [("b", n) for n in range(70)], [0]], [3, 1, 0], shuffle_window=200
    )
    order = blend.make_order(0)
    drawn = [blend[index] for index in order.slots(0, 0, len(order))]
    assert len(blend) == 1071 and len(drawn) == 1333 and len(set(drawn)) == 1070
    assert {count for (name, _), count in Counter(drawn).items() if name == "b"} == {4, 5}
    assert all(40 < sum(name == "b" for name, _ in drawn[start : start + 200]) < 60 for start in range(0, 1100, 200))
    with pytest.raises(ConfigError, match="weights"):
        WeightedBlend([[1], [2]], [1, -1])
