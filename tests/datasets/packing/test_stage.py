import logging
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pimm.datasets import collate_fn, tally
from pimm.datasets.loading.order import ShuffledOrder
from pimm.datasets.multimodal import MultiModalTaskEncoder, TextSample
from pimm.datasets.packing import build_packing, pack_lengths
from pimm.datasets.packing.epochs import DROPPED, PackedOrder
from pimm.datasets.packing.fingerprint import fingerprint
from pimm.datasets.transform import Compose
from pimm.utils.errors import ConfigError, SampleError
from pimm.utils.seeding import seed_host
from tests.tasks.language.language import CHATML, Tokens, byte_encoder, hf_tokenizer, mixed_samples


def stage(dataset, collate=collate_fn, seed=0, max_bad_samples=0, **cfg):
    return build_packing(cfg, dataset, collate, seed, max_bad_samples=max_bad_samples)


def packs_of(order, epoch):
    return order.slots(epoch, 0, len(order))


class Clouds:
    def __init__(self, sizes, transform=None):
        self.sizes, self.transform = sizes, Compose(transform)

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        coord = np.arange(self.sizes[index] * 3, dtype=np.float32).reshape(-1, 3)
        cloud = self.transform({"coord": coord})
        return {"coord": cloud["coord"], "category": np.array([index]), "offset": np.array([len(cloud["coord"])])}


class Counted(Tokens):
    loads = 0

    def __getitem__(self, index):
        Counted.loads += 1
        return super().__getitem__(index)


@pytest.mark.parametrize("longest", [12, 3000], ids=["many ties", "few ties"])
def test_every_pass_holds_each_sample_once_in_new_packs(longest):
    lengths = np.random.default_rng(0).integers(1, longest, 400)
    capacity = 3 * longest
    order = stage(Tokens(lengths), capacity=capacity).order()
    assert len(order) == pack_lengths(lengths, capacity).max() + 1
    passes = [packs_of(order, epoch) for epoch in range(2)]
    for packs in passes:
        assert sorted(index for pack in packs for index in pack) == list(range(400))
        assert all(0 < lengths[pack].sum() <= capacity for pack in packs)
    first, second = ({frozenset(pack) for pack in packs} for packs in passes)
    assert len(first & second) < 0.3 * len(first)
    again = stage(Tokens(lengths), capacity=capacity).order()
    assert again.slots(1, 37, 41) == passes[1][37:41]
    assert packs_of(stage(Tokens(lengths), seed=1, capacity=capacity).order(), 0) != passes[0]


