import logging
import threading

from pimm.utils import watchdog
from pimm.utils.watchdog import OperationWatchdog
from tests.support import Points, train


def test_timings_and_summaries(monkeypatch, caplog):
    clock = [0.0]
    monkeypatch.setattr(watchdog, "perf_counter", lambda: clock[0])
    with caplog.at_level(logging.INFO, "pimm"), OperationWatchdog(verbose_interval=600, name="dog") as dog:
        for seconds in (1, 2, 3):
            with dog.watch("read", verbose_first_n=2):
                clock[0] += seconds
        dog.close()
        clock[0] += 600
        dog.inspect()
    assert caplog.messages == [
        "dog: read took 1.000 s",
        "dog: read took 2.000 s",
        "dog: read 3x, mean 2.000 s, max 3.000 s",
    ]


class Stalling(Points):
    reported = threading.Event()

    def __getitem__(self, index):
        assert self.reported.wait(30)
        return super().__getitem__(index)


def test_the_trainer_reports_a_stall_while_it_lasts(tmp_path):
    class Release(logging.Handler):
        def emit(self, record):
            if "loading on rank 0" in record.getMessage() and "self.reported.wait" in record.getMessage():
                Stalling.reported.set()

    logging.getLogger("pimm").addHandler(release := Release())
    try:
        train(tmp_path, data=dict(train=dict(type=Stalling)), watchdog=dict(warning_threshold=0.05))
    finally:
        logging.getLogger("pimm").removeHandler(release)
    assert "Watchdog: loading on rank 0 has run for" in (tmp_path / "train.log").read_text()
