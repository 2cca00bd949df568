"""Samples that are split over packs, and a capacity that follows the data."""

from collections import Counter

import pytest
import torch

from pimm import HookBase
from pimm.datasets.multimodal import CompletionSample, TextSample
from pimm.datasets.packing import build_packing, unpacked_collate
from pimm.utils.errors import ConfigError
from tests.support import assert_resumes_everywhere, hooks, train
from tests.tasks.language.language import SMALL_MODEL, byte_encoder

SIZES = [5, 100, 31, 32, 64, 9]


class Documents:
    def __len__(self):
        return len(SIZES)

    def __getitem__(self, index):
        return TextSample(text="".join(chr(33 + (index + place**2) % 90) for place in range(SIZES[index])))


class DocumentStream:
    def __iter__(self):
        return iter(Documents()[index] for index in range(len(SIZES)))


class KeepTargets(HookBase):
    def before_train(self):
        self.targets = Counter()

    def after_step(self):
        for batch in self.trainer.step_data.micro_batches:
            assert batch.data["tokens"].numel() <= 32
            self.targets += targets_of(batch.data["tokens"], batch.data["labels"])


def targets_of(tokens, labels):
    return Counter(zip(tokens[labels >= 0].tolist(), labels[labels >= 0].tolist(), strict=True))


def all_targets():
    samples = [byte_encoder().prepare(Documents()[index]) for index in range(len(SIZES))]
    return sum((targets_of(sample.tokens, sample.labels) for sample in samples), Counter())


@pytest.mark.parametrize(("dataset", "workers"), [(Documents, 0), (Documents, 1), (DocumentStream, 0)])
def test_long_documents_are_split_over_packs_with_no_token_lost_and_resume(dataset, workers):
    data = dict(train=dict(type=dataset), collate=byte_encoder(), packing=dict(capacity=32, buffer_size=2))
    run = dict(model=SMALL_MODEL, batch_size=1, num_worker=workers, epoch=1, data=data)
    assert train("run", hooks=hooks(dict(type=KeepTargets)), **run).hooks[-1].targets == all_targets()
    assert_resumes_everywhere("runs", steps=[2, 7], **run)


def test_held_out_documents_are_split_at_the_same_length():
    batch = unpacked_collate(dict(capacity=32), byte_encoder())([Documents()[index] for index in range(len(SIZES))])
    assert batch["tokens"].shape[1] == 32 and targets_of(batch["tokens"], batch["labels"]) == all_targets()


def test_truncation_that_was_asked_for_still_cuts_a_document():
    stage = build_packing(dict(capacity=32, overflow="truncate"), Documents(), byte_encoder(), 0)
    assert stage.order().samples == len(SIZES)
    assert torch.equal(stage.admit(1, Documents()[1]).tokens, byte_encoder().prepare(Documents()[1]).tokens[:32])


def test_an_automatic_capacity_holds_the_longest_sample_that_cannot_be_split():
    samples = [TextSample(text="a" * 500), CompletionSample(prompt="b" * 90, completion="c")]
    for least, capacity in ((16, 128), (200, 200)):
        stage = build_packing(dict(capacity="auto", min_capacity=least), samples, byte_encoder(), 0)
        assert stage.order().capacity == stage.signature()["packing_capacity"] == capacity
    with pytest.raises(ConfigError, match="a stream rules out"):
        build_packing(dict(capacity="auto"), DocumentStream(), byte_encoder(), 0)
    with pytest.raises(ConfigError, match="overflow='drop' has no effect"):
        build_packing(dict(capacity="auto", overflow="drop"), samples, byte_encoder(), 0)
