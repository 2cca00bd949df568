import pytest

from pimm.config import load_config
from pimm.datasets.builder import build_dataset
from pimm.engines.train import build_trainer
from tests.support import ROOT, rows
from tests.tasks.language.language import byte_encoder


@pytest.mark.slow
def test_the_digit_questions_are_learnt_from_packed_shards():
    """Three of the example's eight epochs."""
    cfg = load_config(ROOT / "configs/digits/vqa.py", dict(epoch=3, eval_epoch=1, save_path="run", device="cpu"))
    build_trainer(cfg).train()
    assert rows("run")[-1]["val/answer_accuracy"] >= 0.9


def test_the_chats_of_the_fine_tuning_example_can_be_encoded():
    data = load_config(ROOT / "configs/smollm/sft.py").data
    for entry, size in ((data.train, 115), (data.val, 13)):
        chats = build_dataset({**entry, "encoder": byte_encoder()})
        assert len(chats) == size and all(chats[index].loss_mask.any() for index in range(size))
