import pytest
import torch

from pimm.datasets.multimodal import TokenCollator
from pimm.utils.errors import ConfigError
from tests.support import assert_same, hooks, rows, run_ranks, train
from tests.tasks.language.language import Tokens, packed_run

HELD_OUT = [2, 9, 2, 14, 3]


def evaluated(*earlier, **options):
    data = dict(val=dict(type=Tokens, lengths=HELD_OUT, vocabulary=4), collate="TokenCollator")
    data |= dict(train=dict(type=Tokens, lengths=[2, 2, 3, 9, 6, 4], vocabulary=2))
    return packed_run(**data) | dict(epoch=4, hooks=hooks(*earlier, dict(type="AnswerEvaluator", **options)))


def figures(folder):
    return [(row["val/loss"], row["val/answer_accuracy"]) for row in rows(folder) if "val/loss" in row]


def _on_ranks():
    train("two", **evaluated(), batch_size_val=4)


def test_counts_each_token_and_answer_once_on_any_split():
    trainer = train("one", **evaluated(), batch_size_val=2)
    model, samples = trainer.module.eval(), Tokens(HELD_OUT, 4)
    losses, right = [], []
    for ids in (samples[index]["input_ids"] for index in range(len(samples))):
        logits = model(TokenCollator()([{"input_ids": ids}]))["logits"][0, :-1].detach()
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
        right.append(torch.equal(logits.argmax(1), ids[1:]))
    assert any(right) and not all(right)
    assert figures("one")[-1] == pytest.approx((torch.cat(losses).mean().item(), sum(right) / 5), abs=1e-5)
    run_ranks(2, _on_ranks)
    torch.testing.assert_close(figures("two"), figures("one"), atol=1e-5, rtol=1e-5)
    assert_same(trainer, train("unobserved", **evaluated() | dict(hooks=hooks())))


def test_either_figure_chooses_the_best_checkpoint():
    assert train("loss", **evaluated()).best_metric_value == min(loss for loss, _ in figures("loss"))
    best = train("accuracy", **evaluated(metric="answer_accuracy")).best_metric_value
    assert best == max(accuracy for _, accuracy in figures("accuracy"))


def test_scores_the_averaged_weights_on_request():
    train("live", **evaluated(dict(type="ModelEMA")))
    train("averaged", **evaluated(dict(type="ModelEMA"), is_ema=True))
    assert figures("averaged")[-1][0] != figures("live")[-1][0]


def test_evaluate_false_turns_it_off():
    train("run", **evaluated(), evaluate=False)
    assert not figures("run")


@pytest.mark.parametrize(
    "changes, message",
    [
        (evaluated(metric="bleu"), "must be 'loss' or 'answer_accuracy'"),
        (evaluated(is_ema=True), "ModelEMA"),
        (evaluated() | packed_run(), "data.val"),
    ],
)
def test_wrong_settings_are_named(changes, message):
    with pytest.raises(ConfigError, match=message):
        train("run", **changes)
