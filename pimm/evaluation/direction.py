"""Whether a metric is better when it is higher or lower."""

_HIGHER_IS_BETTER = {
    **dict.fromkeys(("miou", "macc", "allacc", "accuracy", "answer_accuracy", "map", "ap50", "ap25"), True),
    **dict.fromkeys(("loss", "perplexity"), False),
}


def known_direction(metric: str) -> bool | None:
    """Whether higher is better, for one of pimm's own metrics such as `val/loss`. None for any other."""
    return _HIGHER_IS_BETTER.get(metric.rpartition("/")[2].lower())
