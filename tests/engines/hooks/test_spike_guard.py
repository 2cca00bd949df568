import shlex
from pathlib import Path

import pytest

from pimm.cli import main
from pimm.engines.train import Trainer
from pimm.utils.errors import ConfigError
from tests.support import Points, assert_resumes_everywhere, assert_same, hooks, rows, run_ranks, train

OUTLIER, STEP = 17, 14


class Mislabelled(Points):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"y": sample["y"] + 50 * (index == OUTLIER)}

    def make_order(self, seed):
        return self

    def slots(self, epoch, start, stop):
        """In which the outlier comes at `STEP`."""
        return [(position + OUTLIER - 4 * STEP + 1) % len(self) for position in range(start, stop)]


def settings(*guard, **changes):
    data = dict(train=dict(type=Mislabelled, size=72))
    return dict(epoch=1, data=data, optimizer=dict(type="AdamW", lr=0.01, fused=True), hooks=hooks(*guard)) | changes


def spikes(path):
    return [row["step"] for row in rows(path) if "spike/loss" in row]


def test_it_notes_the_spike_and_changes_nothing(caplog, capsys):
    assert_same(train("my run", **settings(dict(type="SpikeGuard"))), train("plain", **settings()))
    assert spikes("my run") == [STEP]
    command = shlex.split(caplog.text.partition("To see its samples: ")[2].splitlines()[0])
    assert command == ["pimm", "inspect", "my run", "--step", str(STEP)]
    assert main([*command[1:], "--loss"]) == 0
    table = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("0 ")]
    assert max(table, key=lambda row: float(row[2]))[1] == str(OUTLIER)

    assert main(["report", "my run", "plain"]) == 0
    page = Path("report.html").read_text()
    assert 'class="spike c0' in page and 'class="spike c1' not in page and f"--step {STEP}</code>" in page


def skipping(path, strategy="ddp"):
    changes = settings(dict(type="SpikeGuard", skip=True), parallel=dict(strategy=strategy))
    assert_resumes_everywhere(path, steps=[STEP - 2, STEP], **changes)
    assert spikes(path / "straight") == [STEP]


@pytest.mark.parametrize("ranks, strategy", [(1, "ddp"), (2, "ddp"), (2, "fsdp2")])
def test_skipping_equals_skip_steps_on_any_ranks_and_through_a_resume(tmp_path, ranks, strategy):
    from pimm.checkpoint.weights import read_weights

    run_ranks(ranks, skipping, tmp_path, strategy)
    expected = train("expected", **settings(skip_steps=[STEP]))
    assert_same(read_weights(tmp_path / "straight"), expected, tolerance=0 if ranks == 1 else 1e-5)


def test_a_lasting_change_of_level_is_accepted():
    class Shifted(Mislabelled):
        def __getitem__(self, index):
            return Points.__getitem__(self, index) | {"y": self.x[index, :3] + 50 * (self.epoch > 0)}

        def set_epoch(self, epoch):
            self.epoch = epoch

    guard = dict(type="SpikeGuard", skip=True, window=10)
    train("run", **settings(guard, epoch=2, data=dict(train=dict(type=Shifted, size=72))))
    assert spikes("run") == [19, 20, 21, 22, 23]


def test_it_refuses_an_update_that_it_cannot_see():
    class Own(Trainer):
        def run_step(self):
            self.model(self.comm_info["input_dict"])["loss"].backward()
            self.optimizer.step()

    with pytest.raises(ConfigError, match="run_step replaces"):
        train("run", **settings(dict(type="SpikeGuard"), train=dict(type=Own)))
