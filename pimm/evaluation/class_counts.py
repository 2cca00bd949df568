"""Classification metrics from per-class counts, which add up exactly over batches and ranks."""

import torch
from torch import Tensor


def counted_pairs(prediction: Tensor, target: Tensor, num_classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The predictions and the labels, flat and checked, where the label is not ignored."""
    is_counted = target.reshape(-1) != ignore_index
    prediction = prediction.reshape(-1)[is_counted]
    target = target.reshape(-1)[is_counted].long()
    for what, values in (("label", target), ("predicted class", prediction)):
        outside = values[(values < 0) | (values >= num_classes)]
        if len(outside):
            raise ValueError(
                f"The {what} {int(outside[0])} lies outside the {num_classes} classes (ignore_index is {ignore_index})."
            )
    return prediction, target


def class_counts(prediction: Tensor, target: Tensor, num_classes: int, ignore_index: int = -1) -> Tensor:
    """int64 (3, C): each class's intersection, union and number of labels."""
    prediction, target = counted_pairs(prediction, target, num_classes, ignore_index)
    hits = torch.bincount(target[prediction == target], minlength=num_classes)
    predicted = torch.bincount(prediction, minlength=num_classes)
    labelled = torch.bincount(target, minlength=num_classes)
    return torch.stack([hits, predicted + labelled - hits, labelled])


def per_class(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's IoU and accuracy.

    The IoU is NaN for a class that is neither labelled nor predicted, and the accuracy for one that is not labelled.
    """
    hits, union, labelled = counts.double()
    return hits / union, hits / labelled


def summarize(counts: Tensor, ignore_index: int = -1) -> dict[str, float]:
    """`mIoU`, `mAcc` and `allAcc`. The means leave out the classes that have no value, and the ignored one."""
    iou, accuracy = per_class(counts[:, torch.arange(counts.shape[1]) != ignore_index])
    return {
        "mIoU": float(iou.nanmean().nan_to_num()),
        "mAcc": float(accuracy.nanmean().nan_to_num()),
        "allAcc": int(counts[0].sum()) / max(int(counts[2].sum()), 1),
    }
