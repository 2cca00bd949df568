import gc

import pytest

from pimm.utils.errors import SampleError
from tests.support import Points, hooks, train
from tests.tasks.diffusion.denoising import Call


def test_it_collects_at_fixed_steps_alone(tmp_path, monkeypatch):
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(True))
    watch = Call(lambda trainer: (gc.isenabled(), len(collections)))
    trainer = train(tmp_path / "run", hooks=hooks(dict(type="GarbageHandler", interval=3), watch))
    assert trainer.hooks[-1].results == [(False, count) for count in (0, 0, 1, 1, 1, 2)]
    assert gc.isenabled()


def test_collection_is_back_on_after_an_error(tmp_path):
    with pytest.raises(SampleError):
        train(tmp_path / "run", data=dict(train=dict(type=Points, broken=(3,))), hooks=[dict(type="GarbageHandler")])
    assert gc.isenabled()


class Collected(Points):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"collects": gc.isenabled()}


def test_loader_workers_keep_collecting(tmp_path):
    listed = [dict(type="GarbageHandler"), Call(lambda trainer: trainer.comm_info["input_dict"]["collects"].all())]
    trainer = train(tmp_path / "run", data=dict(train=dict(type=Collected)), num_worker=1, hooks=listed)
    assert all(trainer.hooks[-1].results)
