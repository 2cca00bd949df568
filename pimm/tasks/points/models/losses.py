"""Losses for classification and segmentation, and their sum.

A loss may offer `count(target)`: what its mean divides by. Heads pass that on as `loss_count`, which lets the trainer
weight micro-batches and ranks so that a split batch gives the gradient of the whole.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pimm.models.builder import LOSSES
from pimm.utils.errors import ConfigError

#: One loss's config, or a list of configs and callables.
Losses = Mapping[str, Any] | Sequence[Mapping[str, Any] | Callable[..., Tensor]] | None


@runtime_checkable
class CountsTargets(Protocol):
    def count(self, target: Tensor) -> Tensor:
        """What the loss's mean divides by."""


@runtime_checkable
class IgnoresLabel(Protocol):
    ignore_index: int | None


class Criteria(nn.Module):
    """The sum of several losses. With none, the prediction is taken to be the loss already."""

    def __init__(self, cfg: Losses = None) -> None:
        super().__init__()
        entries = [cfg] if isinstance(cfg, Mapping) else cfg or ()
        # A plain list keeps the losses' own tensors out of the model's state dict, as Pointcept's checkpoints expect.
        self.criteria = [entry if callable(entry) else LOSSES.build(entry) for entry in entries]

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        if not self.criteria:
            return prediction
        first, *others = (criterion(prediction, target) for criterion in self.criteria)
        return sum(others, first)

    def count(self, target: Tensor) -> Tensor:
        """The count of the first loss that offers one. Otherwise the targets that are not its `ignore_index`."""
        for criterion in self.criteria:
            if isinstance(criterion, CountsTargets):
                return criterion.count(target)
        if target.is_floating_point():
            return target.new_tensor(len(target))
        ignored = [criterion.ignore_index for criterion in self._ignoring() if criterion.ignore_index is not None]
        return (target != (ignored[0] if ignored else -1)).sum()

    def ignore(self, label: int) -> None:
        """Make every loss ignore `label`, which is `data.ignore_index`. None may have been told to ignore another."""
        for criterion in self._ignoring():
            if criterion.ignore_index not in (None, -1, label):
                raise ConfigError(
                    f"{type(criterion).__name__} has ignore_index={criterion.ignore_index}, and data.ignore_index is "
                    f"{label}. Remove the loss's, or make them equal."
                )
            criterion.ignore_index = label

    def _ignoring(self) -> list[IgnoresLabel]:
        return [criterion for criterion in self.criteria if isinstance(criterion, IgnoresLabel)]


def build_criteria(cfg: Losses) -> Criteria:
    """One callable (prediction, target) that sums the listed losses, each times its `loss_weight`."""
    return Criteria(cfg)


