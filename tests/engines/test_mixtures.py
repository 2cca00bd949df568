import pytest

from pimm import HookBase
from pimm.utils.errors import ConfigError
from tests.support import Points, assert_resumes_everywhere, assert_same, hooks, train


class Named(Points):
    def __init__(self, size, name, loop=1):
        super().__init__(size, augment=True)
        self.name, self.loop = name, loop

    def __len__(self):
        return len(self.x) * self.loop

    def __getitem__(self, index):
        return super().__getitem__(index % len(self.x)) | {"condition": self.name}


class Conditions(HookBase):
    def before_train(self):
        self.seen = []

    def before_step(self):
        self.seen.append(
            "".join(name for batch in self.trainer.comm_info["micro_batches"] for name in batch["condition"])
        )


def joined(kind, **data):
    parts = [
        dict(type=Named, size=12, name="a", loop=2 if kind == "MultiDatasetTrainer" else 1),
        dict(type=Named, size=9, name="b"),
    ]
    return dict(train=dict(type=kind), data=dict(train=dict(type="ConcatDataset", datasets=parts)) | data)


IN_TURNS = joined("MultiDatasetTrainer")
SAMPLED = joined("PartialSampledTrainer", sampled_dataset_index=0, sampled_dataset_limit=3)


def test_each_step_comes_from_one_dataset_however_it_is_split():
    whole = train("whole", **IN_TURNS)
    split = train("split", **IN_TURNS, batch_size=2, gradient_accumulation_steps=2, hooks=hooks(dict(type=Conditions)))
    assert split.hooks[-1].seen == ["aaaa", "aaaa", "bbbb", "aaaa"] * 2
    assert_same(whole, split, 1e-6)


def test_a_pass_takes_only_some_of_the_sampled_dataset():
    seen = train("run", **SAMPLED, hooks=hooks(dict(type=Conditions))).hooks[-1].seen
    assert ["".join(sorted("".join(steps))) for steps in (seen[:3], seen[3:])] == ["aaabbbbbbbbb"] * 2


@pytest.mark.parametrize("changes", [IN_TURNS, SAMPLED])
def test_they_resume_exactly(tmp_path, changes):
    assert_resumes_everywhere(tmp_path, steps=[2, 5], **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(train=dict(type="MultiDatasetTrainer")), "to be a ConcatDataset"),
        (joined("PartialSampledTrainer"), "sampled_dataset_index=None"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(ConfigError, match=message):
        train("run", **changes)
