import numpy as np
import torch

from pimm.utils import timer
from pimm.utils.events import EventStorage, get_event_storage


def test_means_of_numbers_tensors_and_arrays():
    with EventStorage() as storage:
        value = torch.tensor(1.0)
        get_event_storage().put_scalar("a", value, n=3)
        storage.put_scalar("a", value.add_(4))
        for counts in ([1, 2], [3, 4]):
            storage.put_scalar("counts", np.array(counts))
    history = storage.history("a")
    assert (history.val, history.avg, history.total, history.count) == (5, 2, 8, 4)
    assert storage.history("counts").total.tolist() == [4, 6] and storage.latest()["a"] == 5
    storage.reset_histories()
    assert history.count == history.avg == 0


def test_the_timer(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timer, "perf_counter", lambda: clock[0])
    watch = timer.Timer()
    for action in (watch.pause, watch.resume, watch.pause):
        clock[0] += 2
        action()
    assert (watch.is_paused(), watch.seconds(), watch.avg_seconds()) == (True, 4, 2)
    watch.reset()
    assert watch.seconds() == 0