@pytest.mark.parametrize("capacity", [40, 2**15, 10**6])
def test_a_pass_is_the_same_however_its_planning_is_chunked(capacity, monkeypatch):
    rooms = np.random.default_rng(0).integers(-1, 20, 300) * (capacity // 20)
    rooms[rooms < 0] = DROPPED

    def packs():
        return packs_of(PackedOrder(ShuffledOrder(len(rooms), 0), rooms, capacity, 0), 1)

    whole = packs()
    for module in ("packer", "epochs"):
        monkeypatch.setattr(f"pimm.datasets.packing.{module}.CHUNK", 32)
    assert packs() == whole and sorted(sum(whole, [])) == np.flatnonzero(rooms >= 0).tolist()


def test_an_order_that_draws_other_samples_each_pass_is_refused():
    class Drawn(Tokens):
        def make_order(self, seed):
            return self

        def slots(self, epoch, start, stop):
            return [epoch] * (stop - start)

    with pytest.raises(ConfigError, match="same samples in every pass"):
        packs_of(stage(Drawn([1, 2, 3]), capacity=4).order(), 1)


def test_lengths_are_cached_until_the_data_changes():
    def loads(dataset, **cfg):
        Counted.loads = 0
        stage(dataset, **{"capacity": 64, **cfg}).order()
        return Counted.loads

    lengths = list(range(1, 41)) * 10
    assert loads(Counted(lengths)) >= 400
    assert loads(Counted(lengths), capacity=50) < 150
    assert loads(Counted([*lengths[:7], 9, *lengths[8:]])) >= 400
    assert loads(Counted(lengths), cache=False) >= 400
    for file in Path(".cache/lengths").iterdir():
        file.write_bytes(file.read_bytes()[:-40])
    assert loads(Counted(lengths)) >= 400


def test_a_change_that_no_attribute_shows_is_caught_by_measuring_a_few(monkeypatch):
    dataset = Tokens([5] * 100)
    assert len(stage(dataset, capacity=10).order()) == 50
    monkeypatch.setattr(Tokens, "__getitem__", lambda self, index: {"tokens": [1, 2]})
    assert len(stage(dataset, capacity=10).order()) == 20


@pytest.mark.parametrize("attribute", [dict(data_root="data"), dict(source="data/inner")])
def test_the_fingerprint_follows_files_tokenizers_and_settings(attribute):
    folder = SimpleNamespace(**attribute)
    os.makedirs("data/inner")
    prints = [fingerprint(folder)]
    for content in ("a", "ab"):
        Path("data/inner/x").write_text(content)
        prints.append(fingerprint(folder))
    grown = hf_tokenizer()
    grown.add_tokens(["dog"])
    prints += [fingerprint(MultiModalTaskEncoder(t)) for t in (hf_tokenizer(), hf_tokenizer(CHATML), grown)]
    prints += [
        fingerprint(byte_encoder(**o)) for o in ({}, dict(image_tag_type="internvl"), dict(pad_to_multiple_of=8))
    ]
    prints += [fingerprint(lambda x: x + 1), fingerprint(lambda x: x + 2), fingerprint(torch.ones(2).bfloat16())]
    assert len(set(prints)) == len(prints)
    assert fingerprint(MultiModalTaskEncoder(hf_tokenizer())) == prints[3]


def test_the_fingerprint_is_the_same_in_another_process():
    code = "from tests.tasks.language.language import *; "
    code += "from pimm.datasets.packing.fingerprint import fingerprint as f; "
    code += "print(f(byte_encoder(), {'a', 'b', 'c'}))"
    root = Path(__file__).parents[3]
    other = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True, check=True)
    assert other.stdout.strip() == fingerprint(byte_encoder(), {"a", "b", "c"})


def test_a_dataset_that_cannot_be_seen_into_is_not_cached(caplog):
    dataset = Tokens([3, 4])
    dataset.handle = threading.Lock()
    with caplog.at_level(logging.INFO, "pimm"):
        logging.getLogger("pimm").addHandler(caplog.handler)
        stage(dataset, capacity=8).order()
        logging.getLogger("pimm").removeHandler(caplog.handler)
    assert "not cached" in caplog.text and not Path(".cache/lengths").exists()


def test_workers_measure_the_same_lengths():
    dataset = Clouds(range(20, 60), [dict(type="RandomDropout", dropout_ratio=0.3)])
    rooms = [stage(dataset, capacity=99, num_worker=workers, cache=False).order().rooms for workers in (0, 2)]
    assert np.array_equal(*rooms)


def test_measuring_leaves_the_global_generators_alone():
    seed_host(3)
    expected = np.random.rand(), torch.rand(1)
    seed_host(3)
    stage(Clouds([9, 12], [dict(type="RandomDropout")]), capacity=30).order()
    assert (np.random.rand(), torch.rand(1)) == expected


def test_random_lengths_are_planned_at_their_upper_bound():
    sizes = list(range(50, 350))
    dataset = Clouds(sizes, [dict(type="RandomDropout", dropout_ratio=0.4, dropout_application_ratio=0.7)])
    packing = stage(dataset, capacity=1000)
    assert packing.order().rooms.tolist() == sizes


def test_no_room_is_planned_beyond_a_crop(caplog):
    def crop(cloud):
        return {"coord": cloud["coord"][: int(len(cloud["coord"]) * np.random.uniform(0.5, 1))][:100]}

    with caplog.at_level(logging.INFO, "pimm"):
        rooms = stage(Clouds(range(50, 450, 10), [crop]), capacity=1000).order().rooms
    assert rooms.tolist() == [50, 60, 70, 80, 90] + [100] * 35 and "Lengths are random" in caplog.text