@LOSSES.register_module()
class CrossEntropyLoss(nn.Module):
    """Cross-entropy of logits (N, C) against labels (N,). It is 0, not NaN, if every label is ignored.

    Args:
        weight: One for each class. The mean then divides by the sum of the labels' weights.
        reduction: "mean", "sum" or "none". Only the mean is the same for any split of a batch.
        loss_weight: Multiplies the result.
        ignore_index: The label that does not count. `data.ignore_index` replaces the default.
        label_smoothing: The share of a label that is spread over all classes.
    """

    weight: Tensor | None

    def __init__(
        self,
        weight: Sequence[float] | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        loss_weight: float = 1.0,
        ignore_index: int = -1,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ConfigError(f"reduction={reduction!r} must be 'mean', 'sum' or 'none'.")
        if not 0 <= label_smoothing <= 1:
            raise ConfigError(f"label_smoothing={label_smoothing} must lie between 0 and 1.")
        self.weight = None if weight is None else torch.as_tensor(weight, dtype=torch.float32)
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.loss_weight = loss_weight
        self.ignore_index = ignore_index

    def _weight_on(self, device: torch.device) -> Tensor | None:
        if self.weight is not None:
            self.weight = self.weight.to(device, non_blocking=True)
        return self.weight

    def count(self, target: Tensor) -> Tensor:
        """The number of labels that count or, with class weights, the sum of their weights."""
        if target.is_floating_point():
            return target.new_tensor(target[:, 0].numel())
        counted = target != self.ignore_index
        weight = self._weight_on(target.device)
        if weight is None:
            return counted.sum()
        return (weight[target.long() * counted] * counted).sum()

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        prediction = _at_least_float32(prediction)
        target = _flat(target, prediction)
        weight = self._weight_on(prediction.device)
        if weight is not None and len(weight) != prediction.shape[1]:
            raise ConfigError(f"CrossEntropyLoss has {len(weight)} weights for {prediction.shape[1]} classes.")
        is_soft = target.is_floating_point()
        loss = F.cross_entropy(
            prediction,
            target if is_soft else target.long(),
            None if weight is None else weight.to(prediction.dtype),
            ignore_index=-1 if is_soft else self.ignore_index,
            reduction="none" if self.reduction == "none" else "sum",
            label_smoothing=self.label_smoothing,
        )
        if self.reduction == "mean":
            count = self.count(target)
            loss = loss / torch.where(count > 0, count, 1)
        return loss * self.loss_weight


@LOSSES.register_module()
class LovaszLoss(nn.Module):
    """Lovász-softmax over the classes present (arXiv 1705.08790), for logits (N, C) and labels (N,).

    Negative labels are ignored too. It is no mean over points, so its value depends on how a batch is split.

    Args:
        mode: Must be "multiclass".
        class_weights: Multiplies each class's term. It is a list, or a dict whose missing classes weigh 1.
        loss_weight: Multiplies the result.
        ignore_index: The label that does not count. `data.ignore_index` replaces the default.
    """

    def __init__(
        self,
        mode: str = "multiclass",
        ignore_index: int | None = None,
        loss_weight: float = 1.0,
        class_weights: Sequence[float] | Mapping[int, float] | Tensor | None = None,
    ) -> None:
        super().__init__()
        if mode != "multiclass":
            raise ConfigError(f"mode={mode!r} is not supported: use 'multiclass', which also serves two classes.")
        self.ignore_index = ignore_index
        self.loss_weight = loss_weight
        self.class_weights = class_weights

    def _weights(self, classes: int) -> Tensor:
        given = self.class_weights
        if isinstance(given, Mapping) and set(given) <= set(range(classes)):
            return torch.tensor([given.get(number, 1.0) for number in range(classes)])
        if isinstance(given, Mapping) or given is None or len(given) != classes:
            raise ConfigError(f"LovaszLoss has class_weights={given} for {classes} classes, which count from 0.")
        return torch.as_tensor(given)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        target = _flat(target, prediction)
        counted = target >= 0
        if self.ignore_index is not None:
            counted &= target != self.ignore_index
        rows = counted.nonzero()[:, 0]
        labels = target[rows].long()
        present = labels.unique()
        scores = _at_least_float32(prediction[rows]).softmax(dim=1).T[present]  # (classes present, N)
        is_member = labels == present[:, None]
        errors, order = torch.where(is_member, 1 - scores, scores).sort(dim=1, descending=True, stable=True)
        steps = _jaccard_steps(is_member.gather(1, order)).to(errors.dtype)
        if self.class_weights is not None:
            steps = steps * self._weights(prediction.shape[1]).to(steps)[present, None]
        return (errors * steps).sum() * (self.loss_weight / max(len(present), 1))


def _jaccard_steps(is_member: Tensor) -> Tensor:
    """How much the Jaccard loss grows as each point in turn is got wrong."""
    members = is_member.sum(dim=1, keepdim=True)
    missed = is_member.cumsum(dim=1)
    union = members + torch.arange(1, is_member.shape[1] + 1, device=is_member.device) - missed
    # In closed form, since float32 cannot tell apart the losses of neighbours among a million points.
    return torch.where(is_member, 1 / union, (members - missed) / (union * (union - 1)).clamp(min=1))


@LOSSES.register_module()
class FocalLoss(nn.Module):
    """The sigmoid focal loss (arXiv 1708.02002) of logits (N, C) against labels (N,), over points and classes.

    Args:
        gamma: The larger it is, the less the easy points count.
        alpha: One number, or one for each class. It weighs a class's own points, and 1 - `alpha` the others.
        reduction: "mean" or "sum".
        loss_weight: Multiplies the result.
        ignore_index: The label that does not count. `data.ignore_index` replaces the default.
    """

    def __init__(
        self,
        gamma: float = 2.0,
        alpha: float | Sequence[float] = 0.5,
        reduction: str = "mean",
        loss_weight: float = 1.0,
        ignore_index: int = -1,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum"):
            raise ConfigError(f"reduction={reduction!r} must be 'mean' or 'sum'.")
        self.gamma = gamma
        self.alpha = torch.tensor(alpha, dtype=torch.float32)
        self.reduction = reduction
        self.loss_weight = loss_weight
        self.ignore_index = ignore_index

    def count(self, target: Tensor) -> Tensor:
        return (target != self.ignore_index).sum()

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        logits = _at_least_float32(prediction)
        classes = prediction.shape[1]
        if self.alpha.ndim and len(self.alpha) != classes:
            raise ConfigError(f"FocalLoss has {len(self.alpha)} values of alpha for {classes} classes.")
        alpha = self.alpha = self.alpha.to(logits.device)
        is_member, counted = _members(_flat(target, logits), classes, self.ignore_index)
        margin = torch.where(is_member, logits, -logits)
        focus = (self.gamma * F.logsigmoid(-margin)).exp()
        loss = -(torch.where(is_member, alpha, 1 - alpha) * focus * F.logsigmoid(margin) * counted).sum()
        if self.reduction == "mean":
            loss = loss / (counted.sum() * classes).clamp(min=1)
        return loss * self.loss_weight


@LOSSES.register_module()
class DiceLoss(nn.Module):
    """One minus the soft Dice score (arXiv 1606.04797) of logits (N, C) against labels (N,), averaged over classes.

    Like `LovaszLoss`, it is no mean over points.

    Args:
        smooth: Is added above and below the fraction's line.
        exponent: The power of the terms below the line.
        loss_weight: Multiplies the result.
        ignore_index: The label that does not count. `data.ignore_index` replaces the default.
    """

    def __init__(
        self, smooth: float = 1, exponent: float = 2, loss_weight: float = 1.0, ignore_index: int = -1
    ) -> None:
        super().__init__()
        self.smooth = smooth
        self.exponent = exponent
        self.loss_weight = loss_weight
        self.ignore_index = ignore_index

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        scores = _at_least_float32(prediction).softmax(dim=1)
        classes = prediction.shape[1]
        is_member, counted = _members(_flat(target, scores), classes, self.ignore_index)
        overlap = 2 * (scores * is_member).sum(dim=0) + self.smooth
        total = (scores**self.exponent * counted + is_member).sum(dim=0) + self.smooth
        is_scored = torch.arange(classes, device=scores.device) != self.ignore_index
        return ((1 - overlap / total) * is_scored).sum() * (self.loss_weight / classes)


def _members(target: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Whether each point (N, C) belongs to each class, and whether it (N, 1) counts at all."""
    counted = target != ignore_index
    return F.one_hot(target.long() * counted, classes).bool() & counted[:, None], counted[:, None]


def _flat(target: Tensor, prediction: Tensor) -> Tensor:
    """Labels (N, 1) as (N,)."""
    is_column = target.ndim == prediction.ndim == 2 and target.shape[1] == 1
    if is_column and not target.is_floating_point():
        return target[:, 0]
    return target


def _at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
