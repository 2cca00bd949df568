"""`CachedReplayDataLoader`, without the trainer."""

import itertools
import multiprocessing
import random
import threading
import time
from collections import Counter, UserList
from functools import partial

import pytest
import torch

from pimm.datasets.replay import (
    CachedReplayDataLoader,
    duplicate_batches,
    duplicate_batches_random,
    get_cached_replay_dataloader,
)
from tests.support import Points

THRICE = partial(duplicate_batches, n=3)


def batches(count=7):
    return [{"x": torch.tensor([float(number)])} for number in range(count)]


def noisy(batch):
    return [{"x": batch["x"] + random.random() / 4 + torch.rand(1) / 4} for _ in range(random.randrange(4))]


def noisy_with_generator(batch, generator):
    return [{"x": batch["x"] + torch.rand(1, generator=generator) / 2} for _ in range(3)]


def values(loader, count=None):
    return [batch["x"].tolist() for batch in itertools.islice(loader, count)]


class Counted(UserList):
    def __init__(self):
        super().__init__(batches(30))
        self.reads = []

    def __getitem__(self, number):
        self.reads.append(number)
        return self.data[number]


class Plain:
    def __init__(self, delays=None):
        self.delays = delays

    def __iter__(self):
        for batch in batches():
            time.sleep(self.delays.random() / 300 if self.delays else 0)
            yield batch


class Stateful:
    def __init__(self, count=7):
        self.count, self.position, self.passes, self.reads = count, 0, 0, []

    def __iter__(self):
        while self.position < self.count:
            self.reads.append(self.position)
            self.position += 1
            yield {"x": torch.tensor([self.position - 1.0 + 100 * self.passes])}
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


def shuffled():
    return torch.utils.data.DataLoader([{"x": float(number)} for number in range(7)], shuffle=True)


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = set(threading.enumerate())
    yield
    assert [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("pimm")] == []
    assert multiprocessing.active_children() == []


def test_each_entry_comes_once_and_passes_differ():
    loader = CachedReplayDataLoader(batches(), 8, THRICE, concat_size=2, seed=0)
    first, second = values(loader), values(loader)
    assert len(loader) == len(first) == 11 and first != second
    assert Counter(sum(first, [])) == Counter(sum(second, [])) == dict.fromkeys(range(7), 3)
    fractional = CachedReplayDataLoader(batches(), 8, partial(duplicate_batches_random, n=2.5))
    assert {len(values(fractional)) for _ in range(5)} == {len(fractional)} == {17}
    with pytest.raises(TypeError, match="Pass copies"):
        len(CachedReplayDataLoader(batches(), 8, noisy))
    assert values(CachedReplayDataLoader([], 8, THRICE)) == []


@pytest.mark.parametrize("function", [noisy, noisy_with_generator])
def test_timing_changes_nothing_and_the_consumer_s_draws_are_undisturbed(function):
    expected = values(CachedReplayDataLoader(Plain(), 5, function, seed=3))
    assert expected != values(CachedReplayDataLoader(Plain(), 5, function, seed=4))
    for delays in map(random.Random, range(4)):
        torch.manual_seed(0)
        seen, draws = [], []
        for batch in CachedReplayDataLoader(Plain(delays), 5, function, seed=3):
            time.sleep(delays.random() / 1000)
            seen.append(batch["x"].tolist())
            draws.append(torch.rand(()))
        torch.manual_seed(0)
        assert seen == expected and draws == [torch.rand(()) for _ in draws]


@pytest.mark.parametrize("source", [batches, Plain, Stateful, shuffled])
@pytest.mark.parametrize("function", [noisy, noisy_with_generator])
def test_resume_at_every_position(source, function):
    def make(seed):
        return CachedReplayDataLoader(source(), 4, function, concat_size=2, seed=seed)

    straight = make(1)
    passes = [values(straight) for _ in range(3)]
    for stop in range(len(passes[1]) + 1):
        with make(1) as first:
            values(first)
            head = values(first, stop)
        assert "tensor" not in repr(first.state_dict())
        with make(99) as second:
            second.load_state_dict(first.state_dict())
            assert [head + values(second), values(second)] == passes[1:]


