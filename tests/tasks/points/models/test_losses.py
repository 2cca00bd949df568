import pytest
import torch
import torch.nn.functional as F

from pimm.tasks.points.models.losses import CrossEntropyLoss, DiceLoss, FocalLoss, LovaszLoss, build_criteria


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


def labelled(classes=4):
    torch.manual_seed(0)
    return torch.randn(30, classes, dtype=torch.float64), torch.arange(30) % (classes + 1) - 1


def test_focal_loss_follows_its_formula():
    logits, labels = labelled()
    alpha = torch.tensor([0.125, 0.25, 0.5, 0.75])
    s, t = logits[labels >= 0].sigmoid(), torch.eye(4)[labels[labels >= 0]]
    terms = -t * alpha * (1 - s) ** 1.5 * s.log() - (1 - t) * (1 - alpha) * s**1.5 * (1 - s).log()
    assert FocalLoss(1.5, alpha.tolist(), loss_weight=2)(logits, labels) == pytest.approx(2 * terms.mean())
    assert FocalLoss(1.5, alpha.tolist(), "sum")(logits, labels) == pytest.approx(terms.sum())
    assert FocalLoss()(logits, labels * 0 - 1) == 0


@pytest.mark.parametrize("ignored", [-1, 2])
def test_dice_loss_follows_its_formula(ignored):
    logits, labels = labelled()
    labels = labels.where(labels >= 0, ignored)
    p, t = logits[labels != ignored].softmax(1), torch.eye(4)[labels[labels != ignored]]
    terms = 1 - (2 * (p * t).sum(0) + 1) / ((p**2).sum(0) + t.sum(0) + 1)
    expected = sum(term for number, term in enumerate(terms) if number != ignored) / 4
    assert DiceLoss(ignore_index=ignored)(logits, labels) == pytest.approx(expected)


def test_lovasz_class_weights_scale_each_term():
    logits, labels = labelled()
    terms = [LovaszLoss(class_weights=weights)(logits, labels) for weights in torch.eye(4)]
    assert sum(terms) == pytest.approx(LovaszLoss()(logits, labels))
    assert LovaszLoss(class_weights={2: 3.0})(logits, labels) == pytest.approx(sum(terms) + 2 * terms[2])


@pytest.mark.parametrize("loss", [CrossEntropyLoss, DiceLoss, FocalLoss, LovaszLoss])
def test_labels_may_be_a_column(loss):
    logits, labels = labelled()
    assert loss()(logits, labels[:, None]) == loss()(logits, labels)
