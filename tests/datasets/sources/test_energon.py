import json
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from pimm.datasets.multimodal import VQASample, energon_task_encoder
from pimm.datasets.sources import EnergonDataset
from pimm.utils.errors import ConfigError
from tests.tasks.language.language import byte_encoder, image_bytes, picture, write_tar

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
FIELDS = dict(image="jpg,png", context="json[qa][0][q]", answers="json[qa][0][a]")


def save(path, **content):
    Path(path).write_text(yaml.safe_dump(content))


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Three shards of six samples, prepared by Energon itself."""
    from megatron.energon.flavors import BaseWebdatasetFactory

    folder = tmp_path_factory.mktemp("energon")
    (folder / "parts").mkdir()
    for shard in range(3):
        members = []
        for n in range(6 * shard, 6 * shard + 6):
            text = json.dumps({"qa": [{"q": "?" * (1 + n % 7), "a": str(n)}]})
            members += [(f"{n:03}.png", image_bytes(picture(n, 4 + n % 2 * 4))), (f"{n:03}.json", text.encode())]
        write_tar(folder / f"parts/s-{shard}.tar", members)
    splits = [("train", r".*[01]\.tar"), ("val", r".*2\.tar")]
    BaseWebdatasetFactory.prepare_dataset(folder, ["parts/s-{0..2}.tar"], split_parts_patterns=splits, workers=1)
    sample_type = {"__module__": "megatron.energon", "__class__": "VQASample"}
    save(folder / ".nv-meta/dataset.yaml", sample_type=sample_type, field_map=FIELDS)
    return folder


@pytest.fixture(autouse=True)
def data(prepared, isolated):
    shutil.copytree(prepared, "a")


def worker():
    from megatron.energon import WorkerConfig

    return WorkerConfig(rank=0, world_size=1, num_workers=0)


def by_energon(path, split):
    from megatron.energon import get_loader, get_val_dataset

    dataset = get_val_dataset(Path(path).absolute(), split_part=split, worker_config=worker(), batch_size=None)
    return list(get_loader(dataset))


def keys(samples):
    return [sample.__key__ for sample in samples]


def metadataset(path, **splits):
    save(path, __module__="megatron.energon", __class__="MetadatasetV2", splits=splits)


@pytest.mark.parametrize("split", ["train", "val"])
def test_reads_and_encodes_what_energon_does(split):
    ours, theirs, encoder = list(EnergonDataset("a", split)), by_energon("a", split), byte_encoder()
    assert keys(ours) == keys(theirs) and isinstance(ours[0], VQASample)
    mine, other = encoder(ours), encoder(theirs)
    assert all(torch.equal(mine[name], other[name]) for name in ("media", "tokens", "labels"))
    assert not Path(".cache/shards").exists()


def test_a_missing_index_is_built_as_energon_builds_it():
    expected = Path("a/parts/s-2.tar.idx").read_bytes()
    Path("a/parts/s-2.tar.idx").unlink()
    assert len(EnergonDataset("a", "val")) == 6
    assert next(Path(".cache/shards").rglob("*.idx")).read_bytes() == expected


def test_older_metadata_and_exclusions():
    counts = json.loads(Path("a/.nv-meta/.info.json").read_text())["shard_counts"]
    Path("a/.nv-meta/.info.json").unlink()
    save("a/.nv-meta/.info.yaml", shard_counts=counts)
    save("a/.nv-meta/dataset.yaml", __module__="megatron.energon", __class__="VQAWebdataset", field_map=FIELDS)
    exclude = ["parts/s-0.tar", "parts/s-{1..2}.tar/{007..016}"]
    save("a/.nv-meta/split.yaml", split_parts=dict(train=["parts/s-{0..2}.tar"]), exclude=exclude)
    assert keys(EnergonDataset("a")) == ["006", "017"]


def test_crude_and_unknown_types_are_dicts():
    save("a/.nv-meta/dataset.yaml", __class__="CrudeWebdataset")
    assert set(EnergonDataset("a")[0]) == {"__key__", "png", "json"}
    save("a/.nv-meta/dataset.yaml", sample_type={"__class__": "OCRSample"}, field_map=dict(text="json[qa][0][a]"))
    assert EnergonDataset("a")[3] == {"__key__": "003", "text": "3"}


def test_a_sample_loader_runs_only_when_trusted():
    code = "open('ran', 'w').close()\ndef sample_loader(raw):\n    return dict(text=raw['json']['qa'][0]['a'])\n"
    Path("a/.nv-meta/loader.py").write_text(code)
    save("a/.nv-meta/dataset.yaml", sample_type={"__class__": "TextSample"}, sample_loader="loader.py:sample_loader")
    with pytest.raises(ConfigError, match="trust_code=True"):
        EnergonDataset("a")
    assert not Path("ran").exists()
    assert EnergonDataset("a", trust_code=True)[11].text == "11"


def test_metadatasets_blend_by_nested_weights_and_validate_in_turn():
    halves = [dict(path="a", split_part="train", subset=dict(range=bounds)) for bounds in ([0, 6], ["50%", "100%"])]
    metadataset("inner.yaml", train=dict(blend=[halves[0] | dict(weight=10), halves[1] | dict(weight=30)]))
    outer = [dict(path="inner.yaml", weight=2), dict(path="a", split_part="val", weight=2)]
    metadataset("outer.yaml", train=dict(blend=outer))
    dataset = EnergonDataset("outer.yaml")
    assert keys(dataset) == keys(by_energon("outer.yaml", "train"))
    order = dataset.make_order(0)
    assert Counter(index // 6 for index in order.slots(0, 0, len(order))) == {0: 6, 1: 18, 2: 24}
    repeated = [dict(path="a", repetitions=0.5), dict(path="a", split_part="val", repetitions=2)]
    metadataset("epochs.yaml", train=dict(blend_epochized=repeated))
    assert EnergonDataset("epochs.yaml").blend() == ([12, 6], [6, 12])


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (dict(path="meta.yaml"), "includes itself"),
        (dict(path="a", split_part="tset"), "has no 'tset'. It has: "),
        (dict(path="a/parts"), "has no .nv-meta"),
        (dict(join=[]), "'join' is not supported"),
        (dict(blend=[dict(path="a", weight=-1)]), "weight=-1"),
        (dict(blend=[dict(path="a", wieght=1)]), "Did you mean 'weight'"),
        (dict(path="a", subset=dict(range=[0, 99])), "within 12 samples"),
    ],
)
def test_wrong_metadatasets_are_named(train, message):
    metadataset("meta.yaml", train=train)
    with pytest.raises(ConfigError, match=message):
        EnergonDataset("meta.yaml")


def test_fuzzed_metadata_is_read_or_refused_by_name():
    draws = np.random.default_rng(0)
    metadataset("meta.yaml", train=dict(blend=[dict(path="a", weight=2, subset=dict(range=["0%", "50%"]))]))
    files = [Path("meta.yaml"), *(Path("a/.nv-meta", name) for name in (".info.json", "split.yaml", "dataset.yaml"))]
    refused = 0
    for file in files * 40:
        text = file.read_text()
        at, junk = (
            draws.integers(len(text)),
            draws.choice(["", "[", "{", ": ", "- ", "\n", "1", "null", " #", "!!python/"]),
        )
        file.write_text(text[:at] + junk + text[at + draws.integers(9) :])
        try:
            EnergonDataset("meta.yaml")
        except ConfigError:
            refused += 1
        file.write_text(text)
    assert 80 < refused < 160


def test_the_encoder_serves_energons_loader_with_packing_and_restoring():
    from megatron.energon import get_savable_loader, get_train_dataset

    def loader():
        encoder = byte_encoder(packed_sequence=True, packed_sequence_size=96, pad_to_multiple_of=8)
        options = dict(batch_size=2, packing_buffer_size=8, shuffle_buffer_size=4, max_samples_per_sequence=None)
        task_encoder = energon_task_encoder(encoder)
        return get_savable_loader(
            get_train_dataset(Path("a").absolute(), worker_config=worker(), task_encoder=task_encoder, **options)
        )

    first, second = loader(), loader()
    batches = iter(first)
    batch = next(batches)
    assert batch["layout"].packs == 2 and len(batch["layout"].lengths) > 2 and batch["layout"].positions <= 192
    state = first.save_state_rank()
    expected = list(islice(batches, 4))
    second.restore_state_rank(state)
    for ours, theirs in zip(expected, second, strict=False):
        assert ours["__keys__"] == theirs["__keys__"] and torch.equal(ours["tokens"], theirs["tokens"])
    assert torch.equal(first.restore_sample(batch["__restore_key__"])["media"], batch["media"])