def test_a_sample_that_outgrows_its_plan_is_named():
    class Promising(Tokens):
        def sample_length(self, index):
            return 5

        def sample_id(self, index):
            return f"row-{index}"

    dataset = Promising([5, 7])
    with pytest.raises(ConfigError, match=r"row-1\) has length 7, above the 5 planned"):
        stage(dataset, capacity=10).admit(1, dataset[1])
    assert len(stage(dataset, capacity=10, overflow="truncate").admit(1, dataset[1]).tokens) == 5
    [(name, amount, note)] = tally.collect()
    assert (name, amount) == ("truncated_samples", 1) and "row-1" in note


def test_a_sample_over_capacity_is_an_error_or_is_counted():
    dataset = Tokens([4, 30, 6, 11])
    with pytest.raises(ConfigError, match=r"2 of 4 samples are too long. Sample 1 has length 30.*capacity=10"):
        stage(dataset, capacity=10).order()
    dropping = stage(dataset, capacity=10, overflow="drop")
    assert [sorted(pack) for pack in packs_of(dropping.order(), 0)] == [[0, 2]]
    dropping.begin_pass()
    assert tally.collect() == [("dropped_samples", 2, None)]
    cutting = stage(dataset, capacity=10, overflow="truncate")
    assert torch.equal(cutting.admit(1, dataset[1]).tokens, dataset[1]["input_ids"][:10])
    assert tally.collect() == [("truncated_samples", 1, None)]


def test_point_clouds_are_packed_to_a_budget_of_points():
    dataset = Clouds([6, 4, 30])
    packing = stage(dataset, capacity=10, overflow="truncate")
    batch = packing.collate([[packing.admit(i, dataset[i]) for i in pack] for pack in ([0, 1], [2])], [])
    tally.collect()
    assert batch["offset"].tolist() == [6, 10, 20] and batch["category"].tolist() == [0, 1, 2]
    assert batch["coord"][10:, 0].tolist() == list(range(0, 90, 9))
    assert (batch["layout"].lengths, batch["layout"].packs, batch["layout"].capacity) == ((6, 4, 10), 2, 10)


def test_raw_samples_are_encoded_by_the_collate_and_their_tiles_counted():
    encoder, samples = byte_encoder(pad_to_multiple_of=8), mixed_samples()
    packing = stage(samples, encoder, capacity=96)
    for pack in packs_of(packing.order(), 0):
        batch = packing.collate([[packing.admit(index, samples[index]) for index in pack]], [pack])
        assert batch["tokens"].numel() - len(batch["num_media_tiles"]) + 4 * len(batch["media"]) <= 96


def test_length_may_be_a_key_or_a_function_with_ones_own_collate():
    samples = [{"audio": np.zeros(size)} for size in (3, 5, 4, 4)]
    for length in ("audio", lambda sample: len(sample["audio"])):
        packing = stage(samples, lambda batch: {"count": len(batch)}, capacity=8, length=length)
        assert len(packing.order()) == 2
        assert packing.collate([samples[:2]], [[0, 1]])["count"] == 2
    with pytest.raises(ConfigError, match="cannot measure a dict with keys .'audio'."):
        stage(samples, capacity=8).order()


def test_bad_samples_stop_the_run_early_or_keep_a_place():
    samples = [TextSample(text="fine"), TextSample(text=None), TextSample(text="good")]
    with pytest.raises(SampleError, match="(?s)1 of 3 samples.*The first is sample 1.*must be text"):
        stage(samples, byte_encoder(), capacity=20).order()
    [pack] = packs_of(stage(samples, byte_encoder(), max_bad_samples=1, capacity=20).order(), 0)
    assert sorted(pack) == [0, 1, 2]


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({}, "missing argument 'capacity'"),
        (dict(capacity=0), "capacity=0"),
        (dict(capacity="8"), "must be an integer"),
        (dict(capacity=8, overflo="drop"), "Did you mean 'overflow'"),
        (dict(capacity=8, overflow="cut"), "overflow='cut'"),
        (dict(capacity=8, length="tokens"), "measures its samples"),
        (dict(capacity=9), "packed_sequence_size=8 differs"),
    ],
)
def test_wrong_settings_are_named(cfg, message):
    with pytest.raises(ConfigError, match=message):
        stage([], byte_encoder(packed_sequence_size=8), **cfg)