@pytest.mark.parametrize("make", [Counted, partial(Stateful, 30)])
def test_a_refill_reads_only_what_was_cached(make):
    with CachedReplayDataLoader(make(), 8, THRICE, seed=0) as first:
        iterator = iter(first)
        values(iterator, 50)
        state, rest = first.state_dict(), values(iterator)
    with CachedReplayDataLoader(source := make(), 8, THRICE) as second:
        second.load_state_dict(state)
        assert values(second) == rest
    assert source.reads == sorted({int(value) for (value,) in rest}) != list(range(source.reads[0], 30))


@pytest.mark.parametrize("concat_size", [1, 2])
def test_a_served_batch_is_private(concat_size):
    source = [{"x": torch.zeros(1), "inner": {"list": [[0]]}} for _ in range(2)]
    for batch in itertools.chain(CachedReplayDataLoader(source, 4, lambda batch: [batch] * 2, concat_size), source):
        assert not batch["x"].any() and batch["inner"]["list"][0] == [0]
        batch["x"] += 1
        batch["inner"]["list"][0].append(1)


def test_the_cache_fills_first_and_is_bounded_in_entries_and_bytes():
    def first_state(**limits):
        endless = ({"x": torch.zeros(250)} for _ in itertools.count())
        with CachedReplayDataLoader(endless, 30, THRICE, **limits) as loader:
            next(iterator := iter(loader))
            return iterator and loader.state_dict()["cache"]

    assert len(first_state()["slots"]) == 29
    assert len(first_state(max_bytes=4000)["slots"]) == 4 * 3 - 1  # Three copies weigh as much as one.
    assert len(first_state(max_bytes=1)["slots"]) == 2


def join_readers():
    for thread in threading.enumerate():
        if thread.name.endswith("-reader"):
            thread.join()


def failing(after, gate=None):
    yield from batches(after)
    if gate is not None:
        gate.wait()
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("source", "function", "words", "cause"),
    [
        (partial(failing, 0), THRICE, "mine: fetching from the source failed: OSError", OSError),
        (partial(failing, 9), THRICE, "fetching from the source", OSError),
        (batches, lambda batch: 1 / 0, "augmentation function, on batch 0, failed", ZeroDivisionError),
        (batches, lambda batch, generator: batch, "must return a list", TypeError),
    ],
)
def test_errors_name_their_stage(source, function, words, cause):
    with CachedReplayDataLoader(source(), 4, function, name="mine") as loader:
        with pytest.raises(RuntimeError, match=words) as caught:
            values(loader)
        assert isinstance(caught.value.__cause__, cause)


@pytest.mark.parametrize("deliver", [next, lambda iterator: None])
def test_an_error_does_not_wait_for_the_cache_to_empty_and_close_raises_it(deliver):
    gate = threading.Event()
    loader = CachedReplayDataLoader(failing(1, gate), 2, THRICE)
    next(iterator := iter(loader))
    gate.set()
    join_readers()
    with pytest.raises(RuntimeError, match="the disk is gone"):
        deliver(iterator)
        loader.close()
    loader.close()


def test_a_blocked_source_is_reported_and_does_not_hold_up_close(caplog):
    gate = threading.Event()
    with CachedReplayDataLoader(failing(1, gate), 2, THRICE, watchdog=dict(warning_threshold=0.05)) as loader:
        next(iterator := iter(loader))
        while "fetching from the source on rank 0 has run" not in caplog.text:
            time.sleep(0.01)
    assert list(iterator) == [] and "its source is blocked" in caplog.text
    gate.set()
    join_readers()


class Stuck(Points):
    def __getitem__(self, index):
        time.sleep(1000 * (index > 0))
        return super().__getitem__(index)


def test_a_blocked_worker_does_not_outlive_close():
    with CachedReplayDataLoader(torch.utils.data.DataLoader(Stuck(), num_workers=1), 2, THRICE) as loader:
        next(iterator := iter(loader))
    assert multiprocessing.active_children() == [] and list(iterator) == []
    join_readers()


def test_the_factory():
    arguments = dict(dataset=Points(augment=True), batch_size=4, shuffle=True)
    assert type(get_cached_replay_dataloader(**arguments)) is torch.utils.data.DataLoader
    passes = []
    for _ in range(2):
        torch.manual_seed(0)
        with get_cached_replay_dataloader(True, 8, 2, THRICE, **arguments) as loader:
            passes.append(values(loader))
    assert passes[0] == passes[1] and [len(batch) for batch in passes[0]] == [4] * len(loader) == [4] * 9
    with pytest.raises(ValueError, match="concat_size=3 must divide"):
        get_cached_replay_dataloader(True, concat_size=3, **arguments)
