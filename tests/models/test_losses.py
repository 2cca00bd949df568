import pytest
import torch
import torch.nn.functional as F

from pimm.models.losses import CrossEntropyLoss, LovaszLoss, build_criteria


def example():
    torch.manual_seed(0)
    return torch.randn(40, 4, requires_grad=True), torch.randint(-1, 3, (40,))


def assert_same_value_and_gradient(ours, expected, logits):
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (ours, expected)))


@pytest.mark.parametrize("weight", [None, [0.001, 0.02, 0.003, 1.0]])
@pytest.mark.parametrize("options", [{}, dict(label_smoothing=0.1), dict(reduction="sum")])
def test_cross_entropy_is_torchs(weight, options):
    logits, labels = example()
    expected = F.cross_entropy(logits, labels, weight and torch.tensor(weight), ignore_index=-1, **options)
    assert_same_value_and_gradient(CrossEntropyLoss(weight, **options)(logits, labels), expected, logits)


def lovasz_by_definition(logits, labels):
    """The Lovász extension: the Jaccard loss of ever larger sets of mistakes, weighted by the sorted errors."""
    scores, labels = logits[labels >= 0].softmax(dim=1), labels[labels >= 0]
    losses = []
    for label in labels.unique():
        members = set(torch.nonzero(labels == label)[:, 0].tolist())
        errors = ((labels == label).float() - scores[:, label]).abs()
        wrong, before, total = set(), 0, 0
        for point in errors.argsort(descending=True).tolist():
            wrong.add(point)
            jaccard = len(wrong) / len(members | wrong)
            total, before = total + errors[point] * (jaccard - before), jaccard
        losses.append(total)
    return torch.stack(losses).mean()


def test_lovasz_follows_its_definition():
    logits, labels = example()
    ours = LovaszLoss(ignore_index=255)(logits, labels.where(labels >= 0, 255))
    assert_same_value_and_gradient(ours, lovasz_by_definition(logits, labels), logits)


def test_criteria_are_summed_by_weight_and_survive_a_batch_without_labels():
    logits, labels = example()
    criteria = build_criteria(
        [dict(type="LovaszLoss", ignore_index=-1, loss_weight=0.5), dict(type="CrossEntropyLoss", loss_weight=2.0)]
    )
    expected = 0.5 * lovasz_by_definition(logits, labels) + 2 * F.cross_entropy(logits, labels, ignore_index=-1)
    torch.testing.assert_close(criteria(logits, labels), expected)
    assert criteria.count(labels) == (labels >= 0).sum()
    nothing = torch.full_like(labels, -1)
    loss = criteria(logits, nothing)
    assert loss == 0 and criteria.count(nothing) == 0 and not torch.autograd.grad(loss, logits)[0].any()
