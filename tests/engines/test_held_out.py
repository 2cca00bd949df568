"""Held-out data is held out, counts once, and the training data stays what it was."""

import os
from pathlib import Path

import pytest
import torch

from pimm import HookBase
from pimm.cli import main
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from tests.support import Net, Points, assert_same, hooks, run_ranks, train, train_until

EVALUATED = hooks(dict(type="ClsEvaluator"))


class Files(Points):
    """One sample for each file that matches."""

    def __init__(self, folder, pattern="*"):
        self.files = sorted(Path(folder).glob(pattern))
        super().__init__(len(self.files))

    def source_files(self):
        return self.files

    def sample_id(self, index):
        return os.path.realpath(self.files[index])


@pytest.fixture
def files():
    Path("data").mkdir()
    for number in range(12):
        Path(f"data/{number:02d}.txt").write_text(f"sample {number}")
    return dict(type=Files, folder="data")


class Splittable(Points):
    def __init__(self, split="train"):
        super().__init__(12 if split == "train" else 5)


def test_a_forgotten_split_is_refused():
    data = dict(train=dict(type=Splittable, split="train"), val=dict(type=Splittable))
    with pytest.raises(ConfigError, match="data.val is the same dataset as data.train"):
        train("run", data=data, hooks=EVALUATED)
    assert not Path("run").exists()


def test_an_entry_with_nothing_to_forget_may_be_repeated():
    train("run", data=dict(train=dict(type=Points), val=dict(type=Points)), hooks=EVALUATED)
    assert "its scores are those of the training data" in Path("run/train.log").read_text()


def test_shared_samples_are_named_and_may_be_meant(files):
    Path("link").symlink_to("data")
    data = dict(train=files, val=dict(type=Files, folder="link", pattern="1*"))
    with pytest.raises(ConfigError, match=r"holds training samples, such as .*10\.txt"):
        train("run", data=data, hooks=EVALUATED)
    assert train("run", data=data | dict(allow_overlap=True), hooks=EVALUATED).global_step == 6


def test_a_resume_and_inspect_on_other_data_are_refused_by_name(files, capsys):
    train_until(2, "run", data=dict(train=files))
    file = Path("data/07.txt")
    before = file.stat()
    file.write_text("sample X")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ConfigError, match=r"changed: 07\.txt.*weight="):
        train("run", data=dict(train=files), resume=True)
    assert main(["inspect", "run"]) == 2
    assert "changed: 07.txt" in capsys.readouterr().err
    assert train("run", data=dict(train=files), resume=True, allow_changed_data=True).global_step == 6


def test_data_that_has_only_moved_is_the_same(files):
    straight = train("straight", data=dict(train=files))
    train_until(2, "run", data=dict(train=files))
    Path("data").rename("elsewhere")
    assert_same(train("run", data=dict(train=files | dict(folder="elsewhere")), resume=True), straight)


class OwnLoop(HookBase):
    def __init__(self):
        self.trained = []

    def before_step(self):
        self.trained += self.trainer.comm_info["input_dict"]["index"].tolist()

    def after_epoch(self):
        self.validated = [index for batch in self.trainer.val_loader for index in batch["index"].tolist()]


class Unsplit(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Points()[index] for index in range(12))


def seen_on_rank():
    data = dict(train=dict(type=Unsplit), val=dict(type=Points, size=5))
    hook = train("run", epoch=1, data=data, hooks=[dict(type=OwnLoop)]).hooks[0]
    return comm.all_gather(hook.trained), comm.all_gather(hook.validated)


def test_two_ranks_see_each_sample_once_of_a_stream_and_in_a_user_s_validation_loop():
    trained, validated = run_ranks(2, seen_on_rank)[0]
    assert sorted(trained[0] + trained[1]) == list(range(12))
    assert sorted(validated[0] + validated[1]) == list(range(5))


class Switching(Net):
    def train(self, mode=True):
        self.noise = 0.1 if mode else 0.0
        return super().train(mode)


def test_validation_gives_the_model_back_through_its_own_train():
    data = dict(train=dict(type=Points), val=dict(type=Points, size=5))
    trainer = train("run", model=dict(type=Switching), data=data, hooks=EVALUATED)
    assert trainer.module.noise == 0.1
