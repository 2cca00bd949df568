import itertools

import numpy as np
import pytest

from pimm.datasets import collate_fn, tally
from pimm.datasets.loading.stream import SeededStream
from pimm.datasets.packing import build_packing
from pimm.utils.errors import ConfigError, SampleError


class Plain:
    """Lengths are random, and every seventh sample is too long."""

    def __init__(self, size):
        self.size, self.loads = size, 0

    def sample(self, number):
        self.loads += 1
        return {"input_ids": [number] * (40 if number % 7 == 3 else np.random.randint(1, 15))}

    def __iter__(self):
        return map(self.sample, range(self.size))


class Stateful(Plain):
    """Numbers go on from pass to pass."""

    number = 0
    end = None

    def __iter__(self):
        self.end = self.end or self.number + self.size
        while self.number < self.end:
            self.number += 1
            yield self.sample(self.number - 1)
        self.end = None

    def state_dict(self):
        return {"number": self.number, "end": self.end}

    def load_state_dict(self, state):
        vars(self).update(state)


def packed(dataset, overflow="drop", buffer_size=10):
    cfg = dict(capacity=24, buffer_size=buffer_size, overflow=overflow)
    return build_packing(cfg, dataset, collate_fn, 0).stream(SeededStream(dataset, 0))


def record(stream, first_epoch=0):
    """(epoch to go on with, tokens, events, state) after each pack, and after each pass."""
    for epoch in range(first_epoch, 2):
        for _, samples in stream.read(epoch):
            yield epoch, [sample.tokens.tolist() for sample in samples], tally.collect(), stream.state_dict()
        yield epoch + 1, None, tally.collect(), stream.state_dict()


@pytest.mark.parametrize("kind", [Plain, Stateful])
@pytest.mark.parametrize("size", [40, 47])
def test_resumes_exactly_from_every_pack(kind, size):
    straight = list(record(packed(kind(size))))
    for done, (epoch, _, _, state) in enumerate(straight, 1):
        stream = packed(kind(size))
        stream.load_state_dict(state)
        assert list(record(stream, epoch)) == straight[done:]


def test_each_sample_comes_once_from_a_bounded_buffer_in_full_packs():
    dataset, seen, used = Plain(700), [], []
    for _, samples in packed(dataset, buffer_size=20).read(0):
        seen += [int(sample.tokens[0]) for sample in samples]
        used.append(sum(len(sample.tokens) for sample in samples))
        assert dataset.loads - min(seen[-len(samples) :]) <= 40
    assert sorted(seen) == [number for number in range(700) if number % 7 != 3]
    assert tally.collect() == [("dropped_samples", 1, None)] * 100
    assert max(used) <= 24 and np.mean(used) > 0.96 * 24


def test_an_endless_stream_in_which_nothing_fits_is_an_error(monkeypatch):
    monkeypatch.setattr("pimm.datasets.packing.stream._MOST_UNUSABLE", 25)
    monkeypatch.setattr(Plain, "__iter__", lambda self: itertools.repeat({"input_ids": [1] * 40, "__key__": "long"}))
    with pytest.raises(SampleError, match="25 samples before sample long .*capacity=24"):
        next(packed(Plain(9)).read(0))
    tally.collect()


def test_a_long_sample_is_named():
    with pytest.raises(ConfigError, match="Sample 3 has length 40"):
        next(packed(Plain(9), "error").read(0))
