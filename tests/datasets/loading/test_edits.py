"""What a hook does to a dataset between rounds reaches the workers, and validation sees the same samples each time."""

import pytest
import torch

from pimm import HookBase
from pimm.datasets.concat import ConcatDataset
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.datasets.sources import WeightedBlend
from pimm.utils.errors import ConfigError
from tests.engines.test_resume import Counting, Seekable
from tests.engines.test_subclasses import NominalEpoch
from tests.engines.test_train import Recorder
from tests.support import Points, assert_resumes_everywhere, assert_same, hooks, train


def shifted(base):
    """`base`, whose targets are the number that lies deep inside it, and that its state holds too."""

    class Shifted(base):
        def __init__(self):
            super().__init__()
            self.deep = [[[[[[{"shift": torch.zeros(100)}]]]]]]

        @property
        def shift(self):
            return self.deep[0][0][0][0][0][0]["shift"]

        def relabel(self, sample):
            return sample | {"y": self.shift[:3].clone()}

    class Indexed(Shifted):
        def __getitem__(self, index):
            return self.relabel(super().__getitem__(index))

    class Stream(Shifted):
        def __iter__(self):
            return map(self.relabel, super().__iter__())

    class Stateful(Stream):
        def state_dict(self):
            return super().state_dict() | {"shift": self.shift.tolist()}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.shift[:] = torch.tensor(state["shift"])

    return {Points: Indexed, Seekable: Stateful}.get(base, Stream)


class Relabel(HookBase):
    def __init__(self, replaces=False):
        self.replaces = replaces

    def before_epoch(self):
        loader = self.trainer.train_loader
        if self.replaces:
            loader.dataset = type(loader.dataset)()
        loader.dataset.shift[:] = self.trainer.epoch + 1

    def before_step(self):
        assert (self.trainer.comm_info["input_dict"]["y"] == self.trainer.epoch + 1).all()


@pytest.mark.parametrize("base", [Points, Counting, Seekable, NominalEpoch])
def test_an_edit_in_place_reaches_the_next_step(tmp_path, base):
    changes = dict(data=dict(train=dict(type=shifted(base))), hooks=hooks(dict(type=Relabel)), epoch=3)
    straight = assert_resumes_everywhere(tmp_path, steps=[3, 4], **changes, num_worker=1)
    assert_same(train(tmp_path / "alone", **changes), straight)


@pytest.mark.parametrize("base", [Points, Counting, Seekable])
def test_under_replay_too(tmp_path, base):
    data = dict(train=dict(type=shifted(base)), replay=dict(augment=dict(type="duplicate_batches", n=2)))
    assert_resumes_everywhere(tmp_path, steps=[6, 7], without=["wait"], data=data, hooks=hooks(dict(type=Relabel)))


@pytest.mark.parametrize("base", [Points, Counting])
def test_a_dataset_may_be_replaced(tmp_path, base):
    changes = dict(data=dict(train=dict(type=shifted(base))), hooks=hooks(dict(type=Relabel, replaces=True)))
    assert_same(train(tmp_path / "a", **changes, num_worker=1), train(tmp_path / "b", **changes))


class Grow(HookBase):
    def after_epoch(self):
        dataset = self.trainer.train_loader.dataset
        getattr(dataset, "datasets", [dataset])[0].x = torch.randn(20, 4)


@pytest.mark.parametrize("entry", [dict(type=Points), dict(type=ConcatDataset, datasets=[dict(type=Points)])])
def test_a_changed_length_is_refused_with_both_lengths(tmp_path, entry):
    with pytest.raises(ConfigError, match="had 12 samples .* now has 20"):
        train(tmp_path, data=dict(train=entry), hooks=hooks(dict(type=Grow)))


class Counts:
    at = 0

    def __iter__(self):
        while self.at < 20:
            self.at += 1
            yield {"x": self.at}
        self.at = 0


class CountsWithState(Counts):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("kind", [Counts, CountsWithState])
def test_each_capped_pass_over_a_stream_sees_the_same_samples(kind):
    loader = EvalLoader(kind(), 2, max_samples=4)
    assert [[batch["x"].tolist() for batch in loader] for _ in range(3)] == [[[1, 2], [3, 4]]] * 3


class Bound(Points):
    def bind_run(self, cfg, model):
        self.model = model


@pytest.mark.parametrize("loop", [1, 2])
def test_a_blend_keeps_its_weights_inside_a_concatenation_and_passes_bind_run_on(tmp_path, loop):
    blend = dict(type=WeightedBlend, datasets=[dict(type=Bound, size=10)] * 2, weights=[0.9, 0.1])
    data = dict(train=dict(type=ConcatDataset, datasets=[blend, dict(type=Points, size=20)], loop=loop))
    trainer = train(tmp_path, data=data, epoch=1, batch_size=20, hooks=[dict(type=Recorder)])
    drawn = torch.tensor(sum(trainer.hooks[0].ids, [])) % 40 // 10
    assert drawn.bincount().tolist() == [90 * loop, 10 * loop, 10 * loop, 10 * loop]
    assert trainer.train_loader.dataset.datasets[0].datasets[1].model is trainer.module
