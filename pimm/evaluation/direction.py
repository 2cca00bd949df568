"""Whether a metric is better when it is higher or lower."""

import re

_ERROR_WORDS = re.compile(r"loss|error|perplexity|(?<![a-z])(r?mse|mae|nll|ppl|fid|[cw]er|err)(?![a-z])", re.I)
_HIGHER_IS_BETTER = {
    **dict.fromkeys(("miou", "macc", "allacc", "accuracy", "answer_accuracy", "map", "ap50", "ap25"), True),
    **dict.fromkeys(("loss", "perplexity"), False),
}


def known_direction(metric: str) -> bool | None:
    """Whether higher is better, for one of pimm's own metrics such as `val/loss`. None for any other."""
    return _HIGHER_IS_BETTER.get(metric.rpartition("/")[2].lower())


def sounds_like_an_error(metric: str) -> bool:
    """Whether its name has a word, such as loss or mse, of a metric that is usually better when lower."""
    return _ERROR_WORDS.search(metric) is not None
