"""Classification figures from per-class counts, which add up exactly over batches and ranks."""

import torch


def class_counts(
    prediction: torch.Tensor, target: torch.Tensor, num_classes: int, ignore_index: int = -1
) -> torch.Tensor:
    """int64 (3, C): each class's intersection, union and number of targets."""
    kept = target.reshape(-1) != ignore_index
    prediction, target = prediction.reshape(-1)[kept], target.reshape(-1)[kept].long()
    for what, values in (("label", target), ("predicted class", prediction)):
        outside = values[(values < 0) | (values >= num_classes)]
        if len(outside):
            raise ValueError(
                f"The {what} {int(outside[0])} lies outside the {num_classes} classes (ignore_index is {ignore_index})."
            )
    hits, predicted, targets = (
        torch.bincount(values, minlength=num_classes) for values in (target[prediction == target], prediction, target)
    )
    return torch.stack([hits, predicted + targets - hits, targets])


def per_class(counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each class's IoU and accuracy. A class that does not occur scores 0, as in Pointcept."""
    hits, union, targets = counts.double()
    return hits / union.clamp(min=1), hits / targets.clamp(min=1)


def summarize(counts: torch.Tensor, ignore_index: int = -1) -> dict[str, float]:
    """`mIoU`, `mAcc` and `allAcc`. A class whose number is `ignore_index` has no labels, and no part in the means."""
    iou, accuracy = per_class(counts[:, torch.arange(counts.shape[1]) != ignore_index])
    overall = int(counts[0].sum()) / max(int(counts[2].sum()), 1)
    return {"mIoU": float(iou.mean()), "mAcc": float(accuracy.mean()), "allAcc": overall}
